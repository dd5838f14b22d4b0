import numpy as np
import pytest
from onnx import TensorProto

import gpuonnx
from gpuonnx.analysis.diff.cross_check import _opinion
from tests.support import cases
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand, verdicts

F16, F32 = np.float16, np.float32


def diff_of(nodes, feeds, weights=None, outputs="y", patch=None, **options):
    return gpuonnx.Session(model_of(nodes, feeds, weights, outputs), **options).diff(feeds, patch=patch)


def changed(index, value):
    def patch(x):
        x[index] = value
        return x

    return patch


def test_only_nodes_that_the_fault_reaches_inherit_it():
    nodes = [
        op("MatMul", "x x", "a"),
        op("Exp", "a", "b"),
        op("Slice", "b zero two", "top"),
        op("Slice", "b two four", "y"),
        op("Neg", "a", "aside"),
    ]
    weights = {"zero": ints(0), "two": ints(2), "four": ints(4)}
    diff = diff_of(nodes, {"x": rand(0, 4, 4)}, weights, "top y aside", patch={"b": changed((3, 1), 99)})
    expected = {"MatMul_a": "ok", "Exp_b": "mismatch", "Slice_top": "ok", "Slice_y": "inherited", "Neg_aside": "ok"}
    assert verdicts(diff) == expected
    inherited = diff.table.set_index("node").loc["Slice_y"]
    assert inherited.own_error == 0
    assert inherited.total_error > 0.1


def test_a_mismatch_says_how_many_where_and_by_how_much():
    x = np.ones((2, 3, 4), F32)
    diff = diff_of([op("Add", "x x", "y")], {"x": x}, patch={"y": changed(np.s_[1, :, 2:], [2.5, 3])})
    message = diff.culprits[0].message
    for part in ["6 of 24 elements", "within [1, :, 2:4]", "at [1, 0, 3]: 3.0 where the CPU gives 2.0", "is 3.81e-06"]:
        assert part in message
    row = diff.table.iloc[0]
    assert row.own_error == row.total_error == 1 / (2 + 2)
    assert row.bound_ratio == pytest.approx(1 / (2 * 16 * 2**-23))


@pytest.mark.parametrize(
    ("patch", "fault"), [(lambda x: x[:, :2], "wrong shape"), (lambda x: x.astype(F16), "wrong dtype")]
)
def test_a_wrong_shape_or_dtype_does_not_frame_the_nodes_that_it_breaks(patch, fault):
    nodes = [op("Neg", "x", "a"), op("Add", "a x", "b"), op("Exp", "b", "y")]
    diff = diff_of(nodes, {"x": rand(0, 2, 3)}, patch={"a": patch, "y": lambda y: y * 2})
    assert verdicts(diff) == {"Neg_a": "mismatch", "Add_b": "unchecked", "Exp_y": "mismatch"}
    assert fault in diff.culprits[0].message
    assert "'Neg_a'" in diff.table.reason[1]


def test_wrong_indices_do_not_frame_the_gather():
    nodes = [op("Neg", "at", "a"), op("Gather", "x a", "y")]
    diff = diff_of(nodes, {"x": rand(0, 5), "at": ints(1, 2)}, patch={"a": changed(0, 77)})
    assert blamed(diff) == [("Neg_a", "mismatch")]


def test_a_node_on_the_cpu_is_never_ok():
    nodes = [op("Neg", "x", "a"), op("Abs", "a", "b"), op("Exp", "b", "y")]
    diff = diff_of(nodes, {"x": rand(0, 3)}, on_cpu=["Neg", "Abs_b"])
    assert verdicts(diff) == {"Neg_a": "unchecked", "Abs_b": "unchecked", "Exp_y": "ok"}
    assert list(diff.table.placement) == ["cpu", "cpu", "gpu"]
    assert diff.ok
    assert diff.coverage == pytest.approx(1 / 3)
    assert repr(diff).startswith("Checked only 1 of 3 data nodes.")
    assert "on_cpu" in repr(diff)


def test_the_cpu_compared_with_itself_is_not_a_pass():
    diff = diff_of([op("Neg", "x", "y")], {"x": rand(0, 3)}, provider="cpu")
    assert (diff.ok, diff.coverage, diff.culprits) == (False, 0, [])
    assert repr(diff).startswith("Nothing was checked")


def test_a_patch_on_a_cpu_node_is_still_judged():
    nodes, feeds = [op("Neg", "x", "a"), op("Exp", "a", "y")], {"x": rand(0, 3)}
    diff = diff_of(nodes, feeds, on_cpu=["Neg"], patch={"a": lambda a: a + 1})
    assert verdicts(diff) == {"Neg_a": "mismatch", "Exp_y": "inherited"}
    assert verdicts(diff_of(nodes, feeds, on_cpu=["Neg"], patch={"a": lambda a: a}))["Neg_a"] == "unchecked"


def test_the_reference_adopts_random_draws(each_reference):
    nodes = [op("RandomNormalLike", "x", "noise"), op("Add", "x noise", "y")]
    diff = diff_of(nodes, {"x": rand(0, 50)})
    assert verdicts(diff) == {"RandomNormalLike_noise": "unchecked", "Add_y": "ok"}
    assert "random" in diff.table.reason[0]
    assert diff.table.total_error.max() == 0
    assert diff.trace["noise"].std() > 0.5


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("Div", [F32([1, -1, 0]), F32([0, 0, 0])]),
        ("Div", [F16([1, -1, 0]), F16([0, 0, 0])]),
        ("Sqrt", [F32([-1, np.inf, np.nan])]),
        ("Add", [np.int32([2**31 - 1]), np.int32([1])]),
        ("Mul", [ints(2**62 + 3), ints(12345)]),
        ("Add", [F16([np.inf]), F16([1])]),
    ],
)
def test_poles_wraparound_and_given_infinities_are_ok(kind, inputs):
    model, feeds = one_node(kind, *inputs)
    assert verdicts(gpuonnx.Session(model).diff(feeds)) == {f"{kind}_y": "ok"}


@pytest.mark.parametrize("provider", ["wgpu", "cpu"])
def test_overflow_is_found_although_the_output_is_finite(each_reference, provider):
    model, feeds = cases.layernorm_decomposed_fp16_outlier()
    diff = gpuonnx.Session(model, provider).diff(feeds)
    assert blamed(diff) == [("Pow_squared", "overflow")]
    assert np.isfinite(diff.trace["y"]).all()
    for part in ["overflows float16 in 2 of 576 elements", "at [0, 2, 11]", "65504", "'y'", "not the kernel"]:
        assert part in diff.culprits[0].message


@pytest.mark.parametrize(("mask", "culprits"), [([0, 0, -1e9], []), ([-1e9] * 3, [("Cast_half", "overflow")])])
def test_a_mask_that_overflows_is_harmless_until_it_fills_a_row(mask, culprits):
    nodes = [op("Cast", "mask", "half", to=TensorProto.FLOAT16), op("Add", "x half", "a"), op("Softmax", "a", "y")]
    diff = diff_of(nodes, {"x": rand(0, 2, 3, dtype=F16), "mask": F32(mask)})
    assert np.isinf(diff.trace["half"]).any()
    assert blamed(diff) == culprits


def test_two_overflows_do_not_hide_each_other():
    nodes = [op("Mul", "x x", "a"), op("Exp", "x", "b"), op("Div", "a b", "y")]
    assert blamed(diff_of(nodes, {"x": F16([300, 1])})) == [("Mul_a", "overflow")]
    nodes = [op("Mul", "x x", "a"), op("Mul", "x x", "b"), op("Div", "a b", "y")]
    assert blamed(diff_of(nodes, {"x": F16([300, 1])})) == [("Mul_a", "overflow"), ("Mul_b", "overflow")]


def test_a_result_beyond_even_float64_is_an_overflow_not_a_pole():
    assert blamed(diff_of([op("Exp", "x", "y")], {"x": F32([1, 1000])})) == [("Exp_y", "overflow")]


def test_overflow_that_a_culprit_causes_is_inherited():
    nodes = [op("Neg", "x", "a"), op("Mul", "a a", "y")]
    diff = diff_of(nodes, {"x": F16([1, 2])}, patch={"a": lambda a: a * 1000})
    assert verdicts(diff) == {"Neg_a": "mismatch", "Mul_y": "inherited"}


@pytest.mark.parametrize(
    ("tolerance", "ok"),
    [
        ({}, False),
        ({"rtol": 0.02}, True),
        ({"rtol": 1e-3}, False),
        ({"atol": 1}, True),
        ({"rtol": 0, "atol": 0}, False),
    ],
)
def test_rtol_and_atol_override_the_bounds(tolerance, ok):
    model, feeds = one_node("MatMul", rand(0, 8, 64), rand(1, 64, 8))
    assert gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: y * 1.01}, **tolerance).ok == ok


def test_a_tighter_tolerance_is_honoured_too():
    model, feeds = one_node("Neg", rand(0, 8))
    session, patch = gpuonnx.Session(model), {"y": lambda y: np.nextafter(y, F32(0))}
    assert session.diff(feeds, patch=patch).ok
    assert not session.diff(feeds, patch=patch, rtol=0, atol=0).ok


def test_an_overflow_that_ends_in_nan_is_found():
    model, feeds = one_node("MatMul", F32([2e20, -1e20]), F32([1e20, 1e20]))
    assert blamed(gpuonnx.Session(model).diff(feeds)) == [("MatMul_y", "overflow")]


def test_an_overflow_in_shape_arithmetic_is_found():
    nodes = [op("Size", "x", "n"), op("Cast", "n", "half", to=TensorProto.FLOAT16), op("Div", "x half", "y")]
    assert blamed(diff_of(nodes, {"x": np.full((300, 300), 1000, F16)})) == [("Cast_half", "overflow")]


def test_an_overflow_that_rounding_would_hide_anyway_is_harmless():
    nodes = [op("Exp", "x", "e"), op("Add", "e one", "sum"), op("Div", "one sum", "y")]
    assert diff_of(nodes, {"x": F16([20, 30])}, {"one": F16(1)}).ok


def test_an_overflow_is_blamed_for_the_index_that_it_spoils():
    nodes = [
        op("Mul", "x x", "squared"),
        op("Div", "squared x", "back"),
        op("Min", "back most", "capped"),
        op("Cast", "capped", "at", to=TensorProto.INT64),
        op("Gather", "table at", "y"),
    ]
    diff = diff_of(nodes, {"x": F16([300])}, {"table": rand(0, 301), "most": F16(999)})
    assert blamed(diff) == [("Mul_squared", "overflow")]
    assert "makes the inputs of 'Gather_y' invalid" in diff.culprits[0].message


def test_an_overflow_is_not_lost_in_a_kernel_with_no_reference():
    opaque = gpuonnx.kernel("com.example", "Opaque")(lambda ctx, x: ctx.op("Neg", x))
    nodes = [op("Mul", "x x", "a"), op("Opaque", "a", "y", domain="com.example")]
    assert blamed(diff_of(nodes, {"x": F16([300])}, kernels=[opaque])) == [("Mul_a", "overflow")]


def test_a_failure_after_an_unchecked_kernel_points_to_it():
    opaque = gpuonnx.kernel("com.example", "Opaque")(lambda ctx, x: ctx.empty((5,), x.dtype))
    nodes = [op("Opaque", "x", "a", domain="com.example"), op("Neg", "a", "b"), op("Add", "b x", "y")]
    assert "Or else 'Opaque_a' is" in diff_of(nodes, {"x": rand(0, 3)}, kernels=[opaque]).culprits[0].message


def test_a_wrong_shape_does_not_frame_a_kernel_that_cannot_take_it():
    def pairs(ctx, x):
        return ctx.view(x, (2, 2))

    kernel = gpuonnx.kernel("com.example", "Pairs", reference=lambda x: x.reshape(2, 2))(pairs)
    nodes = [op("Neg", "x", "a"), op("Pairs", "a", "y", domain="com.example")]
    diff = diff_of(nodes, {"x": rand(0, 4)}, kernels=[kernel], patch={"a": lambda a: a[:3]})
    assert blamed(diff) == [("Neg_a", "mismatch")]


def test_a_kernel_that_no_node_used_is_pointed_out():
    misspelt = gpuonnx.kernel("", "Negate")(lambda ctx, x: x)
    assert "No node used the kernel for 'Negate'" in repr(
        diff_of([op("Neg", "x", "y")], {"x": rand(0, 3)}, kernels=[misspelt])
    )


def test_an_unsorted_top_k_may_come_in_any_order():
    model, feeds = one_node("TopK", rand(0, 2, 9), ints(4), outputs=2, sorted=0)
    session = gpuonnx.Session(model)
    assert session.diff(feeds, patch=dict.fromkeys(["y", "y1"], lambda part: part[:, [2, 0, 3, 1]])).ok
    assert not session.diff(feeds, patch={"y": lambda part: part[:, [2, 0, 3, 1]]}).ok


def test_a_second_opinion_may_order_an_unsorted_topk_in_its_own_way():
    feeds = {"x": rand(0, 8)}
    model = model_of([op("TopK", "x k", "y at", sorted=0)], feeds, {"k": ints(3)}, "y at")
    stepper = gpuonnx.Session(model).step(feeds)
    stepper.finish()
    judge = stepper._judge

    def in_reverse(node, inputs):
        return [result[::-1] for result in judge.reference.execute(node, inputs)]

    assert _opinion(judge.judgements[0], judge, in_reverse, True).startswith("gets it right")
