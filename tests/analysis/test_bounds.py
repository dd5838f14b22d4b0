"""Results that other providers could give, honest or faulty, are put in a node's place and judged."""

import numpy as np
import pytest
from onnx import TensorProto

import gpuonnx
from tests.support.graphs import ints, one_node, rand

F16, F32, F64 = np.float16, np.float32, np.float64


def accepted(result, kind, *inputs, **options):
    """`result` is an array, or a function of the right one."""
    model, feeds = one_node(kind, *inputs, **options)
    patch = result if callable(result) else lambda y: np.asarray(result, y.dtype)
    diff = gpuonnx.Session(model, "cpu").diff(feeds, patch={"y": patch})
    assert {finding.verdict for finding in diff.culprits} <= {"mismatch"}, diff
    return not diff.culprits


def running_product(a, b, dtype):
    return np.cumsum(a[:, :, None].astype(dtype) * b.astype(dtype), axis=1, dtype=dtype)[:, -1]


@pytest.mark.parametrize("depth", [3, 300, 20_000])
@pytest.mark.parametrize("offset", [0, 3])
def test_a_plain_float32_loop_is_right(each_reference, depth, offset):
    a, b = rand(0, 6, depth) + offset, rand(1, depth, 6) + offset
    assert accepted(running_product(a, b, F32), "MatMul", a, b)
    assert not accepted(lambda y: y * F32(1.001), "MatMul", a, b)


def test_a_short_mantissa_is_wrong_where_products_cancel():
    a, b = 1 + rand(0, 8, 256, scale=1e-4), np.tile(F32([[1], [-1]]), (128, 8))
    assert accepted(running_product(a, b, F32), "MatMul", a, b)
    assert not accepted(a.astype(F16).astype(F32) @ b, "MatMul", a, b)


def test_a_float16_accumulator_is_legal_until_it_stalls(each_reference):
    a, b = rand(0, 6, 64, dtype=F16), rand(1, 64, 6, dtype=F16)
    assert accepted(running_product(a, b, F16), "MatMul", a, b)
    a, b = np.ones((1, 4096), F16), np.ones((4096, 1), F16)
    assert running_product(a, b, F16) == 2048
    assert not accepted(running_product(a, b, F16), "MatMul", a, b)


@pytest.mark.parametrize("depth", [9, 300, 3000])
@pytest.mark.parametrize("terms", ["cancel", "add up", "have outliers", "are subnormal", "repeat"])
def test_a_plain_float16_loop_is_right(depth, terms):
    a, b = rand(0, 12, depth), rand(1, depth, 100, scale=0.05)
    if terms == "add up":
        a, b = a + 1, b + 0.05
    elif terms == "have outliers":  # the partial sums are far larger than the result
        a[:, [0, -1]], b[0], b[-1] = 100, 1 + b[0], -1 + b[-1]
    elif terms == "are subnormal":
        a, b = a * 1e-3, b * 1e-2
    elif terms == "repeat":
        a, b = np.tile(a[:1], (12, 1)), np.tile(b[:, :1], (1, 100))
    a, b = a.astype(F16), b.astype(F16)
    assert accepted(running_product(a, b, F16), "MatMul", a, b)


@pytest.mark.parametrize("rows", ["zero", "one-hot", "whole numbers"])
def test_rows_that_any_accumulator_gets_right_do_not_speak_for_a_wide_one(rows):
    a, b = rand(0, 40, 600, dtype=F16), np.round(rand(1, 600, 50, scale=3)).astype(F16)
    a[4:] = {"zero": 0, "one-hot": np.eye(36, 600) * 1.01, "whole numbers": np.round(a[4:] / 2)}[rows]
    assert accepted(running_product(a, b, F16), "MatMul", a, b)


@pytest.mark.parametrize("accumulator", [F16, F32])
def test_a_long_float16_product_may_not_be_a_few_percent_off_everywhere(accumulator):
    a, b = rand(0, 8, 3000, dtype=F16), rand(1, 3000, 100, scale=0.02, dtype=F16)
    y = running_product(a, b, accumulator)
    assert accepted(y, "MatMul", a, b)
    assert not accepted(y * 1.06, "MatMul", a, b)
    assert not accepted(y + 0.06 * y.std(dtype=F32), "MatMul", a, b)


def test_a_kernel_with_a_wide_accumulator_gets_no_room_for_a_narrow_one():
    a, b = rand(0, 8, 3000, dtype=F16), rand(1, 3000, 100, scale=0.02, dtype=F16)
    y = running_product(a, b, F32)
    y[3, 7] += 0.05 * max(y.std(), abs(y[3, 7]))
    assert not accepted(y, "MatMul", a, b)


def test_a_float16_product_may_be_stored_before_its_bias_is_added():
    a, b = rand(0, 30, 200, dtype=F16) + F16(3), rand(1, 200, 30, dtype=F16) + F16(3)
    c = -running_product(a, b, F32).mean(0).astype(F16)
    assert accepted(running_product(a, b, F32).astype(F16) + c, "Gemm", a, b, c)


def test_a_tie_is_no_excuse_where_the_input_is_exact():
    assert not accepted([1, 2, 3], "Round", F32([0.5, 1.5, 2.5]))
    assert not accepted([3], "Floor", np.nextafter(F32([3]), 0))
    assert not accepted([3], "Cast", np.nextafter(F32([3]), 0), to=TensorProto.INT32)


def test_a_negative_alpha_does_not_shrink_the_bound():
    a, b = rand(0, 5, 200), rand(1, 200, 5)
    c = (a.astype(F64) @ b).astype(F32)
    assert accepted(c - running_product(a, b, F32), "Gemm", a, b, c, alpha=-1.0)


@pytest.mark.parametrize(
    ("kind", "x", "options"),
    [("Transpose", rand(0, 3, 4), {}), ("Flatten", rand(0, 3, 4, dtype=F16), {}), ("Neg", ints(2**60, 5), {})],
)
def test_movement_and_integers_are_exact(kind, x, options):
    assert not accepted(lambda y: y + 1 if y.dtype.kind == "i" else np.nextafter(y, 0), kind, x, **options)


def test_large_integers_are_told_apart():
    assert not accepted([-(2**60) + 1], "Neg", ints(2**60))


def test_a_quantizer_may_fall_either_way_only_at_a_tie(each_reference):
    x, scale, zero = F32([0.25, 0.27]), F32(0.1), np.uint8(0)
    assert accepted([2, 3], "QuantizeLinear", x, scale, zero)
    assert accepted([3, 3], "QuantizeLinear", x, scale, zero)
    assert not accepted([2, 2], "QuantizeLinear", x, scale, zero)
    assert not accepted([4, 3], "QuantizeLinear", x, scale, zero)


def test_a_dynamic_quantizer_may_fall_either_way_only_at_a_tie():
    x = F32([0, 2.5, 2.7, 255])
    assert accepted([0, 3, 3, 255], "DynamicQuantizeLinear", x, outputs=3)
    assert not accepted([0, 2, 2, 255], "DynamicQuantizeLinear", x, outputs=3)


def test_a_cast_out_of_range_has_no_wrong_answer():
    x = F32([3e9, np.nan, 2.9])
    assert accepted([7, 7, 2], "Cast", x, to=TensorProto.INT32)
    assert not accepted([7, 7, 3], "Cast", x, to=TensorProto.INT32)


def test_float32_subnormals_may_flush_going_in_and_coming_out():
    assert accepted([0, 1], "Mul", F32([1e-20, 1]), F32([1e-20, 1]))
    assert accepted([0, 1], "Mul", F32([1e-40, 1]), F32([1e38, 1]))
    assert accepted([0, 1], "Identity", F32([1e-40, 1]))
    assert not accepted([0, 1], "Mul", F32([1e-30, 1]), F32([1e-7, 1]))


def test_float16_subnormals_may_flush_unless_they_are_the_content():
    def flushed(y):
        return np.where(np.abs(y) < 2**-14, F16(0), y)

    assert accepted(flushed, "Softmax", rand(0, 2, 100, scale=4, dtype=F16))
    assert not accepted(flushed, "Softmax", rand(0, 2, 90_001, scale=0.02, dtype=F16))


@pytest.mark.parametrize("mask", [-1e4, -1e9, float(np.finfo(F32).min)])
@pytest.mark.parametrize("masked", [1, 7])
def test_mask_values_do_not_widen_their_neighbours_bounds(mask, masked):
    x = F32([1] * (8 - masked) + [mask] * masked)
    model, feeds = one_node("Add", x, F32(0))
    diff = gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: y + F32([0.002] + [0] * 7)})
    assert [finding.verdict for finding in diff.culprits] == ["mismatch"]
    assert diff.table.own_error[0] == pytest.approx(0.001, rel=1e-3)


@pytest.mark.parametrize("wrong", [[np.nan, 1, np.inf], [0, 1, np.inf], [np.nan, np.nan, np.inf], [np.nan, 1, -np.inf]])
def test_special_values_must_match(wrong):
    assert accepted(wrong, "Sqrt", F32([-1, 1, np.inf])) == (str(wrong) == "[nan, 1, inf]")


def test_an_ill_conditioned_node_gets_room_for_rounding_but_not_for_a_bad_formula(each_reference):
    x, gain = rand(0, 8, 384) + 1000, np.ones(384, F32)
    mean = np.cumsum(x, 1, dtype=F32)[:, -1:] / 384
    two_pass = (x - mean) / np.sqrt(np.mean((x - mean) ** 2, 1, keepdims=True) + 1e-5)
    one_pass = (x - mean) / np.sqrt(np.mean(x**2, 1, keepdims=True) - mean**2 + 1e-5)
    assert accepted(two_pass, "LayerNormalization", x, gain)
    assert not accepted(one_pass, "LayerNormalization", x, gain)


def test_the_usual_shader_formulas_are_right():
    x = np.linspace(-80, 80, 999, dtype=F32)
    assert accepted(np.exp2(x * F32(np.log2(np.e))), "Exp", x)
    assert accepted(1 - 2 / (np.exp(x / 40) + 1), "Tanh", x / 80)
    assert accepted(np.exp2(F32(7.3) * np.log2(np.abs(x) + 1)), "Pow", np.abs(x) + 1, F32(7.3))
    assert not accepted(lambda y: y * F32(1.001), "Exp", x)


def test_a_negative_base_gets_the_room_that_a_positive_one_has():
    base, exponent = np.linspace(0.45, 0.9, 500, dtype=F32), np.full(500, -101, F32)
    result = np.exp2(exponent * np.log2(base))
    assert accepted(result, "Pow", base, exponent)
    assert accepted(-result, "Pow", -base, exponent)
    assert not accepted(result, "Pow", -base, exponent)


def test_a_gate_that_is_nearly_shut_may_err_by_its_inputs():
    a, b = F32([-4.720588, 1]), F32([0.66, 2])
    assert accepted(lambda y: y + F32([3e-7, 0]), "GeGLU", a, b, opset=29)
    assert not accepted(lambda y: y + F32([1e-4, 0]), "GeGLU", a, b, opset=29)


def test_own_error_is_small_where_the_referee_acquits():
    """onnxruntime's MaxPool drops NaN, and the specification allows keeping it."""
    model, feeds = one_node("MaxPool", F32([[[np.nan, 1, 2]]]), kernel_shape=[2])
    row = gpuonnx.Session(model).diff(feeds).table.iloc[0]
    assert (row.verdict, row.own_error) == ("ok", 0)


def test_a_float32_position_in_a_wide_image_is_right():
    x = rand(0, 1, 1, 1, 1500)
    positions = np.clip((np.arange(1101, dtype=F32) + F32(0.5)) * F32(1500 / 1101) - F32(0.5), 0, 1499)
    result = np.interp(positions, np.arange(1500), x.ravel()).reshape(1, 1, 1, -1)
    inputs = ("Resize", x, None, None, ints(1, 1, 1, 1101))
    assert accepted(result, *inputs, mode="linear")
    assert not accepted(result * 1.001, *inputs, mode="linear")


@pytest.mark.parametrize(("kind", "x"), [("Sigmoid", -6), ("Tanh", 0.003), ("Gelu", -3)])
def test_small_float16_results_may_not_vanish(kind, x):
    assert not accepted([0, 0], kind, F16([x, x]))


@pytest.mark.parametrize("kind", ["Floor", "Round", "ReduceMax"])
def test_whole_and_picked_values_are_exact(kind):
    assert not accepted(lambda y: y + F16(1), kind, F16([500, 600]))


def test_a_step_inside_an_operator_allows_its_two_sides_and_no_more():
    floor = gpuonnx.kernel("com.example", "Steps", reference=np.floor)(lambda ctx, x: ctx.op("Floor", x))
    model, feeds = one_node("Steps", np.arange(1, 9, dtype=F32), domain="com.example")
    session = gpuonnx.Session(model, kernels=[floor])
    verdicts = {by: session.diff(feeds, patch={"y": lambda y, by=by: y + F32(by)}).ok for by in (-2, -1, 0, 1)}
    assert verdicts == {-2: False, -1: True, 0: True, 1: False}
