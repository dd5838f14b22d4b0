"""A diff runs many nodes at once, and must find what the stepper finds node by node."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from onnx import TensorProto, helper

from gpuonnx.errors import Cause, Failure, ProviderError
from gpuonnx.providers.ort.process import Worker
from gpuonnx.providers.ort.provider import OrtProvider
from tests.providers.ort.test_live_failures import surrounded
from tests.support import reported_cases as reported
from tests.support.cases import CASES
from tests.support.graphs import assert_as_node_by_node, blamed, ints, model_of, op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence
from tests.support.resnet import resnet_50

pytestmark = pytest.mark.slow


@pytest.fixture
def requests(monkeypatch):
    """Counts what the workers are asked."""
    counts, request = Counter(), Worker.request
    monkeypatch.setattr(
        Worker, "request", lambda self, name, *more: counts.update([name]) or request(self, name, *more)
    )
    return counts


def chain(length, rows=4, width=8):
    kinds = ["Tanh", "Neg", "Sigmoid", "Exp"]
    feeds = {"h0": rand(0, rows, width)}
    nodes = [op(kinds[at % 4], f"h{at}", f"h{at + 1}") for at in range(length)]
    return model_of(nodes, feeds, outputs=f"h{length}", dims={"h0": ["rows", width]}), feeds


def after_a_neighbour(model, feeds):
    """Most cases have one node, which is no stretch. This gives each a healthy one before it."""
    model.graph.input.append(helper.make_tensor_value_info("beside", TensorProto.FLOAT, [4]))
    model.graph.node.insert(0, op("Neg", "beside", "negated"))
    model.graph.output.append(helper.make_empty_tensor_value_info("negated"))
    return model, feeds | {"beside": rand(0, 4)}


HARD = CASES | {
    name: getattr(reported, name)
    for name in [
        "matmulnbits",
        "gqa_growing_cache_between_nodes",
        "topk_near_ties_before_gridsample",
        "log_of_sigmoid_fp16",
        "tanh_over_its_argument",
        "matmul_of_like_terms",
        "no_detections",
        "fault_behind_a_sample_rate",
    ]
}


@pytest.mark.spread
@pytest.mark.parametrize("name", HARD)
def test_hard_cases_get_the_verdicts_of_node_by_node(webgpu, name):
    model, feeds = HARD[name]()
    model, feeds = after_a_neighbour(model, feeds[0] if isinstance(feeds, list) else feeds)
    assert_as_node_by_node(webgpu(model), feeds)


@pytest.mark.spread
@pytest.mark.parametrize("name", ["minilm", "minilm-int8", "resnet-50"])
def test_real_models_get_them_from_one_session_that_is_kept(webgpu, requests, name):
    is_text = name != "resnet-50"
    session = webgpu(downloaded(name) if is_text else resnet_50())
    feeds = padded_sentence(12, 9) if is_text else {"image": rand(0, 1, 3, 48, 40)}
    first = session.diff(feeds)
    assert requests["load_stretch"] == 1 and requests["load"] < 20, requests
    requests.clear()
    second = assert_as_node_by_node(session, feeds, after_the_diff=lambda: requests.update(seen=requests.total()))
    assert requests["seen"] == 2  # one run of the stretch, and one request for the whole model
    assert first.ok
    pd.testing.assert_frame_equal(first.table, second.table)


@pytest.mark.parametrize("name", ["matmul_empty_inner_dimension", "pow_negative_base_whole_exponent"])
def test_a_node_that_failed_spoils_no_later_stretch(webgpu, requests, monkeypatch, name):
    model, feeds = surrounded(*CASES[name]())
    session, failed, run = webgpu(model), [], OrtProvider.run_stretch
    first = session.diff(feeds)

    def watched(*arguments):
        failed.append(True)
        results = run(*arguments)
        failed[-1] = False
        return results

    monkeypatch.setattr(OrtProvider, "run_stretch", watched)
    assert blamed(session.diff(feeds)) == blamed(first) and len(first.culprits) == 1
    assert failed and not any(failed)


def test_a_hang_is_waited_for_in_one_stretch_only(webgpu, monkeypatch):
    tries = []

    def hang(self, nodes, *arguments):
        tries.append(len(nodes))
        raise ProviderError(Failure(Cause.HANG, "it hung"))

    monkeypatch.setattr(OrtProvider, "run_stretch", hang)
    model, feeds = chain(16)
    diff = webgpu(model).diff(feeds)
    assert diff.ok and tries == [16]
    assert "A stretch of unoptimized nodes failed, but none of them does alone: it hung" in repr(diff)


def test_a_node_that_is_wrong_only_once_is_blamed(webgpu, monkeypatch):
    """A race must not pass for a fusion."""
    run, factors = OrtProvider.run_stretch, iter([2])

    def racing(*arguments):
        tensors, on_device = run(*arguments)
        return tensors | {"h8": tensors["h8"] * next(factors, 1)}, on_device

    monkeypatch.setattr(OrtProvider, "run_stretch", racing)
    model, feeds = chain(8)
    diff = webgpu(model).diff(feeds)
    assert blamed(diff) == [("Exp_h8", "mismatch")]
    assert "A repeat on the same inputs disagrees" in diff.culprits[0].message


@pytest.mark.parametrize("spreads", [False, True])
def test_a_node_that_is_wrong_only_in_a_stretch_is_not_blamed(webgpu, monkeypatch, spreads):
    """As from a provider that fuses although it was told not to. The fault may move to another node when cut."""
    run = OrtProvider.run_stretch

    def fusing(self, nodes, *arguments):
        tensors, on_device = run(self, nodes, *arguments)
        for node in nodes[-1:] if spreads else [node for node in nodes if node.name == "Exp_h8"]:
            tensors[node.outputs[0]] = tensors[node.outputs[0]] * 2
        return tensors, on_device

    monkeypatch.setattr(OrtProvider, "run_stretch", fusing)
    model, feeds = chain(8)
    diff = assert_as_node_by_node(webgpu(model), feeds)
    assert diff.ok and diff.outputs.error.max() < 1e-5, diff
    assert "another result alone" in repr(diff) and "'Exp_h8'" in repr(diff)


def test_a_patch_splits_its_stretch_and_reaches_the_nodes_after_it(webgpu, requests):
    model, feeds = chain(9)
    diff = assert_as_node_by_node(webgpu(model), feeds, patch={"h5": lambda h: h * 2})
    assert blamed(diff) == [("Tanh_h5", "mismatch")]
    np.testing.assert_array_equal(diff.trace["h6"], -diff.trace["h5"])
    assert requests["load_stretch"] == 2


def test_the_memory_budget_sizes_the_stretches(webgpu, monkeypatch):
    sizes, run = [], OrtProvider.run_stretch

    def measured(*arguments):
        tensors, on_device = run(*arguments)
        sizes.append(sum(tensor.nbytes for tensor in tensors.values()))
        return tensors, on_device

    monkeypatch.setattr(OrtProvider, "run_stretch", measured)
    model, feeds = chain(12, rows=512, width=1024)
    assert webgpu(model, memory_budget="32MiB").diff(feeds).ok
    assert sizes == [8 << 20] * 3


def test_a_dimension_that_changes_is_left_open_from_then_on(webgpu, requests):
    session, loads = webgpu(chain(6)[0]), []
    for rows in (4, 4, 5, 6, 1):
        diff = session.diff({"h0": rand(rows, rows, 8)})
        assert diff.ok and diff.trace["h6"].shape == (rows, 8)
        loads.append(requests.pop("load_stretch", 0))
    assert loads == [1, 0, 1, 0, 0]


def test_shape_arithmetic_does_not_end_a_stretch_but_a_shape_that_the_data_sets_does(webgpu, monkeypatch):
    stretches, run = [], OrtProvider.run_stretch
    monkeypatch.setattr(
        OrtProvider,
        "run_stretch",
        lambda self, nodes, *more: stretches.append([node.op_type for node in nodes]) or run(self, nodes, *more),
    )
    nodes = [
        op("Transpose", "x", "turned"),
        op("Shape", "turned", "shape"),
        op("Reshape", "x shape", "reshaped"),
        op("Greater", "reshaped turned", "larger"),
        op("NonZero", "larger", "places"),
        op("Cast", "places", "numbers", to=TensorProto.FLOAT),
        op("ReduceSum", "numbers axes", "y"),
    ]
    feeds = {"x": rand(0, 3, 5)}
    assert_as_node_by_node(webgpu(model_of(nodes, feeds, {"axes": ints(1)})), feeds)
    assert stretches == [["Transpose", "Reshape", "Greater", "NonZero"], ["Cast", "ReduceSum"]]


def test_a_node_that_onnxruntime_leaves_to_the_cpu_is_never_reported_on_the_gpu(webgpu):
    feeds = {"x": rand(0, 3, 3)}
    nodes = [op("Neg", "x", "a"), op("Det", "a", "b"), op("Mish", "b", "c"), op("Abs", "c", "y")]
    diff = assert_as_node_by_node(webgpu(model_of(nodes, feeds)), feeds)
    assert diff.table.set_index("op_type").placement[["Neg", "Det", "Abs"]].tolist() == ["gpu", "cpu", "gpu"]


def test_the_iterations_of_a_loop_share_one_stretch(webgpu, requests):
    values = [("turn", TensorProto.INT64, []), ("again", TensorProto.BOOL, []), ("h", TensorProto.FLOAT, [4])]
    inputs = [helper.make_tensor_value_info(*value) for value in values]
    outputs = [inputs[1], helper.make_tensor_value_info("next", TensorProto.FLOAT, [4])]
    body = helper.make_graph([op("Tanh", "h", "bent"), op("Add", "bent x", "next")], "body", inputs, outputs)
    feeds = {"x": rand(0, 4), "first": rand(1, 4)}
    model = model_of(
        [op("Loop", "turns go first", "y", body=body)], feeds, {"turns": np.int64(6), "go": np.array(True)}
    )
    assert webgpu(model).diff(feeds).ok
    assert requests["load_stretch"] == 1


def test_the_whole_model_runs_on_the_feeds_of_its_own_diff(webgpu):
    """It starts before the diff ends. A diff that fails in between must leave nothing to a later run."""
    model, feeds = chain(4)
    session = webgpu(model)
    expected = session.run(None, {"h0": feeds["h0"] * 2})[0]
    session._provider.start_original(feeds, 2)
    feeds["h0"] *= 2
    np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
