"""MatMul, Gemm, GroupedMatMul and Einsum."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gpuonnx
from tests.support.graphs import agrees, ints, one_node, rand, refusal
from tests.support.strategies import FLOATS, shapes, tensors

DTYPES = st.sampled_from([np.float32, np.float32, np.float16, np.int32, np.int64])
SIDES = st.sampled_from([1, 2, 3, 5, 17, 0])


@given(st.data(), DTYPES, st.booleans())
def test_matmul_broadcasts(data, dtype, special):
    both = arrays.mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, min_side=0, max_side=5)
    a, b = (data.draw(tensors(shape, dtype, special)) for shape in data.draw(both).input_shapes)
    agrees("MatMul", a, b)


@given(st.data(), DTYPES, st.booleans(), st.booleans(), st.sampled_from([7, 13, 29]))
def test_gemm(data, dtype, trans_a, trans_b, opset):
    dtype = dtype if opset > 7 else np.float32
    leading = data.draw(shapes(max_dims=3) if opset == 29 else st.tuples(SIDES))
    depth, columns, special = data.draw(st.tuples(SIDES, SIDES, st.booleans()))
    a = data.draw(tensors((*leading, depth), dtype, special))
    b = data.draw(tensors((depth, columns), dtype, special))
    c_shape = [data.draw(st.sampled_from([size, 1])) for size in (*leading, columns)][data.draw(st.integers(0, 2)) :]
    c = data.draw(tensors(c_shape, dtype, special)) if opset == 7 or data.draw(st.booleans()) else None
    a, b = a.swapaxes(-1, -2) if trans_a and leading else a, b.T if trans_b else b
    alpha, beta = data.draw(st.sampled_from([(1.0, 1.0), (-3.0, 2.0), (2.0, 0.0)]))
    agrees("Gemm", a, b, c, alpha=alpha, beta=beta, transA=int(trans_a), transB=int(trans_b), opset=opset)


@pytest.mark.parametrize(("dtype", "depth"), [(np.float32, 3_000_000), (np.float16, 200_000), (np.int64, 200_000)])
def test_long_inner_dimension(dtype, depth):
    a, b = rand(0, 1, depth, scale=3, dtype=dtype), rand(1, depth, 2, scale=3, dtype=dtype)
    np.testing.assert_allclose(agrees("MatMul", a, b), a.astype(float) @ b.astype(float), rtol=1e-3)


def test_more_tiles_than_workgroups():
    agrees("MatMul", rand(0, 4_300_000, 1, 1), rand(1, 4_300_000, 1, 1))


@pytest.mark.parametrize("kind", ["MatMul", "Gemm"])
def test_empty_inner_dimension_gives_zeros(kind, each_reference):
    assert agrees(kind, rand(0, 3, 0), rand(1, 0, 2)).tolist() == [[0, 0]] * 3


def test_int64_gemm_is_exact(each_reference):
    a, b, c = ints(2**31 + 1, -7)[None], ints(2**29 + 3, 2**40)[:, None], ints(2**55 + 1)
    y = agrees("Gemm", a, b, c, alpha=3.0, beta=-1.0)
    assert y.item() == 3 * ((2**31 + 1) * (2**29 + 3) - 7 * 2**40) - (2**55 + 1)


def test_integer_gemm_with_a_fraction_is_declined():
    model, feeds = one_node("Gemm", ints(3)[None], ints(5)[None], alpha=0.5)
    assert "alpha is 0.5" in gpuonnx.Session(model).diff(feeds).table.reason[0]


@given(st.data(), st.sampled_from(FLOATS), st.sampled_from([np.int32, np.int64]), st.booleans())
def test_grouped_matmul(data, dtype, index_type, transposed):
    tokens, selections, depth, columns = data.draw(st.tuples(SIDES, st.integers(0, 3), SIDES, SIDES))
    x, weights = data.draw(tensors((tokens, depth), dtype)), data.draw(tensors((3, depth, columns), dtype))
    groups = data.draw(tensors((tokens, selections), index_type)) % 3
    bias = data.draw(st.none() | tensors((3, columns), dtype))
    stored = weights.swapaxes(1, 2) if transposed else weights
    y = agrees("GroupedMatMul", x, stored, groups, bias, transB=int(transposed), opset=29)
    want = np.einsum("mk,mskn->msn", x.astype(float), weights[groups]) + (0 if bias is None else bias[groups])
    np.testing.assert_allclose(y, want, rtol=1e-3, atol=1e-4)


@st.composite
def equations(draw):
    """An equation and the shapes of its operands."""
    sizes = {label: draw(st.sampled_from([2, 3, 4, 2, 3, 1, 0])) for label in "abcZ"}
    hidden = draw(shapes(max_dims=2, min_side=2, max_side=3))
    terms, operand_shapes = [], []
    for _ in range(draw(st.integers(1, 4))):
        labels = draw(st.lists(st.sampled_from("abcZ"), max_size=3))
        shape = [sizes[label] for label in labels]
        if draw(st.booleans()):
            at = draw(st.integers(0, len(labels)))
            labels.insert(at, "...")
            shape[at:at] = [draw(st.sampled_from([size, 1])) for size in hidden]
        terms.append("".join(labels))
        operand_shapes.append(shape)
    left = ", ".join(terms)
    output = draw(st.permutations(sorted(set(left) & set(sizes))))[draw(st.integers(0, 3)) :]
    if "..." in left:
        output.insert(draw(st.integers(0, len(output))), "...")
    return left if left and draw(st.booleans()) else f"{left} -> {''.join(output)}", operand_shapes


@given(st.data(), equations(), DTYPES)
def test_einsum(data, case, dtype):
    equation, operand_shapes = case
    agrees("Einsum", *(data.draw(tensors(shape, dtype)) for shape in operand_shapes), equation=equation)


@pytest.mark.parametrize(
    ("equation", "shape", "result"), [("ii", (0, 0), ()), ("iij->j", (0, 0, 2), (2,)), ("iji->i", (2, 0, 2), (2,))]
)
def test_einsum_of_nothing_gives_zeros(equation, shape, result):
    np.testing.assert_array_equal(
        agrees("Einsum", rand(0, *shape), equation=equation), np.zeros(result, "f"), strict=True
    )


def test_einsum_never_forms_a_needless_outer_product(each_reference):
    x, y, w = rand(0, 7000, 1), rand(1, 7000), rand(2, 7000)
    agrees("Einsum", x, y, w, equation="ik,j,j->ik")


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "message"),
    [
        ("MatMul", [rand(0, 2, 3), rand(1, 4, 2)], {}, "inner dimension is 3 and B's is 4"),
        ("Gemm", [rand(0, 2, 2, 3), rand(1, 3, 2)], {}, "must have rank 2 before opset 29"),
        ("Gemm", [rand(0, 1, 3), rand(1, 3, 2), rand(2, 4, 2)], {}, "must broadcast to [1, 2]"),
        ("GroupedMatMul", [rand(0, 1, 3), rand(1, 2, 3, 2), ints(-1)[None]], {"opset": 29}, "must be in [0, 1]"),
        ("Einsum", [rand(0, 2, 3)], {"equation": "ii"}, "diagonal 'i' has sizes 2 and 3"),
        ("Einsum", [rand(0, 2), rand(1, 3)], {"equation": "i,i"}, "'i' has sizes 2 and 3"),
        ("Einsum", [rand(0, 2)], {"equation": "ij->i"}, "rank"),
    ],
)
def test_invalid_nodes_are_explained(kind, inputs, attributes, message):
    assert message in refusal(kind, *inputs, **attributes)
