"""All that a user can see of a result, in a form that can be compared."""

import numpy as np

import gpuonnx
from gpuonnx.viz.views.overview import overview
from gpuonnx.viz.views.queries import QueryHandler, tensor_question


def exact(value):
    """Bit for bit, so that NaN's payload and zero's sign count."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tolist() if value.dtype == object else value.tobytes()
    if isinstance(value, list):
        return [exact(item) for item in value]
    return value


def explored(result):
    """The explorer's overview, and its answer on every node and on every tensor against each reference."""
    subject = result._view_model
    answers, record = QueryHandler(subject), subject.record
    questions = [["node", at] for at in range(len(subject.judgements))]
    names = [*record.tensors, *record.graph.weights]
    questions += [tensor_question(name, basis) for name in names for basis in ("own", "total")]
    return overview(subject), [answer for question in questions for answer in answers.with_follow_ups(question)]


def shown(result):
    facts = {"type": type(result), "summary": repr(result), "table": result.table.to_csv()}
    facts |= {"explorer": explored(result), "environment": result.environment}
    if isinstance(result, gpuonnx.Trace):
        return facts | {"tensors": [(name, exact(value)) for name, value in result.items()]}
    runs = [[(name, exact(value)) for name, value in run.items()] for run in (result.trace, result.reference)]
    samples = {name: shown(each) for name, each in result.samples.items()}
    return facts | {"dict": result.to_dict(), "runs": runs, "samples": samples}


def round_trip(result, path="run.gpuonnx"):
    result.save(path)
    loaded = gpuonnx.load(path)
    assert shown(loaded) == shown(result)
    return loaded
