"""A tiny model that asks for too much is refused before the work is done."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import gpuonnx
from gpuonnx.graph.limits import LARGEST_TENSOR
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand
from tests.support.odd_models import parsed

PETA = 2**48  # elements of float32
IMAGE, ONE = rand(0, 1, 1, 2, 2), rand(0, 1, 1, 1, 1)
COLUMN = np.ones((2**20, 1), np.int8)


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("ConstantOfShape", [ints(PETA)], {}),
        ("ConstantOfShape", [ints(LARGEST_TENSOR // 4 + 1)], {}),  # which the system would grant
        ("ConstantOfShape", [ints(2**62, 2**62)], {}),
        ("Expand", [rand(0, 1), ints(PETA)], {}),
        ("Tile", [rand(0, 1), ints(PETA)], {}),
        ("Range", [*ints(0, PETA, 1)], {}),
        ("Pad", [rand(0, 1), ints(0, PETA)], {}),
        ("Resize", [IMAGE, None, np.float32([1, 1, 2**24, 2**24])], {}),
        ("OneHot", [ints(0), ints(PETA), np.float32([0, 1])], {}),
        ("RandomNormal", [], {"shape": [PETA]}),
        ("ConvTranspose", [IMAGE, ONE], {"strides": [2**24, 2**24]}),
        ("Add", [COLUMN, COLUMN.T], {}),
        ("MatMulInteger", [COLUMN, COLUMN.T], {}),
    ],
)
def test_a_huge_tensor_is_an_error_at_its_node(kind, inputs, attributes):
    model, feeds = one_node(kind, *inputs, **attributes)
    session = gpuonnx.Session(model)
    tracemalloc.start()
    try:
        (finding,) = session.diff(feeds).culprits
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (finding.verdict, finding.cpu_rejects) == ("error", True)
    assert f"the limit for a tensor is {LARGEST_TENSOR:,}" in finding.message
    assert peak < 50e6
    with pytest.raises(gpuonnx.NodeError, match="limit for a tensor"):
        session.run(None, feeds)


def test_onnxruntime_is_not_asked_for_it_either(webgpu):
    feeds = {"x": rand(0, 1)}
    model = model_of([op("Expand", "x n", "y"), op("Neg", "x", "z")], feeds, {"n": ints(PETA)}, "y z")
    diff = webgpu(model).diff(feeds)
    assert list(diff.table.verdict) == ["error", "ok"]
    assert "The whole model was not run" in repr(diff)


def test_a_huge_input_or_sparse_weight_is_refused():
    model = parsed("g (float[n] x) => (y) { y = Neg(x) }")
    for arguments in [{"dims": {"n": PETA}}, {"feeds": np.broadcast_to(np.float32(0), PETA)}]:
        with pytest.raises(gpuonnx.InputError, match="limit for a tensor"):
            gpuonnx.Session(model).diff(**arguments)
    values, indices = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [PETA]))
    with pytest.raises(gpuonnx.ModelError, match="limit for a tensor"):
        gpuonnx.Session(model)


def loop(condition, trips="", step="next = Neg(v)"):
    return parsed(f"""g (float x, int64 n) => (y) {{
        y = Loop<body = b (int64 i, bool c, float v) => (bool more, float next) {{ {step} {condition} }}>({trips}, , x)
    }}""")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (loop("more = Identity(c)"), "it never ends"),
        (loop("more = Constant<value = bool {1}>()"), "it never ends"),
        (loop("more = Equal(x, x)", "n"), "all of its 1,000,000,000 iterations"),
    ],
)
def test_a_loop_whose_condition_cannot_change_is_refused_at_once(model, cause):
    diff = gpuonnx.Session(model).diff({"x": 1, "n": 10**9})
    assert blamed(diff) == [("Loop_0", "error")]
    assert cause in diff.culprits[0].message
    assert len(diff.table) < 10


@pytest.mark.parametrize("condition", ["two = Constant<value_int = 2>() more = Less(i, two)", "more = Less(next, x)"])
def test_a_loop_that_ends_by_its_condition_is_not_taken_for_endless(condition):
    assert gpuonnx.Session(loop(condition, "n")).diff({"x": 1, "n": 2**63 - 1}).ok


def test_nested_loops_share_the_limit(monkeypatch):
    monkeypatch.setattr("gpuonnx.runtime.control_flow.unroll.MAX_ITERATIONS", 12)
    inner = "next = Loop<body = inner (int64 j, bool d, float u) => (bool d, float w) { w = Neg(u) }>(n, , v)"
    session = gpuonnx.Session(loop("more = Identity(c)", "n", inner))
    assert session.run(None, {"x": 1, "n": 3}) == [-1]
    with pytest.raises(gpuonnx.NodeError, match="12 iterations, which nested loops share"):
        session.run(None, {"x": 1, "n": 4})


def calls(depth, each):
    head = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    functions = [f"{head} F{at} (p) => (q) {{ {each.format(f'local.F{at + 1}')} }}" for at in range(depth)]
    last = f"{head} F{depth} (p) => (q) {{ q = Neg(p) }}"
    return parsed(" ".join(["g (float x) => (y) { y = local.F0(x) }", *functions, last]))


def test_functions_may_nest_deeply_but_not_multiply_without_end():
    assert gpuonnx.Session(calls(48, "q = {0}(p)")).diff().ok
    with pytest.raises(gpuonnx.ModelError, match="nest more than 50 deep"):
        gpuonnx.Session(calls(2000, "q = {0}(p)"))
    with pytest.raises(gpuonnx.ModelError, match="nodes, but the limit is 1,000,000"):
        gpuonnx.Session(calls(40, "a = {0}(p) q = {0}(a)"))


def branches(depth):
    model = parsed("g (float x, bool c) => (y0) { }")
    graph = model.graph
    for at in range(1, depth + 1):
        node = graph.node.add(op_type="If", input=["c"], output=[f"y{at - 1}"])
        graph, other = (node.attribute.add(name=f"{side}_branch", type=5).g for side in ("then", "else"))
        other.node.add(op_type="Abs", input=["x"], output=[other.output.add(name=f"e{at}").name])
        graph.output.add(name=f"y{at}")
    graph.node.add(op_type="Neg", input=["x"], output=[f"y{depth}"])
    return model


def test_subgraphs_may_nest_as_deeply_as_protobuf_reads():
    assert gpuonnx.Session(branches(30).SerializeToString()).diff({"x": 1, "c": True}).ok
    for source in (branches(60), onnx.ModelProto.SerializeToString(branches(60)), branches(600)):
        with pytest.raises(gpuonnx.ModelError, match="nest"):
            gpuonnx.Session(source)
