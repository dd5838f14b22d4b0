"""`gpuonnx.compare_models`: opens both models, and streams the samples through them."""

import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpuonnx.analysis.outputs.metrics import AccuracyGoal
from gpuonnx.analysis.two_models.exclude import ExclusionSearch
from gpuonnx.analysis.two_models.findings import layer_report
from gpuonnx.analysis.two_models.measure import Measurements, SampleName
from gpuonnx.analysis.two_models.model_run import OnnxReference, ReferenceModel
from gpuonnx.analysis.two_models.pair_of_models import TwoModels, paired_names
from gpuonnx.errors import InputError, NodeError, Unsupported
from gpuonnx.files_in_use import FilesInUse
from gpuonnx.graph.inputs.generate import generate_feeds
from gpuonnx.graph.inputs.validate import checked_feeds
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import FLOATS, Value, is_float, saturated
from gpuonnx.results.model_comparison import ModelComparison
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.progress import with_progress
from gpuonnx.runtime.provider.base import compute_on
from gpuonnx.runtime.record import RunRecord
from gpuonnx.session import Session
from gpuonnx.text import listing

TOLERANCE = 0.05


def compare_models(
    reference: Any,
    candidate: ModelSource,
    samples: Any = 1,
    provider: str = "cpu",
    *,
    tolerance: float = TOLERANCE,
    impact_samples: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> ModelComparison:
    """Find the layers at which an exported, quantized or converted model departs from its original.

    Args:
        reference: The original: an ONNX model, a `torch.nn.Module` or an `ExportedProgram`. It runs on the CPU.
        candidate: An ONNX model: a path, bytes or an `onnx.ModelProto`.
        samples: Feeds, read one at a time from a list, a generator or a `CalibrationDataReader`; a mapping of names
            to feeds; one sample's feeds; or how many to generate.
        provider: Runs the candidate, node by node.
        tolerance: The largest relative error of an output that quantization or half precision may cause.
        impact_samples: Measure impacts on only this many samples. Each costs about half a run for each lossy layer.
        progress: Whether to show a progress bar. By default it shows in a notebook or a terminal.
        options: Other arguments of the candidate's `Session`, such as `adapter`.
    """
    opened = OpenModels(reference, candidate, provider, options)
    return opened.compare(samples, tolerance, impact_samples, progress)


class OpenModels:
    def __init__(self, reference: Any, candidate: ModelSource, provider: str, options: Mapping[str, Any]) -> None:
        if _is_torch(candidate):
            raise InputError("The candidate must be an ONNX model. Give the PyTorch model first, as the reference.")
        self._candidate = Session(candidate, provider, progress=False, **options)
        self._labels = _label(reference), _label(candidate)
        graph, cpu = self._candidate._graph, self._candidate._setup.reference
        names = [declared.name for declared in graph.required_inputs]
        model: ReferenceModel
        if _is_torch(reference):
            from gpuonnx.analysis.pytorch.reference import TorchReference

            model = module = TorchReference(reference, names)
            self._fed, self._other_names, self._labels = graph, module.arguments, (module.label, self._labels[1])
            inputs = dict(zip(names, names, strict=True))
        else:
            original = Session(reference, "cpu", progress=False)
            self._fed, self._other_names = original._graph, names
            model = OnnxReference(partial(_trace, original, "reference"), cpu)
            inputs = _paired_inputs(names, [declared.name for declared in self._fed.required_inputs])
        self._models = TwoModels(model, self._trace_candidate, self._compute, cpu, inputs)
        self._on_gpu: set[str] = set()  # the nodes that the provider has run
        self.files = FilesInUse(graph.files, self._fed.files)

    def compare(
        self, samples: Any, tolerance: float, impact_samples: int | None, progress: bool | None
    ) -> ModelComparison:
        if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf:
            raise InputError(f"tolerance is {tolerance!r}, but must be a finite number, 0 or more.")
        if impact_samples is not None and not (_is_count(impact_samples) and impact_samples >= 1):
            raise InputError(f"impact_samples is {impact_samples!r}, but must be a whole number, 1 or more.")
        measured, provider = Measurements(self._models, impact_samples), self._candidate._provider
        total = int(samples) if _is_count(samples) else len(samples) if isinstance(samples, list | tuple) else 0
        with self._candidate, np.errstate(all="ignore"):
            for name, given in with_progress(self._named(samples), total, "compare", progress, "sample"):
                try:
                    if name in measured.feeds:
                        raise InputError("an earlier sample has the same name.")
                    measured.add(name, checked_feeds(self._fed, self._renamed(given)))
                except InputError as error:
                    raise InputError(f"Sample {name!r}: {error}") from error.__cause__
        if not measured.feeds:
            raise InputError("There must be at least one sample. A generator or a data reader can be read only once.")
        report = layer_report(measured, float(tolerance), impact_samples)
        report.reference.settings["model"], report.candidate.settings["model"] = self._labels
        report.candidate.provider, report.candidate.device = provider.name, provider.device
        report.candidate.seed = 0 if _is_count(samples) else None
        report.candidate.environment = self._candidate._setup.environment()
        files = FilesInUse(self.files, self._fed.files)
        return ModelComparison(report, files, partial(self._exclude, measured))

    def _exclude(self, measured: Measurements, goal: AccuracyGoal) -> list[str]:
        if not self._models.reference.is_onnx:
            raise InputError("nodes_to_exclude names ONNX nodes. Give the float ONNX model as the reference.")
        with self._candidate, np.errstate(all="ignore"):
            names = ExclusionSearch(measured, goal).run()
        graph = self._fed
        given = {node.name for node in graph.model.graph.all_nodes()} if graph.model else set()
        # The quantizer knows a node in a body by its own name, without the path to it.
        own = {path: node.name for path in names if (node := graph.nodes_by_path.get(graph.model_path(path)))}
        if unnamed := [path for path, name in own.items() if name not in given]:
            raise InputError(
                f"nodes_to_exclude needs names, and {listing(unnamed)} have none of their own in the reference. "
                "Give each node a unique name, quantize again, and compare those two models."
            )
        return list(dict.fromkeys(name + names[path].removeprefix(path) for path, name in own.items()))

    def _named(self, samples: Any) -> Iterator[tuple[SampleName, Any]]:
        if _is_count(samples):
            return ((f"seed {seed}", generate_feeds(self._fed, seed, None, None)) for seed in range(samples))
        if hasattr(samples, "get_next"):
            samples = iter(samples.get_next, None)
        inputs = {*self._other_names, *(declared.name for declared in self._fed.inputs)}
        if isinstance(samples, Mapping) and not any(
            name in inputs and not isinstance(given, Mapping) for name, given in samples.items()
        ):
            return ((int(name) if _is_count(name) else str(name), given) for name, given in samples.items())
        if isinstance(samples, Mapping | str | os.PathLike) or hasattr(samples, "shape"):
            samples = [samples]
        if not isinstance(samples, Iterable):
            raise InputError(f"samples is {samples!r}, but must give feeds one by one, or be the number to generate.")
        return enumerate(samples)

    def _renamed(self, feeds: Any) -> Any:
        """Feeds may use the other model's names for the inputs."""
        names = [declared.name for declared in self._fed.required_inputs]
        if not isinstance(feeds, Mapping) or feeds.keys() >= set(names) or not feeds.keys() <= set(self._other_names):
            return feeds
        pairs, rest, others = paired_names([name for name in self._other_names if name in feeds], names)
        pairs |= dict(zip(rest, others, strict=False))
        return {pairs.get(name, name): value for name, value in feeds.items()}

    def _trace_candidate(self, feeds: Mapping[str, Value]) -> RunRecord:
        given = {}
        for declared in self._candidate._graph.inputs:
            if (name := self._models.inputs.get(declared.name, declared.name)) in feeds:
                value, dtype = feeds[name], declared.dtype
                given[declared.name] = saturated(value, dtype) if is_float(value) and dtype in FLOATS else value
        record = _trace(self._candidate, "candidate", given)
        self._on_gpu.update(step.node.name for step in record.steps if step.placement == "gpu")
        return record

    def _compute(self, node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        session = self._candidate
        if node.name not in self._on_gpu:
            return session._setup.reference.execute(node, inputs)
        try:
            with session._lock:
                return compute_on(session._provider, session._graph.weights.__contains__, node, inputs)
        except Unsupported:
            return session._setup.reference.execute(node, inputs)
        except Exception as error:  # a kernel is the user's code, and may raise anything
            raise Unsupported(f"the provider fails at {node.name!r} on the reference's inputs: {error}") from error


def _trace(session: Session, role: str, feeds: Mapping[str, Value]) -> RunRecord:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The trace went on past a failure")
        record = session.trace(feeds)._record
    if step := next((step for step in record.steps if step.failed), None):
        raise NodeError(f"The {role} does not run. {failure_message(step)}", step.node.name, step.node.op_type)
    return record


def _paired_inputs(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    pairs, rest, others = paired_names(ours, theirs)
    if rest and len(rest) != len(others):
        raise InputError(f"The candidate takes the inputs {listing(ours)}, but the reference takes {listing(theirs)}.")
    return pairs | dict(zip(rest, others, strict=False))


def _is_torch(model: object) -> bool:
    """Whoever holds a torch object has imported torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _label(model: object) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else "an ONNX model in memory"
