"""Small graphs on which a verdict is easy to get wrong.

Each function returns a model and its feeds, or a list of feeds to run in that order. Everything is seeded.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.graphs import ints, op, rand

F16, F32, I32, I64 = np.float16, np.float32, np.int32, np.int64
MS = "com.microsoft"


def info(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def build(nodes, feeds, consts, outputs, opset=21, dims=None, between=()):
    """`outputs` maps names to (dtype, shape); `dims` gives symbolic shapes for some inputs."""
    first = feeds[0] if isinstance(feeds, list) else feeds
    inputs = [info(name, a.dtype, (dims or {}).get(name, a.shape)) for name, a in first.items()]
    weights = [numpy_helper.from_array(np.asarray(a), name) for name, a in consts.items()]
    results = [info(name, *kind) for name, kind in outputs.items()]
    graph = helper.make_graph(nodes, "case", inputs, results, weights, value_info=between)
    imports = [helper.make_opsetid("", opset)] + [helper.make_opsetid(MS, 1)] * any(n.domain == MS for n in nodes)
    model = helper.make_model(graph, ir_version=10, opset_imports=imports)
    onnx.checker.check_model(model)
    return model, feeds


def matmulnbits(bits=8, level=4, dtype=F32, rows=8, extras=False):
    """An accuracy_level of 4 lets each provider round the activations to int8 in its own way."""
    k, n, random = 1024, 128, np.random.default_rng(9)
    consts = {"w": random.integers(0, 256, (n, k // 32, 4 * bits), np.uint8)}
    consts["scales"] = ((np.abs(rand(10, n, k // 32, scale=1e-4)) + 3e-4) * 2 ** (8 - bits)).astype(dtype)
    if extras:
        consts |= {
            "zeros": random.integers(0, 256, (n, k // 32 * bits // 8), np.uint8),
            "bias": rand(12, n, dtype=dtype),
        }
    inputs = "x w scales zeros - bias" if extras else "x w scales"
    node = op("MatMulNBits", inputs, "y", domain=MS, K=k, N=n, bits=bits, block_size=32, accuracy_level=level)
    return build([node], {"x": rand(11, rows, k, dtype=dtype)}, consts, {"y": (dtype, [rows, n])})


def gqa_growing_cache_between_nodes():
    """A growing cache that is an inner tensor, with past and present annotated alike, so the planner aliases them."""
    nodes = [
        op("Mul", "past_key gain", "old_key"),
        op("Mul", "past_value gain", "old_value"),
        op(
            "GroupQueryAttention",
            "q k v old_key old_value seqlens_k total_sequence_length",
            "y new_key new_value",
            domain=MS,
            num_heads=4,
            kv_num_heads=2,
        ),
        op("Div", "new_key gain", "present_key"),
        op("Div", "new_value gain", "present_value"),
    ]
    feeds = {"q": rand(1, 1, 1, 64), "k": rand(2, 1, 1, 32), "v": rand(3, 1, 1, 32)}
    feeds |= {"past_key": rand(4, 1, 2, 5, 16), "past_value": rand(5, 1, 2, 5, 16)}
    feeds |= {"seqlens_k": np.array([5], I32), "total_sequence_length": np.array(6, I32)}
    cache, grown = [1, 2, "cache", 16], (F32, [1, 2, None, 16])
    between = [info(name, F32, cache) for name in ("new_key", "new_value")]
    outputs = {"y": (F32, [1, 1, 64]), "present_key": grown, "present_value": grown}
    return build(
        nodes,
        feeds,
        {"gain": np.array(0.5, F32)},
        outputs,
        dims={"past_key": cache, "past_value": cache},
        between=between,
    )


def topk_near_ties_before_gridsample():
    """float16 scores so close that rounding reorders the chosen proposals, which then steer a GridSample."""
    nodes = [
        op("MatMul", "features head", "raw"),
        op("Add", "raw prior", "logits"),
        op("ReduceMax", "logits last", "scores", keepdims=0),
        op("TopK", "scores k", "best chosen", axis=0),
        op("Gather", "anchors chosen", "points"),
        op("Reshape", "points grid_shape", "grid"),
        op("GridSample", "image grid", "y", mode="bilinear"),
    ]
    anchors = np.random.default_rng(30).uniform(-0.9, 0.9, (600, 2)).astype(F16)
    consts = {
        "head": rand(31, 256, 8, scale=0.02, dtype=F16),
        "prior": np.full(8, -2, F16),
        "last": ints(1),
        "k": ints(100),
    }
    consts |= {"anchors": anchors, "grid_shape": ints(1, 100, 1, 2)}
    feeds = {"features": rand(32, 600, 256, dtype=F16), "image": rand(33, 1, 4, 20, 20, dtype=F16)}
    return build(nodes, feeds, consts, {"y": (F16, [1, 4, 100, 1])}, opset=18)


def conv_empty_batch_then_data():
    """One session is given an empty batch first, then batches of other sizes."""
    nodes = [op("Conv", "x w b", "features", pads=[1, 1, 1, 1]), op("Relu", "features", "y")]
    feeds = [{"x": rand(42 + i, *shape)} for i, shape in enumerate([(0, 4, 7, 7), (2, 4, 7, 7), (1, 4, 12, 5)])]
    consts = {"w": rand(45, 6, 4, 3, 3, scale=0.2), "b": rand(46, 6)}
    return build(nodes, feeds, consts, {"y": (F32, ["n", 6, "h", "w"])}, dims={"x": ["n", 4, "h", "w"]})


def log_of_sigmoid_fp16():
    """A sigmoid that is within its bound but gives 0 for 6e-6, so that its logarithm is -inf and not -12."""
    nodes = [op("Sigmoid", "x", "p"), op("Log", "p", "y")]
    return build(nodes, {"x": np.array([-12, 0, 3], F16)}, {}, {"y": (F16, [3])})


def tanh_over_its_argument():
    """An absolute error of 1e-5 in Tanh, divided by 1e-7."""
    nodes = [op("Tanh", "x", "t"), op("Div", "t x", "y")]
    return build(nodes, {"x": rand(60, 8, 64, scale=1e-7)}, {}, {"y": (F32, [8, 64])})


def matmul_of_like_terms():
    """A plain left-to-right float32 sum of 4,096 equal terms, whose roundings all lean one way."""
    return build(
        [op("MatMul", "x w", "y")],
        {"x": np.ones((2, 4096), F32)},
        {"w": np.full((4096, 4), 0.1, F32)},
        {"y": (F32, [2, 4])},
    )


def no_detections():
    """Nothing passes the threshold, so the Relu sees only an empty tensor."""
    nodes = [op("Greater", "x threshold", "keep"), op("Compress", "x keep", "kept"), op("Relu", "kept", "y")]
    return build(nodes, {"x": rand(61, 8)}, {"threshold": np.array(10, F32)}, {"y": (F32, ["n"])})


def fault_behind_a_sample_rate():
    """ONNX Runtime's WebGPU provider gets the branch for 16 kHz wrong. Try it with generated inputs too."""

    def branch(kind, name):
        return helper.make_graph([op(kind, "loud", name, axes=[1])], name, [], [info(name, F32, [4, 1])])

    nodes = [
        op("Equal", "rate wanted", "is_wanted"),
        op("Mul", "x gain", "loud"),
        op(
            "If",
            "is_wanted",
            "y",
            then_branch=branch("ReduceLogSumExp", "soft"),
            else_branch=branch("ReduceMax", "hard"),
        ),
    ]
    feeds = {"x": rand(62, 4, 64), "rate": np.array(8000, I64)}
    return build(
        nodes, feeds, {"wanted": np.array(16000, I64), "gain": np.array(100, F32)}, {"y": (F32, [4, 1])}, opset=13
    )


def graph_capture_replay():
    """A static encoder block run three times on new inputs; give the provider the option enableGraphCapture=1."""
    nodes = [
        op("MatMul", "x wq", "q"),
        op("Transpose", "x", "keys", perm=[0, 2, 1]),
        op("MatMul", "q keys", "scores"),
        op("Softmax", "scores", "weights", axis=-1),
        op("MatMul", "weights x", "mixed"),
        op("Add", "mixed x", "residual"),
        op("LayerNormalization", "residual gamma", "y"),
    ]
    consts = {"wq": rand(37, 32, 32, scale=0.05), "gamma": rand(38, 32, scale=0.1) + 1}
    return build(nodes, [{"x": rand(39 + i, 1, 12, 32)} for i in range(3)], consts, {"y": (F32, [1, 12, 32])})
