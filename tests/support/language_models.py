"""Small random models that are built as onnxruntime-genai builds real ones."""

import numpy as np

from tests.support.graphs import ints, model_of, op, rand

MS = "com.microsoft"
HEADS, KV_HEADS, HEAD_SIZE, HIDDEN, INNER, VOCABULARY, EXPERTS = 4, 2, 16, 64, 96, 100, 4


def random_bytes(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def rotary_tables(rows, width, dtype):
    angles = np.arange(rows)[:, None] * 100.0 ** (-np.arange(0, width, 2) / width)
    return [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]


def decoder(dtype=np.float16, experts=None, lengths=(6,), past=0):
    """One layer in 4 bits, and its feeds. `experts` is "MoE" or "QMoE", for a mixture in place of the plain MLP."""
    weights = {"one": ints(1), "second": np.int64(1), "rows": ints(-1, EXPERTS)}
    weights |= dict(zip(["cos", "sin"], rotary_tables(64, HEAD_SIZE, dtype), strict=True))

    def packed(name, *shape):
        seed = len(weights)
        weights[name] = random_bytes(seed, *shape[:-1], shape[-1] // 2)
        scales = rand(seed, *shape[:-1], shape[-1] // 32, scale=0.2) + 1
        weights[f"{name}_scales"] = (scales * shape[-1] ** -0.5 / 4).astype(dtype)
        return f"{name} {name}_scales"

    def product(x, y, depth, columns):
        reads = packed(f"{y}_weights", columns, depth)
        weights[f"{y}_weights"] = weights[f"{y}_weights"].reshape(columns, -1, 16)
        return op("MatMulNBits", f"{x} {reads}", y, domain=MS, K=depth, N=columns, bits=4, block_size=32)

    def floats(name, *shape, scale, mean=0):
        weights[name] = (rand(len(weights), *shape, scale=scale) + mean).astype(dtype)
        return name

    gamma = floats("gamma", HIDDEN, scale=0.2, mean=1)
    nodes = [
        op("ReduceSum", "attention_mask one", "lengths", keepdims=0),
        op("Sub", "lengths one", "last"),
        op("Cast", "last", "seqlens_k", to=6),
        op("Shape", "attention_mask", "shape"),
        op("Gather", "shape second", "length"),
        op("Cast", "length", "total", to=6),
        op(
            "GatherBlockQuantized",
            packed("table", VOCABULARY, HIDDEN).replace(" ", " input_ids "),
            "x",
            domain=MS,
            block_size=32,
        ),
        op("SimplifiedLayerNormalization", f"x {gamma}", "normed"),
        product("normed", "qkv", HIDDEN, (HEADS + 2 * KV_HEADS) * HEAD_SIZE),
        op(
            "GroupQueryAttention",
            "qkv - - past_key past_value seqlens_k total cos sin",
            "attended present_key present_value",
            domain=MS,
            num_heads=HEADS,
            kv_num_heads=KV_HEADS,
            do_rotary=1,
        ),
        product("attended", "mixed", HIDDEN, HIDDEN),
        op("SkipSimplifiedLayerNormalization", f"x mixed {gamma}", "hidden - - residual", domain=MS, epsilon=1e-5),
    ]
    if experts:
        shapes = {"up": (EXPERTS, 2 * INNER, HIDDEN), "down": (EXPERTS, HIDDEN, INNER)}
        options = {"k": 2, "normalize_routing_weights": 1, "activation_type": "swiglu", "swiglu_fusion": 1}
        if experts == "QMoE":
            layers, options["block_size"] = [packed(name, *shape) for name, shape in shapes.items()], 32
        else:
            layers = [floats(name, *shape, scale=shape[-1] ** -0.5) for name, shape in shapes.items()]
        nodes += [
            product("hidden", "scores", HIDDEN, EXPERTS),
            op("Reshape", "scores rows", "router"),
            op(experts, f"hidden router {' - '.join(layers)}", "update", domain=MS, **options),
        ]
    else:
        nodes += [
            product("hidden", "gate", HIDDEN, INNER),
            op("QuickGelu", "gate", "inner", domain=MS, alpha=1.0),
            product("inner", "update", INNER, HIDDEN),
        ]
    nodes += [
        op("SkipSimplifiedLayerNormalization", f"residual update {gamma}", "final", domain=MS, epsilon=1e-5),
        product("final", "logits", HIDDEN, VOCABULARY),
    ]
    mask = (np.arange(max(lengths)) < np.reshape(lengths, (-1, 1))).astype(np.int64)
    feeds = {
        "input_ids": np.random.default_rng(0).integers(0, VOCABULARY, (len(mask), max(lengths) - past)),
        "attention_mask": mask,
        "past_key": rand(1, len(mask), KV_HEADS, past, HEAD_SIZE, dtype=dtype),
        "past_value": rand(2, len(mask), KV_HEADS, past, HEAD_SIZE, dtype=dtype),
    }
    return model_of(nodes, feeds, weights, outputs="logits present_key present_value"), feeds
