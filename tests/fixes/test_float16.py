import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import parser

import gpuonnx
from gpuonnx import cli, demo
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.save import editable, write_model
from tests.fixes.running import normalized
from tests.support.cases import CASES, build, layernorm_chain
from tests.support.graphs import model_of, op, rand
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence


def with_an_outlier():
    x = rand(5, 1, 6, 96)
    x[0, 2, 11] = 700
    return build(layernorm_chain("x", "y"), {"x": x}, {"two": np.float32(2), "eps": np.float32(1e-12)}, opset=14)


def test_a_square_that_overflows_keeps_two_nodes_in_float32(tmp_path):
    model, feeds = with_an_outlier()
    report = gpuonnx.Session(model).float16(feeds)
    assert (report.survives, report.keep) == (False, ["Pow_squared", "ReduceMean_variance"]), report
    assert report.error_after < 0.002 < 0.5 < report.error
    assert [(found.node, found.verdict) for found in report.diff.culprits] == [("Pow_squared", "overflow")]
    assert report.diff.trace["centered"].dtype == np.float16

    rows = report.table.set_index("tensor")
    assert rows.headroom["x"] == pytest.approx(65504 / 700)
    assert (rows.status["squared"], rows.too_large["squared"]) == ("overflows", 1)
    assert report.constants[["tensor", "status"]].values.tolist() == [["eps", "underflows"]]
    assert "squared: 4.8e+05" in [label.get_text() for label in report.plot().axes[0].texts]

    saved = report.save(tmp_path / "half.onnx")
    onnx.checker.check_model(saved, full_check=True)
    (y,) = gpuonnx.Session(saved).run(None, feeds)
    assert y.dtype == np.float32
    assert 0 < np.abs(y - normalized(feeds["x"], 0)).max() < 0.02


def test_lost_precision_counts_as_well_as_lost_range():
    """Every value fits, but at 1,000 float16 has steps of a half."""
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    report = gpuonnx.Session(model).float16(feeds)
    assert set(report.table.status) == {"fits"}
    assert report.keep == ["ReduceMean_mean", "Sub_centered"], report
    assert gpuonnx.Session(model).float16(feeds, tolerance=10).survives


def test_a_constant_that_does_not_fit_keeps_its_reader():
    nodes = [op("Neg", "x", "a"), op("Mul", "a scale", "b"), op("Abs", "b", "y")]
    model, feeds = build(nodes, {"x": rand(0, 9, scale=0.01)}, {"scale": np.float32(1e5)})
    report = gpuonnx.Session(model).float16(feeds)
    assert (report.keep, list(report.constants.tensor)) == (["Mul_b"], ["scale"])


def test_what_only_the_provider_gets_wrong_is_kept_too(webgpu, live):
    nodes = [op("Abs", "x", "a"), op("MatMul", "a b", "c"), op("Neg", "c", "y")]
    model, feeds = build(nodes, {"x": np.ones((1, 4096), np.float32)}, {"b": np.ones((4096, 1), np.float32)})
    report = webgpu(model).float16(feeds)
    assert report.keep == ["MatMul_c"], report
    # Where the sum stalls depends on the adapter.
    stalled = live("matmul_fp16_long_inner_dimension").trace["y"].item()
    assert f"{(4096 - stalled) / 4096:.2g} on the provider and 0 on the CPU" in repr(report)


def test_minilm_survives_although_its_mask_and_epsilons_do_not_fit(tmp_path):
    report = gpuonnx.Session(downloaded("minilm"), "cpu").float16(padded_sentence())
    assert report.survives, report
    assert report.constants.status.value_counts().to_dict() == {"underflows": 13, "overflows": 1}
    saved = report.save(tmp_path / "half.onnx")
    assert saved.stat().st_size < 0.52 * Path(downloaded("minilm")).stat().st_size
    half, full = (onnxruntime.InferenceSession(m).run(None, padded_sentence()) for m in (saved, downloaded("minilm")))
    assert 0 < relative_error(half, full) < 0.02


AWKWARD = """<ir_version: 3, opset_import: ["": 13]>
g (float[1, 1, 2, 3] x, bool c, float[3] w) => (float[1, 1, 4, 6] y, float[1, 1, 2, 3] a, float[3] w, float[3] z)
<float[3] w = {1, 2, 3}> {
    a = Mul(x, w)
    scales = Constant<value = float[4] {1, 1, 2, 2}>()
    wide = Resize(a, , scales)
    shape = Shape(wide)
    zeros = ConstantOfShape(shape)
    whole = Cast<to = 7>(zeros)
    back = Cast<to = 1>(whole)
    y = Sum(wide, back, zeros)
    a_float16 = Neg(w)
    z = If(c) <then_branch = t () => (float[3] o) { o = Abs(a_float16) },
               else_branch = e () => (float[3] p) { p = Neg(w) }>
}"""


def converted_cases():
    yield pytest.param(parser.parse_model(AWKWARD), {"x": rand(0, 1, 1, 2, 3), "c": np.array(True)}, id="awkward")
    for name in ("conv_activation_fusion", "resize_cubic_antialias_downscale", "concat_with_empty_cache"):
        yield pytest.param(*CASES[name](), id=name)


@pytest.mark.parametrize(("model", "feeds"), list(converted_cases()))
def test_any_choice_of_nodes_gives_a_valid_model_with_the_same_interface(tmp_path, model, feeds):
    record = gpuonnx.Session(model, "cpu").trace(feeds)._record
    converter = Converter(record, Rerunner(record).reference, np.float32, np.float16)
    names, want = list(record.graph.nodes_by_name), [record.value(name) for name in record.graph.outputs]
    for chosen in (names, names[::2], names[1::2], names[::3], []):
        path = write_model(converter.convert(editable(record.graph), chosen), tmp_path / "half.onnx")
        onnx.checker.check_model(path, full_check=True)
        got = gpuonnx.Session(path, "cpu").run(None, feeds)
        assert [value.dtype for value in got] == [value.dtype for value in want]
        assert chosen is not names or relative_error(got, want) > 0
        assert relative_error(got, want) <= (0.005 if chosen else 0)


def test_what_is_left_out_or_cannot_be_judged_is_reported(tmp_path):
    report = gpuonnx.Session(parser.parse_model(AWKWARD)).float16({"x": rand(0, 1, 1, 2, 3), "c": True})
    assert "Never ran, and so left in float32: the else_branch of 'If_9'" in repr(report)

    x = rand(0, 3)
    noisy = model_of([op("RandomNormalLike", "x", "r"), op("Add", "r x", "y")], {"x": x})
    report = gpuonnx.Session(noisy).float16(x)
    assert (report.survives, report.keep, len(report.table)) == (False, None, 3)
    with pytest.raises(gpuonnx.InputError, match="random"):
        report.save(tmp_path / "half.onnx")


def test_bad_input_names_its_cause():
    with pytest.raises(gpuonnx.InputError, match="No node of the model computes in float32"):
        gpuonnx.Session(CASES["matmul_fp16_long_inner_dimension"]()[0]).float16()
    with pytest.raises(gpuonnx.InputError, match="tolerance"):
        gpuonnx.Session(demo.MODEL).float16(tolerance=float("nan"))
    with pytest.raises(gpuonnx.NodeError, match="MatMul_y"):
        gpuonnx.Session(model_of([op("MatMul", "x x", "y")], {"x": rand(0, 2, 3)})).float16()


def test_the_command_line_answers_by_its_exit_code(tmp_path, capsys):
    assert cli.main(["float16", str(demo.MODEL)]) == 0
    assert "It survives float16" in capsys.readouterr().out
    model, feeds = with_an_outlier()
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", **feeds)
    files = [tmp_path / "model.onnx", "--inputs", tmp_path / "x.npz", "--output", tmp_path / "half.onnx"]
    assert cli.main(["float16", "--json", *map(str, files)]) == 1
    assert json.loads(capsys.readouterr().out)["keep"] == ["Pow_squared", "ReduceMean_variance"]
    assert gpuonnx.Session(tmp_path / "half.onnx").diff(feeds).ok
