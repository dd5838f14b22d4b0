"""What was not really tested is not called ok."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import gpuonnx
from tests.results.shown import round_trip
from tests.support import reported_cases as cases
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand, verdicts

F32 = np.float32


def branch(*nodes):
    name = nodes[-1].output[0]
    return helper.make_graph(nodes, name, [], [helper.make_empty_tensor_value_info(name)])


def either(condition, output="y", then=None):
    branches = {"then_branch": then or branch(op("Neg", "x", "n")), "else_branch": branch(op("Abs", "x", "a"))}
    return op("If", condition, output, **branches)


def test_a_node_that_met_only_an_empty_tensor_is_unchecked():
    model, feeds = cases.no_detections()
    diff = gpuonnx.Session(model).diff(feeds)
    assert verdicts(diff) == {"Greater_keep": "ok", "Compress_kept": "ok", "Relu_y": "unchecked"}
    assert "Not checked, 1 node: it met only empty or all-NaN tensors" in repr(diff)


@pytest.mark.parametrize("x", [F32([]), F32([np.nan, np.nan]), F32([np.nan, 1])])
def test_it_alone_is_no_pass_but_can_still_be_wrong(x):
    model, feeds = one_node("Softmax", x)
    session = gpuonnx.Session(model)
    assert (session.diff(feeds).ok, session.diff(feeds).culprits) == (False, [])
    assert blamed(session.diff(feeds, patch={"y": lambda y: F32([0, 0])})) == [("Softmax_y", "mismatch")]


def test_an_empty_sample_does_not_fail_the_others():
    model, samples = cases.conv_empty_batch_then_data()
    session = gpuonnx.Session(model)
    assert session.diff(samples).ok
    assert not session.diff(samples[:1] * 2).ok


def test_the_summary_names_each_branch_that_never_ran(tmp_path):
    model, feeds = cases.fault_behind_a_sample_rate()
    session = gpuonnx.Session(model)
    assert "Never ran, and so not checked: the then_branch of 'If_y'." in repr(
        round_trip(session.diff(feeds), tmp_path / "a")
    )
    assert "Never ran" not in repr(session.diff([feeds, feeds | {"rate": np.array(16000)}]))


def test_a_branch_that_ran_in_any_iteration_has_run():
    inputs = [
        helper.make_tensor_value_info(name, kind, [])
        for name, kind in [("i", TensorProto.INT64), ("go", TensorProto.BOOL)]
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, ["go", "chosen"]))
    body = helper.make_graph(
        [op("Equal", "i one", "is_second"), either("is_second", "chosen")], "body", inputs, outputs
    )
    feeds = {"x": rand(0, 3), "trips": np.array(1)}
    session = gpuonnx.Session(model_of([op("Loop", "trips -", "y", body=body)], feeds, {"one": np.array(1)}))
    assert "the then_branch of 'Loop_y/If_chosen'" in repr(session.diff(feeds))
    assert "Never ran" not in repr(session.diff(feeds | {"trips": np.array(2)}))


def test_generated_inputs_find_the_fault_behind_a_sample_rate(webgpu):
    diff = webgpu(cases.fault_behind_a_sample_rate()[0]).diff()
    assert [(finding.op_type, finding.sample) for finding in diff.culprits] == [
        ("ReduceLogSumExp", "seed 0, rate=16000")
    ]
    assert diff.generated
    assert diff.trace["rate"] == 16000


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("capture", [None, []])
def test_a_merged_decoders_switch_is_tried_both_ways(seed, capture):
    feeds = {"x": rand(0, 3), "use_cache_branch": np.array([True])}
    diff = gpuonnx.Session(model_of([either("use_cache_branch")], feeds)).diff(seed=seed, capture=capture)
    assert sorted(sample.trace["use_cache_branch"].item() for sample in diff.samples.values()) == [False, True]
    assert diff.ok
    assert "Never ran" not in repr(diff)


def test_nested_branches_and_thresholds_are_reached_and_patched():
    inner = branch(op("Less", "level limit", "is_low"), either("is_low", "inner"))
    nodes = [
        op("Cast", "mode", "wide", to=TensorProto.FLOAT),
        op("Greater", "wide five", "is_on"),
        either("is_on", then=inner),
    ]
    feeds = {"x": rand(0, 3), "mode": np.array(0), "level": F32(0)}
    session = gpuonnx.Session(model_of(nodes, feeds, {"five": F32(5), "limit": F32(-40)}))
    diff = session.diff(patch={"If_y/then_branch/If_inner/then_branch/n": lambda n: n + 1})
    assert [finding.sample for finding in diff.culprits] == ["seed 0, mode=6, level=-41.0"]


def test_a_condition_that_no_input_steers_is_only_named():
    nodes = [op("Size", "x", "size"), op("Equal", "size zero", "is_empty"), either("is_empty")]
    diff = gpuonnx.Session(model_of(nodes, {"x": rand(0, 3)}, {"zero": np.array(0)})).diff()
    assert (diff.samples, "the then_branch of 'If_y'" in repr(diff)) == ({}, True)


def test_made_up_inputs_that_do_not_suit_a_branch_blame_no_node():
    nodes = [op("Equal", "rate wanted", "is_wanted"), either("is_wanted", then=branch(op("Reshape", "x shape", "r")))]
    model = model_of(
        nodes, {"x": rand(0, 3), "rate": np.array(0)}, {"wanted": np.array(8000), "shape": ints(256)}, dims={"x": ["n"]}
    )
    diff = gpuonnx.Session(model).diff()
    assert diff.ok, diff
    assert "Inputs were generated for the then_branch of 'If_y', but do not suit the model" in repr(diff)


@pytest.mark.parametrize(("threshold", "samples"), [(10, ["seed 0", "seed 0, x times 16"]), (2000, [])])
def test_data_is_scaled_no_more_than_needed_and_never_into_an_overflow(threshold, samples):
    nodes = [
        op("ReduceMax", "x", "peak"),
        op("Greater", "peak limit", "is_loud"),
        either("is_loud", then=branch(op("Mul", "x x", "m"))),
    ]
    model = model_of(nodes, {"x": rand(0, 64, dtype=np.float16)}, {"limit": np.float16(threshold)})
    diff = gpuonnx.Session(model).diff()
    assert (diff.ok, list(diff.samples)) == (True, samples)
