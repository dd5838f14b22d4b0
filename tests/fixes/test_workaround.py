import math

import numpy as np
import onnx
import pytest
from onnx import parser

import gpuonnx
from gpuonnx import cli, demo
from gpuonnx.analysis.minimize import minimize
from tests.fixes.running import normalized, pasted
from tests.providers.ort.test_live_failures import surrounded
from tests.support.cases import CASES, build
from tests.support.graphs import model_of, op, rand

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def softmax_from_axis_1(x):
    rows = np.exp(x.astype(np.float64)).reshape(len(x), -1)
    return (rows / rows.sum(-1, keepdims=True)).reshape(x.shape)


@pytest.mark.parametrize(
    ("name", "change", "truth", "before", "bound"),
    [
        ("layernorm_decomposed_large_mean", ([], "basic", []), lambda x: normalized(x, 1e-5), 0.01, 1e-3),
        ("softmax_opset11_flattens_trailing_axes", (["Softmax_y"], None, []), softmax_from_axis_1, 1e9, 1e-6),
        (
            "layernorm_decomposed_fp16_outlier",
            ([], None, ["Pow_squared", "ReduceMean_variance"]),
            lambda x: normalized(x, 1e-4),
            0.5,
            2e-2,
        ),
    ],
    ids=["fusion", "error", "overflow"],
)
def test_the_pasted_lines_give_what_numpy_does(live, tmp_path, name, change, truth, before, bound):
    model, feeds = surrounded(*CASES[name]())
    onnx.save(model, "model.onnx")
    found = live(name).workaround()
    assert (found.on_cpu, found.optimization, found.float32) == change, found
    assert found.error_after < 2e-3 < before < found.error_before
    assert (found.model is not None) == bool(found.float32)
    z, _ = pasted(found, feeds, tmp_path)
    assert z.dtype == feeds["outer_x"].dtype
    assert np.abs(z + np.abs(truth(-feeds["outer_x"]))).max() < bound


def test_only_the_culprit_goes_to_the_cpu_when_its_name_is_part_of_another(webgpu, tmp_path):
    nodes = [op("Softmax", "x", "s", axis=1), op("Softmax", "s", "y", axis=-1)]
    nodes[0].name, nodes[1].name = "Softmax", "Softmax_1"
    model, feeds = build(nodes, {"x": rand(1, 2, 3, 4, 5)}, opset=11)
    found = webgpu(model).diff(feeds).workaround(tmp_path / "marked.onnx")
    assert found.on_cpu == ["Softmax"], found
    assert [len(node.metadata_props) for node in onnx.load(found.model).graph.node] == [1, 0]


def test_a_node_that_sums_in_float16_is_widened_and_stays_on_the_gpu(live):
    found = live("matmul_fp16_long_inner_dimension").workaround()
    assert (found.float32, found.on_cpu) == (["MatMul_y"], []), found


def test_a_kernel_is_kept_off_the_gpu_and_a_harmless_culprit_is_left():
    nodes = [op("Softmax", "x", "unused"), op("Softmax", "x", "y")]
    model, feeds = build(nodes, {"x": rand(0, 3, 7)})
    onnx.save(model, "it's mine.onnx")
    found = gpuonnx.Session("it's mine.onnx", kernels=[demo.flawed_softmax]).diff(feeds).workaround()
    assert found.on_cpu == ["Softmax_y"]
    assert "Left as they are" in found.message
    exec(found.code, namespace := {})
    np.testing.assert_allclose(namespace["session"].run(None, feeds)[0], softmax_from_axis_1(feeds["x"]), atol=1e-6)


def test_a_culprit_in_a_loop_is_named_once():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g (float[3, 7] x, int64 trips) => (float[3, 7] y) {
        [loop] y = Loop(trips, , x) <body = b (int64 i, bool c, float[3, 7] v) => (bool more, float[3, 7] next) {
            [same] more = Identity(c)
            [share] next = Softmax(v)
        }>
    }""")
    diff = gpuonnx.Session(model, kernels=[demo.flawed_softmax]).diff({"x": rand(0, 3, 7), "trips": 3})
    assert len(diff.culprits) == 3
    assert diff.workaround().on_cpu == ["share"]
    assert diff.culprits[1].repro("inner").reproduced


def test_one_overflow_may_hide_the_next():
    """The first makes zeros, so that the second square is small until the first is fixed."""
    nodes = [op("Mul", "x x", "a"), op("Div", "big a", "b"), op("Mul", "b big", "c")]
    nodes += [op("Mul", "c c", "d"), op("Sqrt", "d", "y")]
    model, feeds = build(nodes, {"x": np.array([300], np.float16)}, {"big": np.float16(30000)})
    diff = gpuonnx.Session(model).diff(feeds)
    assert [finding.node for finding in diff.culprits] == ["Mul_a"]
    found = diff.workaround()
    assert found.float32 == ["Mul_a", "Div_b", "Mul_d", "Sqrt_y"], found
    assert gpuonnx.Session(found.model).run(None, feeds)[0] == pytest.approx(10_000, rel=2e-3)


def test_it_holds_for_every_sample():
    nodes = [op("Mul", "a a", "aa"), op("Sqrt", "aa", "y"), op("Mul", "b b", "bb"), op("Sqrt", "bb", "z")]
    small, large = np.float16([3]), np.float16([300])
    model, _ = build(nodes, {"a": small, "b": small}, outputs="y z")
    diff = gpuonnx.Session(model).diff(samples=[{"a": large, "b": small}, {"a": small, "b": large}])
    assert diff.workaround().float32 == ["Mul_aa", "Sqrt_y", "Mul_bb", "Sqrt_z"]


@pytest.mark.parametrize(
    ("nodes", "x", "reason"),
    [
        ([op("Neg", "x", "y")], rand(0, 3), "nothing to work around"),
        ([op("Mul", "x x", "y")], np.float16([300]), "the output 'y' is itself too large"),
        ([op("Exp", "x", "e"), op("Log", "e", "y")], np.float32([100]), "float32 does not fix it"),
        ([op("MatMul", "x x", "y")], rand(0, 2, 3), "the CPU cannot run 'MatMul_y' either"),
        ([op("Softmax", "x", "unused"), op("Neg", "x", "y")], rand(0, 2, 7), "No workaround is needed"),
        ([op("Softmax", "x", "s"), op("RandomNormalLike", "s", "r"), op("Add", "r s", "y")], rand(0, 2, 7), "random"),
    ],
)
def test_it_says_why_there_is_none(tmp_path, nodes, x, reason):
    found = gpuonnx.Session(model_of(nodes, {"x": x}), kernels=[demo.flawed_softmax]).diff(x).workaround()
    assert not found
    assert reason in repr(found)
    assert (found.code, math.isnan(found.error_after), list(tmp_path.iterdir())) == ("", True, [])


def test_the_original_is_never_overwritten(tmp_path, capsys):
    model, feeds = CASES["layernorm_decomposed_fp16_outlier"]()
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.savez("inputs.npz", **feeds)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    diff = gpuonnx.Session("model.onnx").diff(feeds)
    for name in ("model.onnx", "weights"):
        with pytest.raises(gpuonnx.FileError, match="that file is also the model"):
            diff.workaround(tmp_path / name)
    assert diff.workaround().model.name == "model.mended.onnx"
    assert cli.main(["diff", "model.onnx", "--inputs", "inputs.npz", "--workaround"]) == 1
    assert "gpuonnx.Session('model.mended-2.onnx'" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in before} == before


def test_a_saved_diff_gives_a_reproducer_but_no_workaround(live, tmp_path):
    live("layernorm_decomposed_large_mean").save("run")
    loaded = gpuonnx.load("run")
    assert loaded.culprits[0].repro("bug").reproduced
    with pytest.raises(gpuonnx.InputError, match="no Session"):
        loaded.workaround()


def test_a_saved_diff_does_not_choose_what_is_loaded(live, monkeypatch):
    diff = live("softmax_opset11_flattens_trailing_axes")
    monkeypatch.setitem(diff._record.settings, "custom_op_libraries", ["theirs.dll"])
    diff.save("run")
    (finding,) = gpuonnx.load("run").culprits
    written = finding.repro("bug")
    assert (written.reproduced, written.output) == (False, "")
    assert "Not run" in written.message
    with pytest.raises(gpuonnx.InputError, match="diff the model again"):
        finding.repro("bug", shrink=True)


@pytest.mark.parametrize("needed", [{0}, {99}, {3, 4, 70}, set(range(100))])
def test_the_search_finds_just_what_is_needed(needed):
    assert minimize(range(100), lambda some: needed <= set(some), 1000) == (sorted(needed), True)


def test_a_search_that_is_cut_short_says_so():
    kept, is_minimal = minimize(range(100), lambda some: {3, 70} <= set(some), 3)
    assert ({3, 70} < set(kept), is_minimal) == (True, False)
