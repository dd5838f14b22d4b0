"""Compares a kernel with the float64 reference, and that with onnxruntime's CPU kernel."""

import numpy as np
import onnxruntime
from hypothesis import settings
from hypothesis import strategies as st

import gpuonnx
from gpuonnx.graph.io.load import load_graph
from gpuonnx.providers.cpu.ops import from_table
from tests.support.graphs import assert_passes, model_of, op

MS = "com.microsoft"
FLOATS = st.sampled_from([np.float32, np.float16])
few = settings(max_examples=max(8, settings().max_examples // 3))


def node_model(kind, *inputs, outputs="y", domain=MS, imported=21, constants=(), **attributes):
    """A model and its feeds. An input or attribute of None is omitted. Input 0 is named x0, and so on."""
    feeds = {f"x{at}": np.asarray(value) for at, value in enumerate(inputs) if value is not None}
    reads = " ".join("-" if value is None else f"x{at}" for at, value in enumerate(inputs)).rstrip(" -")
    node = op(kind, reads, outputs, domain=domain, **{k: v for k, v in attributes.items() if v is not None})
    weights = {name: feeds.pop(name) for name in constants}
    return model_of([node], feeds, weights, outputs.replace("-", ""), imported), feeds


def by_reference(model, feeds):
    graph = load_graph(model)
    (node,) = graph.nodes
    inputs = [{**graph.weights, **feeds}.get(name) for name in node.inputs]
    try:
        results = from_table("OVERRIDES", node, inputs)
    except gpuonnx.Unsupported:
        results = from_table("CORRECTIONS", node, inputs)
    return [result for name, result in zip(node.outputs, results, strict=True) if name]


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def assert_close(got, want, where=True):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    wide, exact = (np.where(where, x.astype(np.float64), 0) for x in (got, want))
    if got.dtype.kind in "iu":  # a tie may go either way
        assert np.abs(wide - exact).max(initial=0) <= (got.itemsize == 1)
        assert abs((wide - exact).sum()) <= 2 + got.size / 8
    else:
        tolerance = 2e-5 if got.dtype == np.float32 else 6e-3
        np.testing.assert_allclose(wide, exact, tolerance, tolerance * np.nanmax(np.abs(exact), initial=0))


def agree(kind, *inputs, on_onnxruntime=True, specified=(), sanitize=False, **options):
    """Returns the kernel's results. `specified` masks those of onnxruntime's that must match."""
    model, feeds = node_model(kind, *inputs, **options)
    diff = gpuonnx.Session(model).diff(feeds, sanitize=sanitize)
    assert_passes(diff)
    results, truths = [diff.trace[output.name] for output in model.graph.output], by_reference(model, feeds)
    for got, want in zip(results, truths, strict=True):
        assert_close(got, want)
    for at, got in enumerate(by_onnxruntime(model, feeds) if on_onnxruntime else []):
        assert_close(got, truths[at], dict(enumerate(specified)).get(at, True))
    return results


def maybe(draw, value):
    return value if draw(st.booleans()) else None
