"""A node is judged in the arithmetic that its provider is entitled to, and in no other."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import gpuonnx
from gpuonnx.providers.ort.device_selection import full_precision_switch
from gpuonnx.providers.ort.provider import HostTensor, OrtProvider
from tests.support import reported_cases as cases
from tests.support.engines import on_onnxruntime
from tests.support.graphs import blamed, ints, model_of, one_node, op, rand
from tests.support.lowered import PRODUCTS, PROVIDERS, lower, replace_execute, shortened

pytestmark = pytest.mark.slow

F16, F32 = np.float16, np.float32
MS = "com.microsoft"


def times(factor):
    return lambda y: (y.astype(F32) * F32(factor)).astype(y.dtype)


def in_one_row(size):
    def fault(y):
        y.reshape(-1, y.shape[-1])[-1] += (size * y.std(dtype=F32) * np.sign(rand(0, y.shape[-1]))).astype(y.dtype)
        return y

    return fault


def network():
    nodes = [
        op("Conv", "x w b", "c", pads=[1] * 4),
        op("Relu", "c", "r"),
        op("Reshape", "r shape", "rows"),
        op("MatMul", "rows m", "p"),
        op("Softmax", "p", "s"),
        op("Gemm", "s g bias", "e", alpha=0.5),
        op("Add", "e e", "y"),
    ]
    weights = {"w": rand(1, 32, 16, 3, 3, scale=0.1), "b": rand(2, 32), "shape": ints(32, 64)}
    weights |= {"m": rand(3, 64, 48, scale=0.1), "g": rand(4, 48, 40), "bias": rand(5, 40, scale=0.1)}
    feeds = {"x": rand(0, 1, 16, 8, 8)}
    return model_of(nodes, feeds, weights), feeds


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_provider_that_was_never_run_is_probed_and_raises_no_alarm(webgpu, monkeypatch, provider):
    lower(monkeypatch, **PROVIDERS[provider])
    model, feeds = network()
    session, number_format = webgpu(model), provider.partition(",")[0]
    diff = session.diff(feeds)
    assert diff.ok, diff
    formats = diff.table.set_index("node").computed_in
    assert formats["Conv_c"] in {number_format, "tf32" if provider == "float16, inputs" else ""}
    assert formats["Softmax_s"] == ("float32" if "op_types" in PROVIDERS[provider] else number_format)
    assert repr(diff).count("Lower precision") == 1
    size = 1.2 if "bfloat16" in provider else 1.02
    for tensor, node in {"p": "MatMul_p", "s": "Softmax_s", "rows": "Reshape_rows"}.items():
        assert blamed(session.diff(feeds, patch={tensor: times(size)})) == [(node, "mismatch")]


@pytest.mark.parametrize("fault", [times(1.001), times(0.999), in_one_row(0.001)], ids=["more", "less", "row"])
def test_tf32_keeps_the_bounds_tight(webgpu, monkeypatch, fault):
    lower(monkeypatch, **PROVIDERS["tf32"])
    model, feeds = network()
    session = webgpu(model)
    for node in model.graph.node:
        assert blamed(session.diff(feeds, patch={node.output[0]: fault})) == [(node.name, "mismatch")]


def test_the_summary_tells_what_lower_precision_costs_and_how_to_turn_it_off(webgpu, monkeypatch):
    lower(monkeypatch, **PROVIDERS["tf32"])
    model, feeds = network()
    session = webgpu(model)
    session._provider.full_precision_switch = full_precision_switch("ort:cuda")
    diff = session.diff(feeds)
    (note,) = (line for line in repr(diff).splitlines() if "Lower precision" in line)
    assert "3 nodes in TF32 (1 Conv, 1 MatMul, 1 Gemm)" in note
    assert f"costs {diff.outputs.error[0]:.2g} at the outputs" in note
    assert 'provider_options={"use_tf32": 0}' in note
    assert 1e-4 < diff.table.own_error[0] < 2e-3


@pytest.mark.parametrize("provider", ["wgpu", "ort:webgpu"])
@pytest.mark.parametrize("tensor", ["p", "y"])
def test_one_node_that_alone_loses_its_mantissa_is_a_fault(webgpu, provider, tensor):
    model, feeds = network()
    session = webgpu(model, provider=provider)
    rows = session.trace(feeds)["rows"]
    lossy = shortened if tensor == "y" else lambda p: shortened(rows) @ shortened(rand(3, 64, 48, scale=0.1))
    assert [finding.node[-1] for finding in session.diff(feeds, patch={tensor: lossy}).culprits] == [tensor]


def test_tf32_in_products_does_not_excuse_other_nodes(webgpu, monkeypatch):
    lower(monkeypatch, **PROVIDERS["tf32"])
    model, feeds = network()
    assert blamed(webgpu(model).diff(feeds, patch={"y": shortened})) == [("Add_y", "mismatch")]


def test_a_kernel_that_is_wrong_on_the_probe_too_earns_no_room(webgpu, monkeypatch):
    lower(monkeypatch, outputs=times(1.001), op_types=PRODUCTS)
    model, feeds = network()
    assert [finding.op_type for finding in webgpu(model).diff(feeds).culprits] == ["Conv", "MatMul", "Gemm"]


def test_a_convolution_that_rounds_transformed_values_is_right(webgpu, monkeypatch):
    """As Winograd's does, whose errors are several times those of rounded operands, and unlike them."""
    lower(monkeypatch, **PROVIDERS["tf32"])
    model, feeds = network()
    session = webgpu(model)
    exact = session.diff(feeds).reference["c"]
    noisy = exact + rand(9, *exact.shape, scale=1e-3 * exact.std())
    assert session.diff(feeds, patch={"c": lambda c: noisy}).ok
    assert blamed(session.diff(feeds, patch={"c": lambda c: noisy * F32(1.01)})) == [("Conv_c", "mismatch")]


def test_a_float32_node_that_overflows_its_providers_float16_is_no_pass(webgpu, monkeypatch):
    lower(monkeypatch, **PROVIDERS["float16"])
    model, feeds = one_node("Mul", F32([300, 1.1]), F32([400, 1.3]))
    assert blamed(webgpu(model).diff(feeds)) == [("Mul_y", "unstable")]


def test_compare_knows_tf32_from_a_trace_and_from_another_programs_tensors(webgpu, monkeypatch, tmp_path):
    lower(monkeypatch, **PROVIDERS["tf32"])
    nodes = [op("MatMul", "x w", "a"), op("MatMul", "a w", "b"), op("MatMul", "b w", "y")]
    feeds = {"x": rand(0, 32, 32)}
    model = model_of(nodes, feeds, {"w": rand(1, 32, 32)})
    right, lowered = gpuonnx.Session(model, "cpu").trace(feeds), webgpu(model).trace(feeds)
    lowered.save(tmp_path / "run")
    assert gpuonnx.compare(right, tmp_path / "run").ok
    assert gpuonnx.compare(right, dict(lowered)).ok
    alone = gpuonnx.compare(right, {**right, "y": shortened(right["b"]) @ shortened(rand(1, 32, 32))})
    assert [(parting.node, parting.wrong) for parting in alone.partings] == [("MatMul_y", "b")]


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("level", range(5))
@pytest.mark.parametrize("bits", [4, 8])
def test_matmulnbits_is_right_at_every_accuracy_level(webgpu, bits, level, dtype):
    model, feeds = cases.matmulnbits(bits, level, dtype)
    session = webgpu(model)
    diff = session.diff(feeds)
    assert diff.ok, diff
    if dtype == F32:
        assert diff.table.computed_in[0] == ("int8" if level == 4 else "float32")
        assert ("accuracy_level" in repr(diff)) == (level == 4)
    for fault in (times(1.02), in_one_row(0.01 if dtype == F32 else 0.04)):
        assert blamed(session.diff(feeds, patch={"y": fault})) == [("MatMulNBits_y", "mismatch")]


def test_int8_activations_are_a_fault_where_the_node_does_not_permit_them(webgpu):
    model, feeds = cases.matmulnbits(level=4)
    (quantized,) = webgpu(model).run(None, feeds)
    assert webgpu(cases.matmulnbits(level=1)[0]).diff(feeds, patch={"y": lambda y: quantized}).culprits


@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_the_float64_matmulnbits_is_onnxruntimes(each_reference, bits, extras):
    import onnx

    model, feeds = cases.matmulnbits(bits, level=0, extras=extras)
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    packed = weights["w"].reshape(128, -1, 1) >> np.arange(0, 8, bits) & (2**bits - 1)
    zeros = (
        weights["zeros"][..., None] >> np.arange(0, 8, bits) & (2**bits - 1)
        if extras
        else np.full(4096, 2 ** (bits - 1))
    )
    dense = (packed.reshape(128, 32, 32) - zeros.reshape(128, 32, 1)) * weights["scales"][..., None]
    want = feeds["x"] @ dense.reshape(128, -1).T + weights.get("bias", 0)
    np.testing.assert_allclose(gpuonnx.Session(model, "cpu").run(None, feeds)[0], want, atol=2e-5)


def attention(dtype, tokens, past, scale):
    shapes = {"q": (1, tokens, 256), "k": (1, tokens, 128), "v": (1, tokens, 128)}
    shapes |= {"past_key": (1, 2, past, 64), "past_value": (1, 2, past, 64)}
    feeds = {name: rand(at, *shape, scale=scale, dtype=dtype) for at, (name, shape) in enumerate(shapes.items())}
    feeds |= {"last": np.array([past + tokens - 1], np.int32), "total": np.array(past + tokens, np.int32)}
    node = op("GroupQueryAttention", " ".join(feeds), "y key value", domain=MS, num_heads=4, kv_num_heads=2)
    return model_of([node], feeds, outputs="y key value"), feeds


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(("tokens", "past", "scale"), [(1, 2000, 1), (12, 0, 1), (12, 0, 4), (1, 300, 3)])
def test_attention_is_judged_as_the_sums_of_products_that_it_is(webgpu, dtype, tokens, past, scale):
    model, feeds = attention(dtype, tokens, past, scale)
    session = webgpu(model)
    assert (diff := session.diff(feeds)).ok, diff
    assert session.diff(feeds, patch={"y": times(1.001 if dtype == F32 else 1.05)}).culprits
    assert session.diff(feeds, patch={"value": times(1.001 if dtype == F32 else 1.01)}).culprits


@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
def test_a_fused_convolution_is_judged_in_tf32_too(webgpu, monkeypatch, activation):
    def on_cpu_in_tf32(self, node, handles, activity):
        x, w = (shortened(held.value) if node.op_type != "Mul" else held.value for held in handles)
        return [HostTensor(on_onnxruntime(node.op_type, x, w, domain=node.domain, **node.attributes))]

    replace_execute(monkeypatch, on_cpu_in_tf32)
    inputs = rand(0, 1, 32, 9, 9), rand(1, 16, 32, 3, 3, scale=0.05)
    model, feeds = one_node("FusedConv", *inputs, domain=MS, activation=activation)
    session = webgpu(model)
    assert (diff := session.diff(feeds)).ok, diff
    assert diff.table.computed_in[0] == "tf32"
    assert session.diff(feeds, patch={"y": times(1.01)}).culprits


def test_a_sequential_sum_of_like_terms_is_right(webgpu):
    model, feeds = cases.matmul_of_like_terms()
    session = webgpu(model)
    diff = session.diff(feeds)
    assert diff.ok, diff
    assert diff.trace["y"][0, 0] == np.cumsum(np.full(4096, 0.1, F32))[-1]
    assert session.diff(feeds, patch={"y": times(1.001)}).culprits


@pytest.mark.parametrize("values", [[0.1], [0.3, 0.7, 1e-3], [1 / 3] * 7 + [0]])
@pytest.mark.parametrize("length", [4096, 200_000])
def test_like_terms_may_lean_in_any_long_sum(values, length):
    x = np.resize(F32(values), length)
    model, feeds = one_node("ReduceSum", x, keepdims=0)
    session = gpuonnx.Session(model)
    assert session.diff(feeds, patch={"y": lambda y: np.cumsum(x)[-1]}).ok
    assert all(session.diff(feeds, patch={"y": times(factor)}).culprits for factor in (1.001, 0.999, 1.005))


def test_a_sum_of_ones_has_nothing_to_lean():
    model, feeds = one_node("ReduceSum", np.ones(65_000, F32))
    assert gpuonnx.Session(model).diff(feeds, patch={"y": lambda y: y - 40}).culprits


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("MatMul", [rand(0, 4, 4096), rand(1, 4096, 8)]),
        ("Conv", [rand(0, 1, 512, 4, 4), rand(1, 4, 512, 3, 3, scale=0.1)]),
        ("ReduceMean", [rand(0, 1 << 18)]),
        ("ReduceSum", [rand(0, 8, 4096), ints(1)]),
        ("GlobalAveragePool", [rand(0, 1, 8, 64, 64)]),
        ("CumSum", [rand(0, 4096), np.int64(0)]),
    ],
)
@pytest.mark.parametrize("factor", [1.01, 0.99, 0.7])
def test_where_sums_are_kept_in_float32_one_percent_is_found_in_float16(kind, inputs, factor):
    model, feeds = one_node(kind, *(x.astype(F16) if x.dtype == F32 else x for x in inputs))
    session = gpuonnx.Session(model)
    assert session.diff(feeds).ok
    assert blamed(session.diff(feeds, patch={"y": times(factor)})) == [(f"{kind}_y", "mismatch")]


def test_a_users_kernel_that_is_one_percent_off_in_float16_is_found():
    @gpuonnx.kernel("", "MatMul")
    def off(ctx, a, b):
        return ctx.op("Gemm", a, b, alpha=1.01)

    model, feeds = one_node("MatMul", rand(0, 4, 4096, dtype=F16), rand(1, 4096, 8, dtype=F16))
    assert blamed(gpuonnx.Session(model, kernels=[off]).diff(feeds)) == [("MatMul_y", "mismatch")]


@pytest.mark.parametrize("dtype", [F16, ml_dtypes.bfloat16])
def test_a_users_kernel_may_keep_its_sum_in_half_precision(dtype):
    @gpuonnx.kernel("", "MatMul")
    def running(ctx, a, b):
        total = np.zeros((a.shape[0], b.shape[1]), dtype)
        for column, row in zip(ctx.read(a).T, ctx.read(b), strict=True):
            total = total + np.outer(column, row)
        return ctx.tensor(total, dtype)

    depth = 600 if dtype == F16 else 32
    model, feeds = one_node("MatMul", rand(0, 16, depth, dtype=dtype), rand(1, depth, 64, dtype=dtype))
    assert (diff := gpuonnx.Session(model, kernels=[running]).diff(feeds)).ok, diff


def test_a_users_kernel_can_say_which_kind_it_is():
    def session(kind):
        kernel = gpuonnx.kernel("com.example", "Project", reference=lambda a, b: a @ b, kind=kind)
        return gpuonnx.Session(model, kernels=[kernel(lambda ctx, a, b: ctx.op("MatMul", a, b))])

    # One row is tiny beside the others, where the general bound would hide anything.
    a = rand(0, 4, 512) * F32([[1], [1], [1], [1e-6]])
    model, feeds = one_node("Project", a, rand(1, 512, 8), domain="com.example")
    patch = {"y": lambda y: y * F32([[1], [1], [1], [1.01]])}
    assert session("sum_of_products").diff(feeds).ok
    assert session("sum_of_products").diff(feeds, patch=patch).culprits
    assert session(None).diff(feeds, patch=patch).ok
    with pytest.raises(gpuonnx.KernelError, match="sum_of_products"):
        session("matmul")


def test_an_exact_kernel_gets_no_rounding():
    copy = gpuonnx.elementwise_kernel("com.example", "Copy", "x", reference=lambda x: x, kind="exact")
    model, feeds = one_node("Copy", rand(0, 9), domain="com.example")
    session = gpuonnx.Session(model, kernels=[copy])
    assert session.diff(feeds).ok
    assert session.diff(feeds, patch={"y": lambda y: np.nextafter(y, F32(9))}).culprits


def test_the_table_names_each_nodes_arithmetic():
    nodes = [op("Cast", "x", "h", to=TensorProto.FLOAT16), op("Neg", "h", "n"), op("Neg", "i", "y")]
    feeds = {"x": rand(0, 4), "i": ints(3)}
    diff = gpuonnx.Session(model_of([*nodes, op("Abs", "x", "a")], feeds, outputs="n y a"), on_cpu=["Abs"]).diff(feeds)
    assert diff.table.computed_in.tolist() == ["float16", "float16", "int64", ""]
    assert "Lower precision" not in repr(diff)


def test_tf32_that_rounds_folded_weights_is_no_fault_where_a_relu_lets_few_values_through(monkeypatch, webgpu):
    lower(monkeypatch, **PROVIDERS["tf32"])
    nodes = [op("MatMul", "x w", "p"), op("Mul", "p scale", "s"), op("Add", "s bias", "a"), op("Relu", "a", "r")]
    feeds = {"x": rand(0, 16384, 64), "rest": rand(1, 16384, 16)}
    weights = {"w": rand(2, 64, 16) / 8, "scale": 1 + rand(3, 16) / 8, "bias": np.full(16, -2, np.float32)}

    def folded(self, given, optimization=None):
        product = shortened(given["x"]) @ shortened(weights["w"] * weights["scale"])
        return [np.maximum(product + weights["bias"], 0) + given["rest"]]

    monkeypatch.setattr(OrtProvider, "run_original", folded)
    diff = webgpu(model_of([*nodes, op("Add", "r rest", "y")], feeds, weights)).diff(feeds)
    assert diff.ok, diff
