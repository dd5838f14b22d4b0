import numpy as np
import pytest
from onnx import helper

import gpuonnx
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand, verdicts
from tests.support.shaders import shader

SQUARE = """
@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&x) { y[id.x] = x[id.x] * x[id.x]; }
}
"""
FEEDS = {"x": rand(0, 5, 7)}
MODEL = model_of(
    [op("SquareThenProject", "x w", "a", domain="com.example"), op("Neg", "a", "y")], FEEDS, {"w": rand(1, 7, 3)}
)


def square_then_project(ctx, x, w):
    squared = ctx.empty(x.shape, x.dtype)
    ctx.dispatch(SQUARE, [x, squared], workgroups=((x.size + 63) // 64,))
    return ctx.op("MatMul", squared, w)


def as_kernel(function, reference=lambda x, w: (x * x) @ w):
    return gpuonnx.kernel("com.example", "SquareThenProject", since=1, reference=reference)(function)


def test_a_custom_operator_is_judged_against_its_reference():
    assert gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project)]).diff(FEEDS).coverage == 1
    wrong = as_kernel(lambda ctx, x, w: ctx.op("MatMul", x, w))
    diff = gpuonnx.Session(MODEL, kernels=[wrong]).diff(FEEDS)
    assert verdicts(diff) == {"SquareThenProject_a": "mismatch", "Neg_y": "inherited"}


def covers_nothing(x, w):
    raise gpuonnx.Unsupported("not this case")


@pytest.mark.parametrize(("reference", "reason"), [(None, "reference="), (covers_nothing, "not this case")])
def test_without_a_reference_it_is_unchecked(reference, reason):
    diff = gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project, reference)]).diff(FEEDS)
    assert verdicts(diff) == {"SquareThenProject_a": "unchecked", "Neg_y": "ok"}
    assert reason in diff.table.reason[0]
    assert diff.coverage == 0.5


def test_a_reference_that_strays_into_float64_is_not_blamed_on_the_kernel():
    kernel = as_kernel(square_then_project, lambda x, w: (x * x * np.ones(7)) @ w)
    assert gpuonnx.Session(MODEL, kernels=[kernel]).diff(FEEDS).ok


def test_declining_gives_the_fallback_reason():
    def declines(ctx, x, w):
        raise gpuonnx.Unsupported("only even widths")

    diff = gpuonnx.Session(MODEL, kernels=[as_kernel(declines)]).diff(FEEDS)
    assert list(diff.table.loc[0, ["placement", "verdict", "reason"]]) == ["cpu", "unchecked", "only even widths"]
    np.testing.assert_allclose(diff.trace["y"], -(FEEDS["x"] ** 2) @ rand(1, 7, 3), rtol=1e-5)


def test_registering_again_replaces_the_kernel_and_stale_results_do_not_pass():
    first, second = (gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project)]) for _ in range(2))
    assert first.diff(FEEDS).ok
    first.register(as_kernel(lambda ctx, x, w: ctx.op("MatMul", ctx.empty(x.shape, x.dtype), w)))
    assert blamed(first.diff(FEEDS)) == [("SquareThenProject_a", "mismatch")]
    assert second.diff(FEEDS).ok


@pytest.mark.parametrize(("opset", "axis"), [(11, 1), (13, -1)])
def test_a_replacement_gets_its_opsets_defaults_and_can_call_the_built_in(opset, axis):
    seen = []

    @gpuonnx.kernel("", "Softmax")
    def spy(ctx, x, axis):
        seen.append((ctx.opset, axis))
        return ctx.op("Softmax", x, axis=axis)

    too_new = gpuonnx.kernel("", "Softmax", since=14)(lambda ctx, x, axis: x)
    feeds = {"x": rand(0, 2, 3, 4)}
    assert (
        gpuonnx.Session(model_of([op("Softmax", "x", "y")], feeds, opset=opset), kernels=[spy, too_new]).diff(feeds).ok
    )
    assert seen == [(opset, axis)]


def test_a_kernel_that_works_in_place_does_not_frame_other_readers_of_its_input():
    wgsl = """
    @group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @compute @workgroup_size(1)
    fn main(@builtin(global_invocation_id) id: vec3u) { x[id.x] *= params.factor; }
    """

    @gpuonnx.kernel("", "Neg")
    def in_place(ctx, x):
        ctx.dispatch(wgsl, [x], workgroups=(x.size,), params={"factor": -1.0})
        return x

    model = model_of([op("Neg", "w", "a"), op("Mul", "a w", "y")], {}, {"w": rand(0, 6)})
    session = gpuonnx.Session(model, kernels=[in_place])
    for _ in range(2):
        assert verdicts(session.diff({})) == {"Neg_a": "ok", "Mul_y": "ok"}


def test_a_binding_has_the_tensors_size_not_the_pools():
    wgsl = """
    @group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @group(0) @binding(2) var<storage, read> unused: array<f32>;
    @compute @workgroup_size(1)
    fn main() { y[0] = f32(arrayLength(&x)); }
    """

    def length(ctx, x, w):
        y = ctx.empty((), np.float32)
        ctx.dispatch(wgsl, [x, y, ctx.empty((0,), np.float32)], workgroups=(1,))
        return y

    assert gpuonnx.Session(MODEL, kernels=[as_kernel(length)]).run(["a"], FEEDS) == [35]


def diff_of(kernels, *inputs, kind="Own", domain="com.example", **options):
    model, feeds = one_node(kind, *inputs, domain=domain, **options)
    return gpuonnx.Session(model, kernels=kernels).diff(feeds, sanitize=True)


def own(reference):
    return gpuonnx.kernel("com.example", "Own", reference=reference)


def test_passes_and_scratch_are_recorded():
    diff = gpuonnx.Session(MODEL, kernels=[as_kernel(square_then_project)]).diff(FEEDS, sanitize=True)
    activity = diff._judgements[0].step.kernel_log
    square, product = activity.passes
    assert (square.op_type, square.workgroups, activity.shaders[square.shader]) == ("SquareThenProject", (1,), SQUARE)
    assert (square.reads, square.writes) == ({"x": "x"}, {"y": "scratch 1"})
    assert (product.op_type, [*product.reads.values()], [*product.writes.values()]) == (
        "MatMul",
        ["scratch 1", "w"],
        ["a"],
    )
    assert [(each.name, each.dtype, each.shape, each.nbytes) for each in activity.scratch] == [
        ("scratch 1", "float32", (5, 7), 140)
    ]


def test_typed_parameters_templates_and_a_uniform_binding():
    wgsl = """
    struct Params { first: f32 }
    @group(0) @binding(0) var<uniform> x: Params;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(1)
    fn main() {
        {% for term in terms %} y[{{ loop.index0 }}] = x.first * f32(params.{{ term }}); {% endfor %}
    }"""
    params = {"a": -1, "pair": np.array([2, 3]), "b": 0.5, "v": np.float32([4, 5, 6]), "c": np.uint32(7), "d": [8, 9]}
    terms = ["a", "pair.y", "b", "v.z", "c / 2u", "d_1"]

    @own(lambda x: x * np.float32([-1, 3, 0.5, 6, 3, 9]))
    def kernel(ctx, x):
        y = ctx.empty((6,), x.dtype)
        ctx.dispatch(wgsl, [x, y], 1, params, constants={"terms": terms})
        return y

    assert (diff := diff_of([kernel], rand(0, 1))).ok, diff


@pytest.mark.parametrize(("outputs", "wanted"), [("y", [0]), ("y - z", [0, 2]), ("y w z", [0, 1, 2])])
def test_several_and_optional_outputs(outputs, wanted):
    seen = []

    @own(lambda x, unused=None, b=None: (-x, np.abs(x), x + b))
    def kernel(ctx, x, unused=None, b=None):
        seen[:] = [at for at in range(3) if ctx.wants(at)]
        return ctx.op("Neg", x), ctx.op("Abs", x) if ctx.wants(1) else None, ctx.op("Add", x, b)

    model = model_of([op("Own", "x - x", outputs, domain="com.example")], FEEDS, outputs=outputs.replace("-", ""))
    assert gpuonnx.Session(model, kernels=[kernel]).diff(FEEDS, sanitize=True).ok
    assert seen == wanted


def test_opset_ranges():
    wrong = gpuonnx.kernel("", "Neg", since=7, until=12)(lambda ctx, x: x)
    for opset, is_right in {6: True, 7: False, 12: False, 13: True}.items():
        assert diff_of([wrong], rand(0, 3), kind="Neg", domain="", opset=opset).ok == is_right


def test_a_cell_run_again_with_a_lower_opset_replaces_its_kernel():
    model, feeds = one_node("Neg", rand(0, 3))
    session, notebook = gpuonnx.Session(model), {"gpuonnx": gpuonnx}
    for since, result in [(13, "x"), (7, "ctx.op('Neg', x)")]:
        exec(f"@gpuonnx.kernel('', 'Neg', since={since})\ndef neg(ctx, x): return {result}", notebook)
        session.register(notebook["neg"])
        assert session.diff(feeds).ok == (since == 7)


def test_an_edited_shader_gets_a_new_pipeline():
    model, feeds = one_node("Own", rand(0, 3), domain="com.example")
    session = gpuonnx.Session(model)
    for factor in (2, 3):
        session.register(gpuonnx.elementwise_kernel("com.example", "Own", f"{factor}.0 * x"))
        np.testing.assert_array_equal(session.run(None, feeds)[0], factor * feeds["x0"])


def test_ctx_op_calls_custom_operators_and_takes_plain_values():
    inner = gpuonnx.elementwise_kernel("com.example", "Inner", "x * k", attributes={"k": 1.0}, since=2, until=3)

    @own(lambda x: (x * 3 + 0.5).reshape(3, 2))
    def outer(ctx, x):
        return ctx.op("Reshape", ctx.op("Add", ctx.op("Inner", x, domain="com.example", k=3), 0.5), [3, -1])

    assert (diff := diff_of([inner, outer], rand(0, 6, dtype=np.float16))).ok, diff
    assert diff.coverage == 1


def test_raw_commands_keep_their_place_among_the_calls_of_ctx():
    @own(lambda x: -np.concatenate([[7], np.abs(x[1:3]), [0], x[4:]]).astype(x.dtype))
    def kernel(ctx, x):
        queue = ctx.device.queue
        y = ctx.empty(x.shape, x.dtype)
        buffer = ctx.buffer(y)
        ctx.dispatch(shader("if i < n { y[i] = x[i]; }"), [x, y], 1, {"n": x.size})
        queue.write_buffer(buffer, 0, np.float32([7, 7, 7, 7]))
        sizes = ctx.buffer(ctx.op("Abs", x))  # its tensor is dropped, and the pool must not hand it out again
        ctx.op("Exp", x)
        with ctx.encoder() as encoder:
            encoder.copy_buffer_to_buffer(sizes, 4, buffer, 4, 8)
            encoder.clear_buffer(ctx.buffer(y), 12, 4)
        result = ctx.op("Neg", y)
        queue.write_buffer(buffer, 16, np.float32([9]))
        return result

    assert (diff := diff_of([kernel], -np.arange(6, dtype=np.float32))).ok, diff
    assert [each.shader is None for each in diff._judgements[0].step.kernel_log.passes].count(True) == 1


@pytest.mark.parametrize(("expression", "is_right"), [("x * x", True), ("x + x", False)])
def test_the_models_function_is_the_reference(each_reference, expression, is_right):
    body = helper.make_function("local", "Square", ["p"], ["q"], [op("Mul", "p p", "q")], [helper.make_opsetid("", 21)])
    model = model_of([op("Square", "x", "y", domain="local")], FEEDS, functions=[body])
    diff = gpuonnx.Session(model, kernels=[gpuonnx.elementwise_kernel("local", "Square", expression)]).diff(FEEDS)
    assert verdicts(diff) == {"Square_y": "ok" if is_right else "mismatch"}


@pytest.mark.parametrize(("default", "is_right"), [(1.702, True), (1.7, False)])
def test_onnxruntimes_kernel_is_the_reference(default, is_right):
    quick = gpuonnx.elementwise_kernel(
        "com.microsoft", "QuickGelu", "x / (1 + exp(-alpha * x))", attributes={"alpha": default}
    )
    assert diff_of([quick], rand(0, 9), kind="QuickGelu", domain="com.microsoft").ok == is_right
    assert diff_of([quick], rand(0, 9), kind="QuickGelu", domain="com.microsoft", alpha=0.5).ok


def test_an_expression_broadcasts_and_may_change_the_dtype():
    near = gpuonnx.elementwise_kernel(
        "com.example",
        "Own",
        "abs(a - b) < size",
        inputs=["a", "b"],
        attributes={"size": 1.0},
        dtype=bool,
        reference=lambda a, b, size: np.abs(a - b) < size,
    )
    diff = diff_of([near], rand(0, 3, 1), rand(1, 5))
    assert diff.ok
    assert (diff.trace["y"].shape, diff.trace["y"].dtype) == ((3, 5), bool)
    assert "signature (ctx, a, b, size) does not fit" in diff_of([near], rand(0, 3)).culprits[0].message


def test_a_cpu_only_operator_is_never_reported_as_the_gpus():
    @gpuonnx.cpu_kernel("com.example", "Own")
    def repeat(x, *, times=2):
        if times < 0:
            raise gpuonnx.InvalidNode("times must be at least 0")
        return np.repeat(x, times)

    diff = diff_of([repeat], ints(4, 5), times=3)
    assert list(diff.table.loc[0, ["placement", "verdict", "reason"]]) == [
        "cpu",
        "unchecked",
        "Own is a CPU-only operator",
    ]
    assert diff.trace["y"].tolist() == [4, 4, 4, 5, 5, 5]
    assert "is invalid: times must be at least 0" in diff_of([repeat], ints(4), times=-1).culprits[0].message
    assert "unexpected keyword argument 'often'" in diff_of([repeat], ints(4), often=1).culprits[0].message


@pytest.mark.filterwarnings("error")
def test_run_warns_of_a_fallback_but_not_of_a_cpu_only_operator():
    model, feeds = one_node("Own", ints(4, 5), domain="com.example")
    cpu_only = gpuonnx.cpu_kernel("com.example", "Own")(lambda x: -x)
    assert gpuonnx.Session(model, kernels=[cpu_only]).run(None, feeds)[0].tolist() == [-4, -5]
    declining = own(lambda x: -x)(lambda ctx, x: covers_nothing(x, None))
    with pytest.warns(UserWarning, match="1 node fell back to the CPU, first 'Own_y': not this case"):
        gpuonnx.Session(model, kernels=[declining]).run(None, feeds)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gpuonnx.kernel("d", "Op", since=3, until=2),
        lambda: gpuonnx.kernel("d", "Op", reference=3)(print),
        lambda: gpuonnx.cpu_kernel(print, "Op"),
        lambda: gpuonnx.elementwise_kernel("d", "Op", "i", inputs=["i"]),
        lambda: gpuonnx.elementwise_kernel("d", "Op", "x", attributes={"x": 1.0}),
        lambda: gpuonnx.elementwise_kernel("d", "Op", "x", attributes={"mode": "fast"}),
    ],
)
def test_a_wrong_definition_is_refused_where_it_is_written(make):
    with pytest.raises(gpuonnx.KernelError):
        make()


def test_a_tensor_that_a_kernel_keeps_does_not_frame_its_readers():
    kept = {}

    @own(lambda x: 2 * x)
    def kernel(ctx, x):
        y = kept.setdefault("y", ctx.empty(x.shape, x.dtype))
        ctx.dispatch(shader("if i < n { y[i] = 2.0 * x[i]; }"), [x, y], 1, {"n": x.size})
        return y

    nodes = [
        op("Own", "x", "a", domain="com.example"),
        op("Neg", "x", "n"),
        op("Own", "n", "b", domain="com.example"),
        op("Sub", "a b", "y"),
    ]
    assert gpuonnx.Session(model_of(nodes, FEEDS), kernels=[kernel]).diff(FEEDS).ok


def test_a_result_of_ctx_op_can_be_written_to():
    @own(lambda x: 2 * x * x)
    def kernel(ctx, x):
        same = ctx.op("Cast", x, to=1)
        ctx.dispatch(shader("if i < n { y[i] += x[i]; }"), [x, same], 1, {"n": x.size})
        return ctx.op("Mul", same, x)

    assert (diff := diff_of([kernel], rand(0, 8))).ok, diff
