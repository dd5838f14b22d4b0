"""Conversion to float16 inside If, Loop, Scan and functions."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

import gpuonnx
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.float16.error import row_error
from gpuonnx.fixes.float16.inline import inlined
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.io.save import editable, write_model
from tests.support.graphs import rand

pytestmark = pytest.mark.slow

X = rand(0, 4, 64)
HEAD = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'

# Both branches use the same names and the same weight, as those of a merged decoder do.
MERGED = f"""{HEAD} g (float[4, 64] x, bool[1] use_cache_branch) => (float[4, 64] y) {{
    [merged] y = If(use_cache_branch) <
        then_branch = t () => (float[4, 64] o) {{ [fc] a = MatMul(x, w) [act] o = Tanh(a) }},
        else_branch = e () => (float[4, 64] o) <float big = {{300}}> {{
            [fc] a = MatMul(x, w) [grow] b = Mul(a, big) [square] c = Mul(b, b) [root] o = Sqrt(c)
        }}>
}}"""
LOOP = f"""{HEAD} g (float[4, 64] x) => (float[4, 64] y, float[4, 4, 64] all) <int64 n = {{4}}> {{
    [start] first = Tanh(x)
    [loop] y, all = Loop(n, , first) <body = b (int64 i, bool go, float[4, 64] v) => (bool on, float[4, 64] u, s) {{
        on = Identity(go)
        gain = Constant<value_float = 5.0>()
        [grow] u = Mul(v, gain) [square] c = Mul(u, u) [root] r = Sqrt(c) [mix] s = Add(r, first)
    }}>
}}"""
CALLS = f"""{HEAD} g (float[4, 64] x) => (float[4, 64] y) <float big = {{300}}> {{
    [small] a = local.size(x) [fc] b = local.layer<alpha = 0.5>(a, w) [grow] c = Mul(b, big) [large] y = local.size(c)
}}
{LOCAL} size (p) => (q) {{ [square] c = Mul(p, p) [root] q = Sqrt(c) }}
{LOCAL} layer <alpha> (p, k) => (q, unused) {{
    [gemm] a = Gemm<alpha: float = @alpha>(p, k) [inner] q = local.size(a) unused = Neg(a)
}}"""
NESTED = f"""{HEAD} g (float[4, 64] x) => (float[4, 64] y) {{ [one] a = local.rows(x, w) [two] y = local.rows(a, w) }}
{LOCAL} rows (p, k) => (q) {{
    [scan] q = Scan(p) <num_scan_inputs = 1, body = b (float[64] x) => (float[64] y) <float w = {{0.7}}> {{
        yes = Constant<value = bool {{1}}>()
        [choose] y = If(yes) <
            then_branch = t () => (float[64] o) {{ [fc] a = MatMul(x, k) [scale] o = Mul(a, w) }},
            else_branch = e () => (float[64] o) {{ o = Neg(x) }}>
    }}>
}}"""


def model_from(text):
    model = parser.parse_model(text)
    if ", w)" in text:
        model.graph.initializer.append(numpy_helper.from_array(rand(1, 64, 64, scale=0.125), "w"))
    return model


def assert_runs_like(path, model, feeds):
    onnx.checker.check_model(path, full_check=True)
    got, want = onnxruntime.InferenceSession(path).run(None, feeds), gpuonnx.Session(model, "cpu").run(None, feeds)
    assert [value.dtype for value in got] == [value.dtype for value in want]
    assert row_error(got, want) < 0.005


def test_a_merged_decoder_is_converted_in_both_branches_and_holds_its_weight_once(tmp_path):
    model, samples = model_from(MERGED), [{"x": X, "use_cache_branch": np.array([flag])} for flag in (True, False)]
    report = gpuonnx.Session(model).float16(samples)
    assert report.keep == ["merged/else_branch/square", "merged/else_branch/root"], report
    assert [(found.node, found.sample) for found in report.diff.culprits] == [("merged/else_branch/square", 1)]
    assert report.diff.samples[0].trace["merged/then_branch/a"].dtype == np.float16
    saved = report.save(tmp_path / "half.onnx")
    assert [(each.name, each.data_type) for each in onnx.load(saved).graph.initializer] == [("w", 10)]
    for feeds in samples:
        assert_runs_like(saved, model, feeds)


def test_a_branch_that_never_ran_is_left_alone_unless_the_inputs_are_generated():
    session = gpuonnx.Session(model_from(MERGED))
    report = session.float16({"x": X, "use_cache_branch": [True]})
    assert report.survives and report.to_dict()["never_ran"] == ["the else_branch of 'merged'"]
    generated = session.float16()
    assert len(generated.keep) == 2 and len(generated.samples) == 2 and "Never ran" not in repr(generated)


@pytest.mark.parametrize("provider", ["wgpu", "ort:webgpu"])
def test_a_node_that_overflows_only_in_the_last_iteration_is_kept(tmp_path, webgpu, provider):
    with webgpu(model_from(LOOP), provider=provider) as session:
        report = session.float16(X)
    assert report.keep == ["loop/iteration 0/square", "loop/iteration 0/root"], report
    assert report.table.set_index("tensor").largest["loop/iteration 0/c"] == pytest.approx(
        (625 * np.tanh(abs(X).max())) ** 2
    )
    assert_runs_like(report.save(tmp_path / "half.onnx"), model_from(LOOP), {"x": X})


def test_each_call_of_a_function_gets_its_own_types(tmp_path):
    report = gpuonnx.Session(model_from(CALLS), on_cpu=["small"]).float16(X)
    assert report.keep == ["large/square", "large/root"], report
    assert list(report.diff.table.query("placement == 'cpu'").node) == ["small/square", "small/root"]
    assert report.diff.trace["fc/inner/c"].dtype == np.float16
    saved = report.save(tmp_path / "half.onnx")
    assert {each.data_type for each in onnx.load(saved).graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert_runs_like(saved, model_from(CALLS), {"x": X})


def test_a_function_of_another_opset_is_listed_as_unconverted():
    text = CALLS.replace(f"{LOCAL} size", f"{LOCAL.replace('21', '19')} size")
    report = gpuonnx.Session(model_from(text)).float16(X)
    assert report.survives and "large/square" in report.to_dict()["unconverted"], report


def test_any_choice_of_nested_nodes_gives_a_valid_model(tmp_path):
    model = model_from(NESTED)
    trace = gpuonnx.Session(model, "cpu").trace(X)._record
    rerunner, graph = Rerunner(trace), inlined(trace.graph)
    converter = Converter(rerunner.record(graph, {"x": X}), rerunner.reference, np.float32, np.float16)
    converter.include_bodies([])
    paths = [path for path, node in graph.nodes_by_path.items() if node.op_type in ("MatMul", "Mul")]
    assert paths[-1] == "two/scan/iteration 0/choose/then_branch/scale"
    for chosen in (paths, paths[::2], paths[1::2], paths[:1]):
        path = write_model(converter.convert(editable(graph), chosen), tmp_path / "half.onnx")
        assert_runs_like(path, model, {"x": X})
        assert row_error(gpuonnx.Session(path, "cpu").run(None, X), [trace.value("y")]) > 1e-5
