"""What a user's numpy function is given, and what is made of its results."""

import numpy as np
import pytest
from onnx import parser

import gpuonnx
from tests.support.graphs import blamed, model_of, one_node, op, rand, verdicts


def diff_of(graph, function, reference, feeds=None):
    model = parser.parse_model(f'<opset_import: ["": 21, "c": 1]> g {graph}')
    return gpuonnx.Session(model, kernels=[gpuonnx.kernel("c", "F", reference=reference)(function)]).diff(feeds)


def test_a_reference_does_not_share_a_kernels_float16_overflow():
    def rms(ctx, x):
        return ctx.op("Div", x, ctx.op("Sqrt", ctx.op("ReduceMean", ctx.op("Mul", x, x))))

    graph, feeds = "(float16[4] x) => (float16[4] y) { y = c.F(x) }", {"x": np.full(4, 300, np.float16)}
    diff = diff_of(graph, rms, lambda x: x / np.sqrt((x * x).mean()), feeds)
    assert blamed(diff) == [("F_0", "mismatch")]
    assert diff.reference["y"].tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("given", "result", "function", "reference"),
    [
        ("float16", "float", lambda ctx, x: ctx.op("Exp", ctx.op("Cast", x, to=1)), lambda x: np.exp(x.astype("d"))),
        ("float16", "float16", lambda ctx, x: ctx.op("Add", x, x), lambda x: x.astype("f") * 2),
        ("int32", "int32", lambda ctx, x: ctx.op("CumSum", x, 0), np.cumsum),
    ],
)
@pytest.mark.parametrize("body", ["y = c.F(x)", "a = c.F(x) y = Neg(a)"])
def test_numpys_promotions_are_not_blamed_on_a_kernel(given, result, function, reference, body):
    diff = diff_of(f"({given}[8] x) => ({result}[8] y) {{ {body} }}", function, reference)
    assert diff.ok, diff
    assert diff.reference["y"].dtype == diff.trace["y"].dtype


@pytest.mark.parametrize(("to", "body"), [(10, "y = c.F(x)"), (6, "a = c.F(x) y = Cast<to=1>(a)")])
def test_a_dtype_other_than_the_declared_one_or_of_another_kind_is_wrong(to, body):
    diff = diff_of(f"(float[8] x) => (float[8] y) {{ {body} }}", lambda ctx, x: ctx.op("Cast", x, to=to), lambda x: x)
    assert "wrong dtype" in diff.culprits[0].message


@pytest.mark.parametrize(("reference", "cause"), [(lambda x: 1 / 0, "ZeroDivisionError"), (print, "returns None")])
def test_a_broken_reference_is_no_pass(reference, cause):
    diff = diff_of("(float[8] x) => (float[8] y) { a = c.F(x) y = Neg(a) }", lambda ctx, x: x, reference)
    assert verdicts(diff) == {"F_0": "error", "Neg_1": "ok"}
    assert diff.culprits[0].cpu_rejects
    assert cause in diff.culprits[0].message
    assert "Fix that function" in diff.culprits[0].message


def test_a_standard_operators_broken_reference_gives_way_to_the_cpus_own():
    model, feeds = one_node("Relu", rand(0, 8))
    wrong = gpuonnx.kernel("", "Relu", reference=lambda x, extra: x)(lambda ctx, x: x)
    with pytest.warns(UserWarning, match=r"The CPU's own Relu is used, since .* raised TypeError"):
        assert blamed(gpuonnx.Session(model, kernels=[wrong]).diff(feeds)) == [("Relu_y", "mismatch")]


def test_an_operator_of_onnxruntime_says_to_install_it(each_reference):
    feeds = {"x": rand(0, 3, 3)}
    diff = gpuonnx.Session(model_of([op("Inverse", "x", "y", domain="com.microsoft")], feeds)).diff(feeds)
    assert any("pip install onnxruntime" in found.message for found in diff.culprits) == (
        each_reference != "onnxruntime"
    )
