"""Bodies are entered: their nodes run on the GPU, and are judged under a path."""

import numpy as np
import onnxruntime
import pytest
from onnx import parser

import gpuonnx
from tests.support.graphs import blamed, rand, verdicts

X = rand(0, 3)
HEADER = '<ir_version: 10, opset_import: ["": 18, "local": 1]>'

BRANCHES = """
g (float[3] x, float threshold) => (float[3] y) {
    [top] top = ReduceMax<keepdims = 0>(x)
    [test] cond = Greater(top, threshold)
    [choose] picked = If(cond) <
        then_branch = t () => (float[3] out) <float[3] w = {1, 2, 3}> { [scale] out = Mul(x, w) },
        else_branch = e () => (float[3] out) { [flip] out = Neg(x) }>
    [after] y = Abs(picked)
}"""
LOOP = """
g (float[3] x, int64 trips, float limit) => (float[3] y, float[?] sums) {
    [go] go = Constant<value = bool {1}>()
    [loop] y, sums = Loop(trips, go, x) <body =
      b (int64 i, bool c, float[3] v) => (bool more, float[3] next, float sum) {
        [grow] next = Add(v, x)
        [total] sum = ReduceSum<keepdims = 0>(next)
        [test] more = Less(sum, limit)
    }>
}"""
SCAN = """
g (float[2] start, float[2, 3] x) => (float[2] y, float[2, 3] all) {
    [scan] y, all = Scan(start, x) <
        num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[2] state, float[2] column) => (float[2] next, float[2] shown) {
            [add] next = Add(state, column)
            [show] shown = Neg(next)
        }>
}"""
FUNCTIONS = """
g (float[3] x) => (float[3] y) {
    [first] a = local.Outer<slope = 0.5>(x)
    [second] y = local.Outer(a)
}
<domain: "local", opset_import: ["": 18, "local": 1]>
Outer <slope: float = 0.25> (p) => (q) { [flip] n = Neg(p)  [call] q = local.Inner<k = @slope>(n) }
<domain: "local", opset_import: ["": 18]>
Inner <k> (p) => (q) { [leak] q = LeakyRelu<alpha = @k>(p) }"""
NESTED = """
g (float[3] x, int64 trips) => (float[3] y) {
    [outer] y = Loop(trips, , x) <body = b (int64 i, bool c, float[3] v) => (bool c2, float[3] next) {
        c2 = Identity(c)
        one = Constant<value = int64 {1}>()
        [odd] odd = Equal(i, one)
        [inner] next = If(odd) <
            then_branch = t () => (float[3] out) { [mul] out = Mul(v, x) },
            else_branch = e () => (float[3] out) { [add] out = Add(v, x) }>
    }>
}"""


def session_of(text, **options):
    return gpuonnx.Session(parser.parse_model(HEADER + text), **options)


def loop_feeds(trips, limit=1e9):
    return {"x": np.abs(X), "trips": np.array(trips), "limit": np.array(limit, np.float32)}


def branch_feeds(threshold):
    return {"x": X, "threshold": np.array(threshold, np.float32)}


@pytest.mark.parametrize(
    ("text", "feeds", "inner"),
    [
        (BRANCHES, branch_feeds(-9), "choose/then_branch/scale"),
        (BRANCHES, branch_feeds(9), "choose/else_branch/flip"),
        (LOOP, loop_feeds(3), "loop/iteration 2/grow"),
        (LOOP, loop_feeds(50, limit=9), "loop/iteration 1/test"),
        (SCAN, {"start": rand(0, 2), "x": rand(1, 2, 3)}, "scan/iteration 2/show"),
        (FUNCTIONS, {"x": X}, "second/call/leak"),
        (NESTED, {"x": X, "trips": np.array(3)}, "outer/iteration 1/inner/then_branch/mul"),
    ],
    ids=["then", "else", "for", "while", "scan", "functions", "nested"],
)
def test_bodies_run_on_the_gpu_and_a_fault_there_is_named(each_reference, text, feeds, inner):
    session = session_of(text)
    whole = onnxruntime.InferenceSession(parser.parse_model(HEADER + text).SerializeToString()).run(None, feeds)
    for got, expected in zip(session.run(None, feeds), whole, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, strict=True)
    diff = session.diff(feeds)
    assert diff.ok, diff
    assert diff.coverage == 1, diff
    assert diff.table.node.is_unique
    (tensor,) = diff.table.set_index("node").outputs[inner]
    faulty = session.diff(feeds, patch={tensor: lambda value: ~value if value.dtype == bool else value + 1})
    assert blamed(faulty) == [(inner, "mismatch")]
    assert list(session.trace(feeds, until=inner))[-1] == list(session.trace(feeds, until=tensor))[-1] == tensor


def test_a_loop_that_never_iterates():
    y, sums = session_of(LOOP).run(None, loop_feeds(0))
    np.testing.assert_array_equal(y, np.abs(X))
    assert (sums.shape, sums.dtype) == ((0,), np.float32)


def test_the_reference_run_takes_its_own_branch_when_a_culprit_flips_the_condition():
    diff = session_of(BRANCHES).diff(branch_feeds(-9), patch={"cond": np.logical_not})
    assert blamed(diff) == [("test", "mismatch")]
    np.testing.assert_array_equal(diff.trace["picked"], -X)
    np.testing.assert_array_equal(diff.reference["picked"], X * np.float32([1, 2, 3]))
    assert verdicts(diff)["after"] == "inherited"


@pytest.mark.parametrize(("on_cpu", "pinned"), [("loop", 6), ("Add", 2), ("grow", 2), ("loop/iteration 1/grow", 1)])
def test_on_cpu_reaches_into_bodies(on_cpu, pinned):
    table = session_of(LOOP, on_cpu=[on_cpu]).trace(loop_feeds(2)).table
    assert (table.placement[~table.node.str.endswith(")")] == "cpu").sum() == pinned


def test_a_path_that_the_run_never_takes_is_refused():
    session, feeds = session_of(LOOP), loop_feeds(2)
    with pytest.raises(gpuonnx.InputError, match="iteration 7"):
        session.diff(feeds, patch={"loop/iteration 7/next": abs})
    with pytest.raises(gpuonnx.InputError, match="iteration 7"):
        session.trace(feeds, until="loop/iteration 7/grow")


def test_a_kernel_for_a_function_is_judged_against_its_body():
    wrong = gpuonnx.kernel("local", "Inner")(lambda ctx, p, k: ctx.op("Relu", p))
    diff = session_of(FUNCTIONS, kernels=[wrong]).diff({"x": np.abs(X)})
    assert blamed(diff) == [("first/call", "mismatch")]


def test_an_endless_loop_is_an_error(monkeypatch):
    monkeypatch.setattr("gpuonnx.runtime.control_flow.unroll.MAX_OPEN_ITERATIONS", 5)
    diff = session_of(LOOP).diff(loop_feeds(2**62, limit=np.inf))
    assert blamed(diff) == [("loop", "error")]
    assert "still running after 5 iterations" in diff.culprits[0].message


def test_a_condition_must_be_one_value():
    diff = session_of(BRANCHES.replace("Greater(top,", "Greater(x,")).diff(branch_feeds(0))
    assert blamed(diff) == [("choose", "error")]
    assert "cond is bool[3], but must hold exactly one value" in diff.culprits[0].message


def test_an_invalid_inner_node_is_the_only_culprit():
    diff = session_of(LOOP.replace("ReduceSum<keepdims = 0>(next)", "Softmax<axis = 4>(next)")).diff(loop_feeds(3))
    assert blamed(diff) == [("loop/iteration 0/total", "error")]
    assert "never reached" in diff.table.set_index("node").reason["loop"]


def test_a_function_that_calls_itself_is_refused():
    with pytest.raises(gpuonnx.ModelError, match="nest more than"):
        session_of(FUNCTIONS.replace("local.Inner<k = @slope>", "local.Outer"))


def test_a_long_loop_holds_only_a_few_buffers():
    session = session_of(NESTED)
    events = session._provider.stream.pool.events = []
    session.run(None, {"x": X, "trips": np.array(60)})
    assert 0 < sum(event.action == "create" for event in events) < 15


def test_a_branch_that_only_a_culprit_leads_into_is_not_blamed():
    guarded = BRANCHES.replace("Neg(x)", "Softmax<axis = 4>(x)")
    assert blamed(session_of(guarded).diff(branch_feeds(-9), patch={"cond": np.logical_not})) == [("test", "mismatch")]


def test_one_failed_result_of_a_function_does_not_hold_back_another():
    text = """
    g (float[3] x) => (float[3] y, float[3] bad) { [call] good, bad = local.Two(x)  [after] y = Abs(good) }
    <domain: "local", opset_import: ["": 18]>
    Two (p) => (q, r) { [neg] q = Neg(p)  [soft] r = Softmax<axis = 4>(p) }"""
    found = verdicts(session_of(text).diff({"x": X}))
    assert found == {"call/neg": "ok", "call/soft": "error", "call": "unchecked", "after": "ok"}


def test_an_on_cpu_path_that_the_run_never_visits_is_pointed_out():
    assert "'loop/grow', which the run never visited" in repr(
        session_of(LOOP, on_cpu=["loop/grow"]).diff(loop_feeds(1))
    )
