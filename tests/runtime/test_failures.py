"""A node that cannot run is named, with its cause, and the run goes on."""

import numpy as np
import pytest

import gpuonnx
from tests.support.graphs import blamed, ints, model_of, op, rand, refusal, verdicts

COPY = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(1)
fn main(@builtin(global_invocation_id) id: vec3u) {
    y[id.x] = max(x[id.x], 0.0);
}
"""


def chain(middle, x):
    nodes = [op("Neg", "x", "before"), middle, op("Abs", "middle", "y"), op("Exp", "before", "aside")]
    return model_of(nodes, {"x": x}, outputs="y aside"), {"x": x}


def diff_with_relu(function, size=8):
    model, feeds = chain(op("Relu", "before", "middle"), rand(0, size))
    return gpuonnx.Session(model, kernels=[gpuonnx.kernel("", "Relu")(function)]).diff(feeds)


def relu_from(wgsl):
    def relu(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        ctx.dispatch(wgsl, [x, y], workgroups=(x.size,))
        return y

    return relu


def test_softmax_axis_out_of_range(each_reference):
    model, feeds = chain(op("Softmax", "before", "middle", axis=5), rand(0, 2, 3))
    diff = gpuonnx.Session(model).diff(feeds)
    (finding,) = diff.culprits
    assert (finding.node, finding.op_type, finding.verdict) == ("Softmax_middle", "Softmax", "error")
    assert finding.cpu_rejects
    for part in ["'Softmax_middle'", "opset 21", "float32[2, 3]", "axis is 5", "[-2, 1]", "model or its inputs"]:
        assert part in finding.message
    assert verdicts(diff) == {"Neg_before": "ok", "Softmax_middle": "error", "Abs_y": "unchecked", "Exp_aside": "ok"}
    assert "never reached" in diff.table.reason[2]
    np.testing.assert_array_equal(diff.trace["before"], -feeds["x"])
    assert "y" not in diff.trace


def test_a_kernel_beyond_the_dispatch_limit():
    def relu(ctx, x):
        y = ctx.empty(x.shape, x.dtype)
        ctx.dispatch(COPY, [x, y], workgroups=(ctx.limits["max-compute-workgroups-per-dimension"] + 1,))
        return y

    diff = diff_with_relu(relu)
    assert verdicts(diff) == {"Neg_before": "ok", "Relu_middle": "error", "Abs_y": "ok", "Exp_aside": "ok"}
    message = diff.culprits[0].message
    for part in ["workgroups along x", "max-compute-workgroups-per-dimension", "The CPU accepts this node"]:
        assert part in message
    assert not diff.culprits[0].cpu_rejects
    np.testing.assert_array_equal(diff.trace["before"], -diff.trace["x"])
    np.testing.assert_array_equal(diff.trace["y"], np.maximum(-diff.trace["x"], 0))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("y[id.x] = x[id.x] +;", "expected"),
        ("y[id.x] = missing;", "missing"),
        ("y[id.x] = id.x;", "type"),
        ("x[id.x] = 1.0;", "invalid"),
    ],
)
def test_a_shader_error_shows_its_line(statement, cause):
    diff = diff_with_relu(relu_from(COPY.replace("y[id.x] = max(x[id.x], 0.0);", statement)))
    assert blamed(diff) == [("Relu_middle", "error")]
    assert f">    6 |     {statement}" in diff.culprits[0].message
    assert cause in diff.culprits[0].message


def raises(ctx, x):
    return {}["key"]


def dispatches_while_encoding(ctx, x):
    with ctx.encoder():
        return ctx.op("Relu", x)


def copies_onto_itself(ctx, x):
    with ctx.encoder() as encoder:
        encoder.copy_buffer_to_buffer(ctx.buffer(x), 0, ctx.buffer(x), 0, 4)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (raises, "KeyError: 'key' (in raises, test_failures.py line"),
        (lambda ctx: None, "signature (ctx) does not fit"),
        (lambda ctx, x: None, "returns NoneType as output 0"),
        (lambda ctx, x: ctx.dispatch(COPY, [x], (1,)), "declares 2 bindings (x, y), but the kernel passes 1 tensor"),
        (lambda ctx, x: ctx.dispatch(COPY, [x, x], (1,)), "bound both as `x` (read) and as `y`"),
        (lambda ctx, x: ctx.dispatch(COPY, [x, np.zeros(1)], (1,)), "binding 1 is given ndarray"),
        (lambda ctx, x: ctx.dispatch(COPY, [x, x], (1.5,)), "must hold whole numbers"),
        (lambda ctx, x: ctx.empty((-1,), x.dtype), "must be at least 0"),
        (lambda ctx, x: ctx.view(x, (3,)), "cannot be viewed as float32[3]"),
        (lambda ctx, x: ctx.empty((1,), "V0"), "cannot have the dtype"),
        (lambda ctx, x: (), "returns 0 outputs, but 1 are needed"),
        (lambda ctx, x: ctx.dispatch([x], COPY, 1), "with the shader's text first"),
        (lambda ctx, x: ctx.dispatch("\n{{ a }}", [x], 1, constants={"b": 1}), "line 2: 'a' is undefined"),
        (lambda ctx, x: ctx.dispatch("{% for %}", [x], 1, constants={}), "template fails at line 1"),
        (lambda ctx, x: ctx.op("Matmul", x, x), "no kernel for Matmul at opset"),
        (lambda ctx, x: ctx.op("Matmul", x, x), "near it: MatMul"),
        (lambda ctx, x: ctx.op("Add", x, ints(1)), "in ctx.op('Add', float32[8], int64[1]): input 1"),
        (lambda ctx, x: ctx.op("Softmax", x, axes=0), "no attribute 'axes'"),
        (dispatches_while_encoding, "must be called outside it"),
        (copies_onto_itself, "the device refuses the kernel's commands"),
        (relu_from(COPY.replace("fn main", "fn other")), "entry point"),
        (relu_from(COPY.replace("@binding(1)", "@binding(2)")), "[0, 2], but must count up from 0"),
        (relu_from(COPY.replace("size(1)", "size(4096)")), "4096"),
    ],
)
def test_a_kernels_mistake_is_reported_in_its_own_terms(function, cause):
    diff = diff_with_relu(function)
    assert blamed(diff) == [("Relu_middle", "error")]
    assert cause in diff.culprits[0].message
    assert verdicts(diff)["Abs_y"] == "ok"


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "cause"),
    [
        ("Add", [rand(0, 2, 3), rand(0, 4)], {}, "axis -1 has sizes 3 and 4, which must be equal or 1"),
        ("Add", [rand(0, 2), ints(1, 2)], {}, "input 1 ('x1') is int64, but must have the type of input 0, float32"),
        ("Sqrt", [ints(4)], {}, "is int64, but must be one of"),
        ("Softmax", [rand(0, 2)], {"axes": 1}, "axes"),
        ("Concat", [rand(0, 2), rand(0, 2)], {}, "axis"),
        ("MatMul", [rand(0, 2, 3), rand(0, 4, 2)], {}, "inner dimension is 3 and B's is 4"),
        ("Gather", [rand(0, 5), ints(0, 5)], {}, "indices[1] is 5, but must be in [-5, 4]"),
        ("Reshape", [rand(0, 6), ints(4, 2)], {}, "must hold the input's 6 elements, not 8"),
        ("Conv", [rand(0, 1, 3, 4, 4), rand(0, 2, 4, 1, 1)], {}, "X has 3 channels, but must have 4"),
        ("Div", [ints(1), ints(0)], {}, "zero"),
    ],
)
def test_an_invalid_node_says_what_must_be(each_reference, kind, inputs, attributes, cause):
    message = refusal(kind, *inputs, **attributes)
    assert cause in message.splitlines()[0]
    assert "The CPU rejects this node too" in message


def test_run_raises_an_error_that_names_the_node_and_stays_usable():
    feeds = {"x": rand(0, 4), "at": ints(9)}
    session = gpuonnx.Session(model_of([op("Gather", "x at", "y")], feeds))
    with pytest.raises(gpuonnx.NodeError, match="indices\\[0\\] is 9") as raised:
        session.run(None, feeds)
    assert (raised.value.node, raised.value.op_type) == ("Gather_y", "Gather")
    assert session.run(None, feeds | {"at": ints(2)})[0] == feeds["x"][2]


def test_trace_goes_on_past_a_failure_and_says_so():
    model, feeds = chain(op("Softmax", "before", "middle", axis=5), rand(0, 2, 3))
    with pytest.warns(UserWarning, match="axis is 5"):
        trace = gpuonnx.Session(model).trace(feeds)
    assert list(trace) == ["x", "before", "aside"]
    assert [error.node for error in trace.errors] == ["Softmax_middle"]
    assert "axis is 5" in repr(trace)


def test_an_operator_that_nothing_implements(each_reference):
    model, feeds = chain(op("Mystery", "before", "middle", domain="com.example"), rand(0, 3))
    (finding,) = gpuonnx.Session(model).diff(feeds).culprits
    assert (finding.verdict, finding.cpu_rejects) == ("error", True)
    assert "no kernel for com.example::Mystery" in finding.message


@pytest.mark.parametrize(
    ("domain", "op_type", "since"),
    [("com.exampel", "SoftShrink", 1), ("com.example", "Softshrinks", 1), ("com.example", "SoftShrink", 2)],
)
def test_an_unregistered_operator_gets_near_matches_and_a_stub_that_runs(domain, op_type, since):
    hostile = {"x): import os #": 1, "lambda": 2}
    model, feeds = chain(op("SoftShrink", "before", "middle", domain="com.example", bias=0.5, **hostile), rand(0, 1))
    session = gpuonnx.Session(model, kernels=[gpuonnx.kernel(domain, op_type, since)(raises)])
    message = session.diff(feeds).culprits[0].message
    assert f"com.example::SoftShrink at opset 1 (near it: {domain}::{op_type} from opset {since}" in message
    stub, cell = message[message.index("@gpuonnx") :], {"gpuonnx": gpuonnx, "WGSL": COPY}
    assert "def soft_shrink(ctx, x, *, bias, **attributes):" in stub
    exec(stub, cell)
    session.register(cell["soft_shrink"])
    assert session.run(["middle"], feeds) == np.maximum(-feeds["x"], 0)


@pytest.mark.parametrize(
    ("declarations", "value", "cause"),
    [
        ("", "(" * 5000 + "1.0" + ")" * 5000, "too long or deep"),
        ("", " + ".join(["max(x[0], x[1])"] * 20_000), "WGSL line 6 is too long or deep"),
        ("const N = 1 << 20; var<workgroup> a: array<f32, N * 64>;", "a[id.x]", "max-compute-workgroup-storage-size"),
        ("struct S { a: array<f32, 400000> } var<private> s: S;", "s.a[id.x]", "variable S exceeds 65,536 bytes"),
        ("fn f(i: u32) -> f32 { var a = array<f32, 400000>(); a[i] = 1.0; return a[1]; }", "f(id.x)", "exceeds"),
    ],
    ids=["brackets", "sum", "workgroup", "private", "local"],
)
def test_a_shader_that_would_bring_the_compiler_or_device_down_is_refused(declarations, value, cause):
    diff = diff_with_relu(relu_from(COPY.replace("max(x[id.x], 0.0)", value) + declarations))
    assert cause in diff.culprits[0].message


@pytest.mark.parametrize(
    "value", ["(" * 120 + "x[id.x]" + ")" * 120, "x[id.x]" + " * 1" * 980, "- " * 980 + "x[id.x]"], ids=len
)
def test_the_deepest_expressions_that_are_let_through_compile(value):
    assert diff_with_relu(relu_from(COPY.replace("max(x[id.x]", f"max({value}"))).ok


def test_a_ctx_cannot_outlive_its_node():
    kept = []
    diff_with_relu(lambda ctx, x: kept.append(ctx))
    with pytest.raises(gpuonnx.KernelError, match="has finished"):
        kept[0].empty((1,), np.float32)


def test_a_kernel_that_accepts_an_invalid_node_is_not_passed():
    model, feeds = chain(op("Softmax", "before", "middle", axis=5), rand(0, 2, 3))
    careless = gpuonnx.kernel("", "Softmax")(lambda ctx, x, axis: x)
    diff = gpuonnx.Session(model, kernels=[careless]).diff(feeds)
    assert blamed(diff) == [("Softmax_middle", "error")]
    assert diff.culprits[0].cpu_rejects
