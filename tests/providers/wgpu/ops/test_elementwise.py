"""Elementwise kernels, on both references and against float64."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from onnx import TensorProto, helper

import gpuonnx
from tests.support.graphs import agrees, assert_passes, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, INTEGERS, shapes, tensors

pytestmark = pytest.mark.usefixtures("each_reference")
few = settings(max_examples=max(4, settings().max_examples // 6))


def every_magnitude():
    """Normal floats of every exponent, the neighbourhoods of 1 and of pi/2's multiples, and special values."""
    random = np.random.default_rng(0)
    parts = [
        2 ** random.uniform(-125, 127.99, 3000),
        2 ** random.uniform(-8, 7, 3000),
        1 + np.arange(-40, 40) * 2.0**-23,
        np.arange(200) * np.pi / 2,
        np.arange(20) / 2,
        [88.5, 89.2, 7.729179e28, np.finfo(np.float32).max, np.inf, np.nan],
    ]
    sizes = np.concatenate(parts).astype(np.float32)
    return np.concatenate([sizes, -sizes])


FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
GROWING = {
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sinh": np.sinh,
    "Softplus": lambda x: np.logaddexp(x, 0),
}


def faithful(kind, *inputs, **options):
    """As `agrees`, for inputs whose true results may overflow."""
    model, feeds = one_node(kind, *inputs, **options)
    diff = gpuonnx.Session(model).diff(feeds)
    assert diff.table.placement.tolist() == ["gpu"], diff
    if diff.table.verdict[0] != "overflow":
        assert_passes(diff)
    return diff.trace["y"]


@pytest.mark.parametrize("kind", [*FUNCTIONS, *GROWING])
def test_function_is_accurate_relative_to_its_own_value(kind):
    x = every_magnitude()
    y = faithful(kind, x, opset=29)
    with np.errstate(all="ignore"):
        exact = (FUNCTIONS | GROWING)[kind](x.astype(np.float64)).astype(np.float32)
    moderate = np.abs(x) < (4 if kind in GROWING else np.inf)
    np.testing.assert_allclose(y[moderate], exact[moderate], rtol=1.5e-6, atol=1.2e-38)
    np.testing.assert_allclose(y, exact, rtol=2.5e-5, atol=1.2e-38)  # exp magnifies the rounding of its argument


ACTIVATIONS = {
    **dict.fromkeys(["Abs", "HardSwish", "Mish", "Neg", "Relu", "Softsign"], ()),
    **dict.fromkeys(["Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Shrink": ("lambd", "bias"),
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
@few
@given(data=st.data())
def test_activation(kind, data):
    attributes = {name: st.sampled_from([0.25, 1.5, 3.0]) for name in ACTIVATIONS[kind]}
    chosen = data.draw(st.fixed_dictionaries({}, optional=attributes))
    faithful(kind, every_magnitude(), opset=28, **chosen)
    agrees(kind, data.draw(tensors(shapes(), np.float16, special=True)), opset=28, **chosen)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(approximate):
    agrees("Gelu", every_magnitude(), approximate=approximate)


def test_swiglu():
    agrees("SwiGLU", rand(0, 3, 70, scale=9), rand(1, 3, 70), alpha=1.7, opset=28)


@st.composite
def operands(draw, dtype, count=2):
    broadcastable = mutually_broadcastable_shapes(num_shapes=count, min_side=0, max_dims=3, max_side=4)
    return [draw(tensors(shape, dtype, special=True)) for shape in draw(broadcastable).input_shapes]


NUMBERS = [*FLOATS, *INTEGERS, np.uint64]
BINARY = {
    **dict.fromkeys(["Add", "Sub", "Mul", "Min", "Max", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"], NUMBERS),
    **dict.fromkeys(["BitwiseAnd", "BitwiseOr", "BitwiseXor"], INTEGERS),
    **dict.fromkeys(["And", "Or", "Xor"], (np.bool_,)),
    "Equal": [*NUMBERS, np.bool_],
}


@pytest.mark.parametrize("kind", BINARY)
@few
@given(data=st.data())
def test_binary_operator_broadcasts(kind, data):
    agrees(kind, *data.draw(operands(data.draw(st.sampled_from(BINARY[kind])))))


@pytest.mark.parametrize("dtype", [*INTEGERS, np.uint64])
def test_integer_operators_are_exact_over_the_whole_range(dtype):
    info = np.iinfo(dtype)
    values = np.random.default_rng(0).integers(info.min, info.max, 40, dtype) >> np.arange(40, dtype=dtype) % info.bits
    a = np.concatenate([values, np.array([info.min, info.max], dtype), np.arange(-3, 66).astype(dtype)])
    b = a[a != 0, None]
    wrap = np.vectorize(lambda value: (value - info.min) % 2**info.bits + info.min, [object])
    assert (agrees("Mod", a, b) == a.astype(object) % b.astype(object)).all()
    assert (agrees("Div", a, b) * b + agrees("Mod", a, b, fmod=1) == a).all()
    left = agrees("BitShift", a, b, direction="LEFT", opset=28)
    assert (left == wrap(a.astype(object) << np.where((b < 0) | (b > 64), 64, b).astype(object))).all()
    agrees("BitShift", a, a[:, None], direction="RIGHT", opset=28)
    for kind in ["Abs", "Sign", "BitwiseNot"]:
        agrees(kind, a)


@pytest.mark.parametrize("fmod", [0, 1])
def test_float_mod_is_exact_for_any_quotient(fmod):
    a = every_magnitude()
    b = np.array([3, -0.1, 1e-20, -1e30, 0, np.inf, -np.inf, np.nan], np.float32)[:, None]
    with np.errstate(all="ignore"):
        exact = (np.fmod if fmod else np.mod)(a, b)
    np.testing.assert_array_equal(agrees("Mod", a, b, fmod=fmod, opset=28), exact)


def test_float_division_and_powers():
    a, b = every_magnitude()[::7], np.array([0, 0.5, 1, 2, 3, 7.3, 64, 101, 3e38, np.inf, np.nan], np.float32)
    for value in [*b, *-b]:
        faithful("Div", a, value)
        faithful("Pow", a, value)
    base = -np.linspace(0.93, 1.08, 500, dtype=np.float32)
    np.testing.assert_allclose(agrees("Pow", base, np.float32(-101)), base.astype(float) ** -101, rtol=4e-7)
    agrees("Pow", base, np.arange(-1000, 1000, 4, dtype=np.float32))
    assert agrees("Pow", np.float32([-1, -1, -2]), ints(2**24 + 1, 2**24, -3)).tolist() == [-1, 1, -0.125]


def test_integer_powers_are_exact():
    y = agrees("Pow", ints(3, -7, 2, -1, 5, 3), ints(39, 21, -1, -3, 0, 41))
    assert y.tolist() == [3**39, (-7) ** 21, 0, -1, 1, 3**41 - 2 * 2**64]
    assert agrees("Pow", ints(3), np.float32(39)).tolist() == [3**39]


@few
@given(st.data(), st.sampled_from(["Sum", "Mean", "Min", "Max"]), st.sampled_from(FLOATS), st.integers(1, 5))
def test_variadic_operator(data, kind, dtype, count):
    agrees(kind, *data.draw(operands(dtype, count)))


def test_many_float16_inputs_are_summed_in_float32():
    assert agrees("Sum", np.float16([2048]), *[np.float16([1])] * 40) == 2088
    assert agrees("Mean", *[np.float16([6e4])] * 40) == np.float16(6e4)


@few
@given(st.data(), st.sampled_from([*NUMBERS, np.bool_, np.float64]))
def test_where(data, dtype):
    condition, x, y = data.draw(operands(dtype, 3))
    np.testing.assert_array_equal(agrees("Where", condition > 0, x, y), np.where(condition > 0, x, y))


@few
@given(st.data(), st.sampled_from(NUMBERS))
def test_clip(data, dtype):
    limits = [data.draw(st.none() | tensors((), dtype)) for _ in range(2)]
    agrees("Clip", data.draw(tensors(shapes(), dtype, special=True)), *limits)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_an_omitted_limit_of_clip_is_the_end_of_the_type(dtype):
    x, zero, largest = np.array([-np.inf, np.inf], dtype), np.zeros((), dtype), float(ml_dtypes.finfo(dtype).max)
    assert agrees("Clip", x, zero).astype(float).tolist() == [0, largest]
    assert agrees("Clip", x, None, zero).astype(float).tolist() == [-largest, 0]
    assert agrees("Clip", x).astype(float).tolist() == [-largest, largest]
    model, feeds = one_node("Clip", x, zero)
    assert gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: np.maximum(x, zero)}).culprits


def test_clip_with_old_or_crossed_limits():
    assert agrees("Clip", np.float16([-np.inf, np.inf]), min=0.0, opset=10).tolist() == [0, 65504]
    assert agrees("Clip", np.float32([-3, 0.5, 9]), min=0.0, max=6.0, opset=10).tolist() == [0, 0.5, 6]
    assert agrees("Clip", np.float32([-3, 9]), np.float32(5), np.float32(1)).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [*FLOATS, np.int64])
def test_prelu(dtype):
    agrees("PRelu", rand(0, 2, 3, 4, scale=9, dtype=dtype), rand(1, 3, 1, scale=3, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_classifying_special_values(dtype):
    x = np.array([np.nan, np.inf, -np.inf, 0, 6e4], dtype)
    assert agrees("IsNaN", x).tolist() == [1, 0, 0, 0, 0]
    assert agrees("IsInf", x).tolist() == [0, 1, 1, 0, 0]
    assert agrees("IsInf", x, detect_positive=0).tolist() == [0, 0, 1, 0, 0]
    assert agrees("Not", x > 0).tolist() == [1, 0, 1, 1, 0]


@pytest.mark.parametrize("opset", [7, 10, 22])
def test_dropout_outside_training_keeps_everything(opset):
    x = rand(0, 2, 3)
    np.testing.assert_array_equal(agrees("Dropout", x, outputs=2, opset=opset), x)


TYPES = [*NUMBERS, np.bool_, np.int16, np.uint32, ml_dtypes.bfloat16]


@given(st.data(), st.sampled_from([*NUMBERS, np.bool_]), st.sampled_from(TYPES))
def test_cast(data, source, target):
    x = data.draw(tensors(shapes(), source, special=True))
    faithful("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))
    faithful("CastLike", x, np.zeros(1, target))


def test_int64_is_rounded_to_float32_once():
    x = ints(2**40 + 2**16 + 1, 2**32 + 2**31 + 2**8 + 1, -(2**62) - 2**38 - 1, -(2**63), 2**24 + 1)
    np.testing.assert_array_equal(agrees("Cast", x, to=TensorProto.FLOAT), x.astype(np.float32))


NARROW = "FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ FLOAT4E2M1 FLOAT6E2M3 FLOAT6E3M2 INT4 UINT4 INT2 UINT2"


@pytest.mark.parametrize("name", NARROW.split())
def test_narrow_type_holds_every_float16_as_the_reference_does(name):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    for saturate in (0, 1):
        y = agrees("Cast", x, to=getattr(TensorProto, name), saturate=saturate, opset=28)
        np.testing.assert_array_equal(agrees("Cast", y, to=TensorProto.FLOAT, opset=28), y.astype(np.float32))


def test_a_float_beyond_a_narrow_integer_wraps():
    y = agrees("Cast", np.float32([-9, -1, 2.2, 17, -20, 300]), to=TensorProto.UINT4, opset=21)
    assert y.astype(int).tolist() == [7, 15, 2, 1, 12, 12]  # as onnxruntime gives


def test_bit_cast():
    assert agrees("BitCast", np.float32([1, -0.0]), to=TensorProto.INT32, opset=26).tolist() == [0x3F800000, -(2**31)]


def test_rank_9_and_more_elements_than_one_row_of_workgroups():
    agrees("Min", rand(0, 2, 1, 2, 1, 2, 1, 2, 1, 3), rand(1, 2, 1, 2, 1, 2, 1, 2, 1))
    agrees("Less", rand(0, 2050, 1), rand(1, 2051))


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "words"),
    [
        ("Add", [rand(0, 2, 3), rand(0, 4)], {}, "do not broadcast"),
        ("Mod", [ints(1), ints(0)], {}, "holds a zero"),
        ("Mod", [ints(1), ints(1)], {"fmod": 2}, "fmod is 2"),
        ("BitShift", [np.uint8([1])] * 2, {"direction": "UP"}, "direction is 'UP'"),
        ("PRelu", [rand(0, 3), rand(0, 2, 3)], {}, "slope has shape"),
        ("Clip", [rand(0, 3), rand(0, 3)], {}, "min has shape"),
    ],
)
def test_invalid_node_is_explained(kind, inputs, attributes, words):
    assert words in refusal(kind, *inputs, **attributes)


def test_division_is_correctly_rounded():
    """A GPU's own is not, which would move a quantizer's ties."""
    a, b = rand(0, 5000), rand(1, 5000)
    np.testing.assert_array_equal(agrees("Div", a, b), a / b)
