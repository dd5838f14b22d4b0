"""Large weights reach the worker beside their model, and do not pile up there."""

import ml_dtypes
import numpy as np
import psutil
import pytest
from onnx import helper

from gpuonnx.providers.ort import client as runtime
from tests.support.cases import layernorm_chain
from tests.support.graphs import blamed, model_of, op, rand

pytestmark = pytest.mark.slow


def test_a_fusion_that_takes_large_weights_is_found(webgpu):
    nodes = [*layernorm_chain("x", "unit"), op("Mul", "unit gain", "scaled"), op("Add", "scaled bias", "y")]
    weights = {"two": np.float32(2), "eps": np.float32(1e-5), "gain": rand(0, 2048), "bias": rand(1, 2048)}
    feeds = {"x": rand(2, 1, 8, 2048) + 1000}
    (finding,) = webgpu(model_of(nodes, feeds, weights, opset=13)).diff(feeds).culprits
    assert len(finding.nodes) == 9
    assert "into: LayerNormalization" in finding.message


def branch(name, kind):
    return helper.make_graph([op(kind, "n captured", name)], name, [], [helper.make_empty_tensor_value_info(name)])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_group_whose_weights_are_folded_captured_or_only_measured_is_innocent(webgpu, dtype):
    nodes = [
        op("Neg", "x", "a"),
        op("Conv", "a w", "c"),
        op("BatchNormalization", "c scale shift shift scale", "n"),
        op("If", "choice", "chosen", then_branch=branch("sum", "Add"), else_branch=branch("product", "Mul")),
        op("Shape", "measured", "shape"),
        op("Reshape", "chosen shape", "flat"),
        op("Transpose", "turned", "back"),
        op("Add", "flat back", "y"),
    ]
    shapes = {
        "w": (2048, 3, 1, 1),
        "shift": (2048,),
        "captured": (2048, 1, 1),
        "measured": (64, 32),
        "turned": (32, 64),
    }
    weights = {name: rand(at, *shape, dtype=dtype) for at, (name, shape) in enumerate(shapes.items())}
    feeds = {"x": rand(9, 1, 3, 1, 1, dtype=dtype), "choice": np.array(True)}
    model = model_of(nodes, feeds, weights | {"scale": np.abs(weights["shift"]) + 1})
    # With a culprit left out, the other nodes are run as a group.
    assert blamed(webgpu(model).diff(feeds, patch={"a": lambda a: a * 2})) == [("Neg_a", "mismatch")]


def test_the_worker_lets_go_of_the_weights_of_nodes_that_have_run(webgpu):
    layers, feeds = 24, {"h0": rand(0, 1, 2048)}
    weights = {f"w{at}": rand(at, 2048, 2048, scale=0.02) for at in range(layers)}
    nodes = [op("MatMul", f"h{at} w{at}", f"h{at + 1}") for at in range(layers)]
    session = webgpu(model_of(nodes, feeds, weights, outputs=f"h{layers}"))
    first, worker = session.trace(feeds, until="h1"), psutil.Process(session._provider.runtime.pid)
    before = worker.memory_info().rss
    again = session.trace(feeds)
    assert worker.memory_info().rss - before < sum(weight.nbytes for weight in weights.values()) / 2
    np.testing.assert_array_equal(again["h1"], first["h1"])
    np.testing.assert_array_equal(session.trace(feeds)[f"h{layers}"], again[f"h{layers}"])


def test_the_weights_of_groups_do_not_pile_up(webgpu):
    """A search runs hundreds of groups."""
    feeds, weight = {"x": rand(0, 1, 2048)}, rand(1, 2048, 2048)
    session = webgpu(model_of([op("Neg", "x", "a"), op("MatMul", "a w", "y")], feeds, {"w": weight}))
    worker, sizes = psutil.Process(session._provider.runtime.pid), []
    for _ in range(16):
        session.diff(feeds, patch={"a": lambda a: a * 2})
        sizes.append(worker.memory_info().rss)
    assert sizes[-1] - sizes[3] < 4 * weight.nbytes


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, np.int8])
def test_a_weight_that_cannot_go_beside_its_group_goes_inside_it(webgpu, dtype):
    nodes = [op("Neg", "x", "a"), op("DequantizeLinear", "w scale", "f"), op("Add", "a f", "y")]
    feeds, weights = {"x": rand(0, 64, 128)}, {"w": rand(1, 64, 128, dtype=dtype), "scale": np.float32(0.5)}
    diff = webgpu(model_of(nodes, feeds, weights)).diff(feeds, patch={"a": lambda a: a * 2})
    assert blamed(diff) == [("Neg_a", "mismatch")], diff


def test_large_weights_that_are_used_in_turn_come_to_stay(webgpu, monkeypatch):
    feeds, weights = {"h0": rand(0, 1, 2048)}, {f"w{at}": rand(at, 2048, 2048) for at in range(3)}
    nodes = [op("MatMul", f"h{at} w{at}", f"h{at + 1}") for at in range(3)]
    session, loads, load = webgpu(model_of(nodes, feeds, weights, outputs="h3")), [], runtime.load_model
    monkeypatch.setattr(runtime, "load_model", lambda *arguments: loads.append(1) or load(*arguments))
    counts = []
    for _ in range(5):
        session.trace(feeds)
        counts.append(len(loads))
        loads.clear()
    assert counts == [3 + 2, 2, 0, 0, 0]  # the first run also loads two probes, which displace one of its nodes
