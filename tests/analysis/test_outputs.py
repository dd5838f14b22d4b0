"""The outputs have the last word."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import gpuonnx
from gpuonnx import cli
from gpuonnx.providers.ort.provider import OrtProvider
from tests.fixes.running import pasted, run_alone
from tests.results.shown import round_trip
from tests.support import reported_cases as cases
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand

pytestmark = pytest.mark.slow

F16, F32 = np.float16, np.float32
UNSTABLE = {
    "log_of_sigmoid_fp16": ("Log_y", "Sigmoid_p"),
    "tanh_over_its_argument": ("Div_y", "Tanh_t"),
    "topk_near_ties_before_gridsample": ("TopK_best", "MatMul_raw"),
}


def one_ulp_up(x):
    return np.nextafter(x, x.dtype.type(np.inf))


def cancelling(prefix=(), dtype=F32):
    """(x + 1000) - 1000, which leaves little of a small x but the rounding of the Add."""
    nodes = [*prefix, op("Add", "x big", "raised"), op("Sub", "raised big", "lowered"), op("Abs", "lowered", "y")]
    feeds = {"x": rand(0, 64, scale=0.2 if dtype == F16 else 1e-4, dtype=dtype)}
    return model_of(nodes, feeds, {"big": np.array(1000, dtype)}), feeds


def test_each_output_has_its_error_cosine_and_nonfinite():
    nodes = [op("Neg", "x", "y"), op("Neg", "i", "j"), op("Abs", "x", "z"), op("Relu", "x", "same")]
    feeds = {"x": rand(0, 50), "i": np.arange(10)}
    patch = {"y": lambda y: y + F32(0.1), "j": lambda j: j * (j != -3), "z": lambda z: np.where(z > 1.5, np.nan, z)}
    diff = gpuonnx.Session(model_of(nodes, feeds, outputs="y j z same")).diff(feeds, patch=patch)
    rows, got, want = diff.outputs.set_index("output"), diff.trace["y"], -feeds["x"]
    assert list(diff.outputs) == ["output", "error", "cosine", "nonfinite"]
    assert rows.error["y"] == pytest.approx(np.linalg.norm(got - want) / np.linalg.norm(want))
    assert rows.cosine["y"] == pytest.approx(got @ want / np.linalg.norm(got) / np.linalg.norm(want))
    assert rows.error[["j", "z", "same"]].tolist() == [0.1, np.inf, 0]
    assert rows.nonfinite.tolist() == [0, 0, (abs(want) > 1.5).sum(), 0]
    assert [row["error"] for row in json.loads(json.dumps(diff.to_dict(), allow_nan=False))["outputs"]][1:] == [
        0.1,
        "inf",
        0,
    ]
    assert "Of 4 outputs the furthest, 'z', is NaN or Inf in" in repr(diff)


def test_a_mask_does_not_hide_the_error_beside_it():
    model, feeds = one_node("Add", F32([1, 1, -3e38]), F32(0))
    diff = gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: y * F32([1.5, 1.5, 1])})
    assert diff.outputs.error[0] == pytest.approx(0.5)


def test_samples_have_their_rows_and_the_summary_gives_the_worst():
    model, feeds = one_node("Neg", F32([1]))
    diff = gpuonnx.Session(model).diff([feeds, {"x0": F32([10])}], patch={"y": lambda y: y - 1})
    assert diff.outputs[["sample", "error"]].values.tolist() == [[0, 1], [1, pytest.approx(0.1)]]
    assert "In the worst sample, the output 'y' is off by 1 from the CPU" in repr(diff)


@pytest.mark.parametrize("name", UNSTABLE)
def test_legal_rounding_that_grows_is_unstable_and_has_a_workaround(webgpu, name, tmp_path):
    (node, rounder), (model, feeds) = UNSTABLE[name], getattr(cases, name)()
    diff = webgpu(model).diff(feeds)
    (finding,) = diff.culprits
    assert (finding.nodes, finding.verdict, finding.cause, diff.ok) == ([node], "unstable", "rounding", False)
    assert f"{node!r} (opset {model.opset_import[0].version}) magnifies the rounding of" in finding.message
    assert repr(rounder) in finding.message
    assert ("Near ties were reordered" in finding.message) == (node == "TopK_best")
    assert finding.impact == diff.outputs.error[0] > 0.1
    round_trip(diff, tmp_path / "run")

    onnx.save(model, tmp_path / "model.onnx")
    workaround = webgpu(tmp_path / "model.onnx").diff(feeds).workaround(tmp_path / "mended.onnx")
    assert workaround.found, workaround
    assert workaround.on_cpu == ["Tanh_t"] if node == "Div_y" else rounder in workaround.float32
    assert workaround.error_after < 0.1 < workaround.error_before
    if node != "TopK_best":
        x = feeds["x"].astype(float)
        want = np.tanh(x) / x if node == "Div_y" else -np.log1p(np.exp(-x))
        np.testing.assert_allclose(pasted(workaround, feeds, tmp_path)[0], want, rtol=0.02)

    written = finding.repro(tmp_path / "bug")
    assert written.reproduced, written
    assert run_alone(written.script, tmp_path)[0] == 1


@pytest.mark.parametrize("name", ["log_of_sigmoid_fp16", "tanh_over_its_argument"])
def test_kernels_that_lose_nothing_there_pass(name):
    model, feeds = getattr(cases, name)()
    assert (diff := gpuonnx.Session(model).diff(feeds)).ok, diff


def test_the_command_line_fails_on_it(webgpu, tmp_path, capsys):
    model, feeds = cases.log_of_sigmoid_fp16()
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **feeds)
    arguments = ["diff", str(tmp_path / "model.onnx"), "--inputs", str(tmp_path / "x.npz"), "--provider", "ort:webgpu"]
    assert cli.main([*arguments, "--json"]) == 1
    told = json.loads(capsys.readouterr().out)
    assert told["outputs"] == [{"output": "y", "error": "inf", "cosine": None, "nonfinite": 1}]
    assert [told["culprits"][0][key] for key in ("verdict", "cause", "impact")] == ["unstable", "rounding", "inf"]


@pytest.mark.parametrize("capture", [None, []])
def test_float16_that_the_cpu_reference_loses_too_is_found(capture, tmp_path):
    """onnxruntime's CPU provider carries float32 through such nodes, so the user sees it right there."""
    model, feeds = cancelling(dtype=F16)
    diff = gpuonnx.Session(model).diff(feeds, capture=capture)
    np.testing.assert_array_equal(diff.trace["y"], diff.reference["y"])
    assert blamed(diff) == [("Sub_lowered", "unstable")]
    assert "the Add node 'Add_raised'" in diff.culprits[0].message
    assert diff.culprits[0].repro(tmp_path / "bug", shrink=True).reproduced
    assert diff.workaround(tmp_path / "mended.onnx").float32 == ["Add_raised", "Sub_lowered"]


def test_the_cpus_own_rounding_does_not_count_against_the_gpu():
    """Both of these Adds are within their bound, and only the second gives the float64 run's result."""
    feeds = {"x": F32([2**-25 * 3])}
    nodes = [op("Add", "x one", "s"), op("Greater", "s one", "y")]
    session = gpuonnx.Session(model_of(nodes, {"x": feeds["x"]}, {"one": F32(1)}))
    diff = session.diff({"x": F32([2**-25])}, patch={"s": one_ulp_up})
    assert (diff.trace["y"].tolist(), diff.reference["y"].tolist()) == ([True], [False])
    assert diff.ok, diff
    assert diff.outputs.error[0] == 0
    assert blamed(session.diff(feeds, patch={"s": lambda s: F32([1])})) == [("Greater_y", "unstable")]


@pytest.mark.parametrize("tail", [[], [op("Reshape", "mean shape", "y")]])
def test_an_output_that_is_all_rounding_is_not_far(tail):
    x = rand(0, 8, 512)
    feeds = {"x": x - x.mean(1, keepdims=True)}
    model = model_of(
        [op("ReduceMean", "x axis", "mean"), *tail], feeds, {"axis": ints(1), "shape": ints(8)}, "y" if tail else "mean"
    )
    diff = gpuonnx.Session(model).diff(feeds)
    assert diff.outputs.error[0] > 0.1
    assert diff.ok, diff
    assert "That is no fault: it is within its last node's rounding" in repr(diff)


def test_a_culprit_explains_only_the_outputs_that_it_moves():
    model, feeds = cancelling([op("Neg", "x", "other")])
    model.graph.output.append(helper.make_empty_tensor_value_info("other"))
    session = gpuonnx.Session(model)
    assert session.diff(feeds).ok
    diff = session.diff(feeds, patch={"other": lambda x: x * 2, "raised": one_ulp_up})
    assert blamed(diff) == [("Neg_other", "mismatch"), ("Sub_lowered", "unstable")]
    assert blamed(session.diff(feeds, patch={"raised": lambda x: x + 1})) == [("Add_raised", "mismatch")]


def test_rounding_that_steers_a_branch_is_unstable():
    def branch(kind):
        return helper.make_graph([op(kind, "x", kind)], kind, [], [helper.make_empty_tensor_value_info(kind)])

    nodes = [op("Add", "x x", "s"), op("Greater", "s two", "is_more")]
    nodes.append(op("If", "is_more", "y", then_branch=branch("Neg"), else_branch=branch("Abs")))
    feeds = {"x": F32([1])}
    diff = gpuonnx.Session(model_of(nodes, feeds, {"two": F32(2)})).diff(feeds, patch={"s": one_ulp_up})
    assert blamed(diff) == [("Greater_is_more", "unstable")], diff


def test_a_models_own_quantization_noise_is_no_instability():
    """Each layer's quantizer tips a few more values than the last."""
    nodes, weights = [op("Mul", "x one", "h0")], {"one": F32(1), "scale": F32(1 / 12), "zero": np.int8(0)}
    for at in range(8):
        weights[f"w{at}"] = rand(at, 64, 64, scale=0.3)
        nodes += [
            op("QuantizeLinear", f"h{at} scale zero", f"q{at}"),
            op("DequantizeLinear", f"q{at} scale zero", f"d{at}"),
        ]
        nodes += [op("MatMul", f"d{at} w{at}", f"m{at}"), op("Sin", f"m{at}", f"h{at + 1}")]
    feeds = {"x": (np.round(rand(9, 16, 64) * 12) + (rand(8, 16, 64) > 1.5) / 2).astype(F32) * weights["scale"]}
    diff = gpuonnx.Session(model_of(nodes, feeds, weights, "h8")).diff(feeds, patch={"h0": one_ulp_up})
    assert diff.outputs.error[0] > 0.1
    assert diff.ok, diff
    assert "the model's own quantization makes it uncertain" in repr(diff)


def test_a_whole_model_that_alone_is_far_is_no_pass(webgpu, monkeypatch):
    """A fusion may round in another way than the single nodes did, and be within the bound of that."""
    model, feeds = cancelling()
    feeds["x"] = np.round(abs(feeds["x"]) * 2**14 + 1).astype(F32) / 2**14
    monkeypatch.setattr(OrtProvider, "run_original", lambda *arguments: [feeds["x"] + F32(2**-14)])
    diff = webgpu(model).diff(feeds)
    np.testing.assert_array_equal(diff.trace["y"], feeds["x"])
    assert blamed(diff) == [("Sub_lowered", "unstable")], diff
    assert "Only the whole model shows this" in diff.culprits[0].message
    assert diff.outputs.error[0] > 0.1


def test_a_tolerance_reaches_the_outputs(webgpu):
    model, feeds = cases.tanh_over_its_argument()
    assert webgpu(model).diff(feeds, atol=1e4).ok


def test_the_stepper_tells_it_at_the_end():
    model, feeds = cancelling(dtype=F16)
    stepper = gpuonnx.Session(model).step(feeds).run(until="lowered")
    assert not stepper.culprits
    assert [finding.verdict for finding in stepper.run().culprits] == ["unstable"]


def test_compare_follows_suit(webgpu):
    model, feeds = cases.log_of_sigmoid_fp16()
    right, lost = gpuonnx.Session(model).trace(feeds), webgpu(model).trace(feeds)
    for comparison, wrong in [(gpuonnx.compare(right, lost), "b"), (gpuonnx.compare(lost, right), "a")]:
        assert [(parting.nodes, parting.wrong) for parting in comparison.partings] == [(["Log_y"], wrong)]
        assert "agree" not in repr(comparison)
        assert "magnifies the rounding of the Sigmoid node" in repr(comparison)
    assert not gpuonnx.compare(right, {"y": lost["y"]}).ok


def test_the_rounding_that_a_cast_asks_for_is_no_instability():
    nodes = [
        op("Cast", "x", "h", to=TensorProto.FLOAT16),
        op("Cast", "h", "high", to=TensorProto.FLOAT),
        op("Sub", "x high", "y"),
    ]
    feeds = {"x": rand(0, 99)}
    assert gpuonnx.Session(model_of(nodes, feeds)).diff(feeds).ok


def test_nor_is_the_text_of_a_rounded_float():
    feeds = {"x": rand(0, 9)}
    model = model_of([op("Exp", "x", "e"), op("Cast", "e", "y", to=TensorProto.STRING)], feeds)
    assert gpuonnx.Session(model).diff(feeds, patch={"e": one_ulp_up}).ok


@pytest.mark.parametrize(("ties", "is_ok"), [(2, True), (200, False)])
def test_a_threshold_may_select_a_few_more_but_not_many(ties, is_ok):
    feeds = {"x": rand(0, 1000)}
    feeds["x"][:ties] = 0.25
    model = model_of(
        [op("Add", "x x", "s"), op("Greater", "s half", "g"), op("NonZero", "g", "y")], feeds, {"half": F32(0.5)}
    )
    diff = gpuonnx.Session(model).diff(feeds, patch={"s": one_ulp_up})
    assert diff.trace["y"].size == diff.reference["y"].size + ties
    assert diff.ok == is_ok, diff


def test_a_small_fault_does_not_explain_an_infinity(webgpu):
    nodes = [op("Sigmoid", "x", "p"), op("Log", "p", "l"), op("Relu", "x", "r"), op("Add", "l r", "y")]
    feeds = {"x": F16([-12, 0, 3])}
    diff = webgpu(model_of(nodes, feeds)).diff(feeds, patch={"r": lambda r: r * F16(1.05)})
    assert blamed(diff) == [("Log_l", "unstable"), ("Relu_r", "mismatch")]


def test_a_workaround_reaches_into_a_function(webgpu, tmp_path):
    body = [op("Sigmoid", "x", "p"), op("Log", "p", "y")]
    function = helper.make_function("local", "LogSigmoid", ["x"], ["y"], body, [helper.make_opsetid("", 21)])
    feeds = {"x": F16([-12, 0, 3])}
    diff = webgpu(model_of([op("LogSigmoid", "x", "y", domain="local")], feeds, functions=[function])).diff(feeds)
    assert "Sigmoid_p" in diff.workaround(tmp_path / "mended.onnx").on_cpu


def test_capture_changes_no_verdict_in_a_loop():
    nodes = [
        op("Identity", "go", "again"),
        op("Add", "s big", "p"),
        op("Sub", "p big", "n"),
        op("Identity", "n", "row"),
    ]
    kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "s": TensorProto.FLOAT16}
    inputs = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    body = helper.make_graph(
        nodes, "body", inputs, list(map(helper.make_empty_tensor_value_info, ["again", "n", "row"]))
    )
    feeds, weights = {"x": rand(0, 64, dtype=F16)}, {"trips": np.array(3), "yes": np.array(True), "big": F16(2000)}
    session = gpuonnx.Session(model_of([op("Loop", "trips yes x", "y z", body=body)], feeds, weights, "y z"))
    whole, sparing = session.diff(feeds), session.diff(feeds, capture=[])
    expected = [(f"Loop_y/iteration {at}/Sub_n", "unstable") for at in (0, 2)]  # the last one makes `y`
    assert blamed(whole) == blamed(sparing) == expected
    assert sparing.outputs.equals(whole.outputs)
