"""Writes a Llama with random 4-bit weights, laid out as onnxruntime-genai's builder does. It needs numpy and onnx.

    python benchmarks/random_llama.py 7b FOLDER

Each weight goes straight to the external data file, so the memory needed is that of the largest one.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK = 32
ALIGNMENT = 4096


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    intermediate: int
    vocabulary: int
    context: int = 4096

    @property
    def head(self) -> int:
        return self.hidden // self.heads


SIZES = {
    "tiny": Size(2, 64, 4, 2, 128, 256),
    "3m": Size(4, 256, 4, 2, 512, 1024),
    "135m": Size(30, 576, 9, 3, 1536, 49152),
    "1b": Size(22, 2048, 32, 4, 5632, 32000),
    "3b": Size(26, 3200, 25, 25, 8640, 32000),
    "7b": Size(32, 4096, 32, 32, 11008, 32000),
}


def parse_size(text: str) -> Size:
    """One of SIZES, or layers,hidden,heads,kv_heads,intermediate,vocabulary."""
    return SIZES.get(text.lower()) or Size(*map(int, text.split(",")))


class Builder:
    def __init__(self, size: Size, data: BinaryIO, dtype: type, seed: int) -> None:
        self.size, self.data, self.dtype, self.random = size, data, dtype, np.random.default_rng(seed)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def weight(self, name: str, array: np.ndarray) -> str:
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, data_type=kind, dims=array.shape, data_location=TensorProto.EXTERNAL)
        self.data.write(bytes(-self.data.tell() % ALIGNMENT))
        for key, value in {
            "location": Path(self.data.name).name,
            "offset": self.data.tell(),
            "length": array.nbytes,
        }.items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(array.data)
        self.weights.append(tensor)
        return name

    def node(self, name: str, kind: str, inputs: list[str], outputs: list[str] | None = None, **attributes) -> str:
        outputs = outputs or [f"{name}/output"]
        self.nodes.append(helper.make_node(kind, inputs, outputs, name, **attributes))
        return outputs[0]

    def linear(self, name: str, x: str, k: int, n: int, output: str = "") -> str:
        """Its scales keep the activations near 1, and their signs cancel the mean of the 4-bit values."""
        blocks = -(-k // BLOCK)
        packed = np.frombuffer(self.random.bytes(n * blocks * BLOCK // 2), np.uint8).reshape(n, blocks, BLOCK // 2)
        scales = self.random.uniform(0.5, 1.5, n * blocks) * self.random.choice([-1, 1], n * blocks) / (4.8 * k**0.5)
        inputs = [x, self.weight(f"{name}.q4", packed), self.weight(f"{name}.scales", scales.astype(self.dtype))]
        attributes = {"K": k, "N": n, "bits": 4, "block_size": BLOCK, "domain": "com.microsoft"}
        return self.node(name, "MatMulNBits", inputs, [output] if output else None, **attributes)

    def norm(self, name: str, residual: str, update: str, is_last: bool = False) -> tuple[str, str]:
        """The normalized sum, and the sum."""
        scale = self.weight(f"{name}.scale", self.random.uniform(0.8, 1.2, self.size.hidden).astype(self.dtype))
        if not update:
            return self.node(name, "SimplifiedLayerNormalization", [residual, scale], epsilon=1e-5, axis=-1), residual
        outputs = [f"{name}/output", *([] if is_last else ["", "", f"{name}/sum"])]
        kind = "SkipSimplifiedLayerNormalization"
        return self.node(name, kind, [residual, update, scale], outputs, epsilon=1e-5, domain="com.microsoft"), outputs[
            -1
        ]

    def layer(self, at: int, residual: str, update: str, lengths: list[str]) -> tuple[str, str]:
        size, name = self.size, f"/layers.{at}"
        x, residual = self.norm(f"{name}/input_norm", residual, update)
        qkv = self.linear(f"{name}/attn/qkv", x, size.hidden, (size.heads + 2 * size.kv_heads) * size.head)
        x = self.node(
            f"{name}/attn/attention",
            "GroupQueryAttention",
            [qkv, "", "", f"past_key_values.{at}.key", f"past_key_values.{at}.value", *lengths, "cos", "sin"],
            [f"{name}/attn/attention/output", f"present.{at}.key", f"present.{at}.value"],
            num_heads=size.heads,
            kv_num_heads=size.kv_heads,
            do_rotary=1,
            domain="com.microsoft",
        )
        x, residual = self.norm(
            f"{name}/post_norm", residual, self.linear(f"{name}/attn/out", x, size.hidden, size.hidden)
        )
        gate, up = (self.linear(f"{name}/mlp/{part}", x, size.hidden, size.intermediate) for part in ("gate", "up"))
        silu = self.node(f"{name}/mlp/silu", "Mul", [gate, self.node(f"{name}/mlp/sigmoid", "Sigmoid", [gate])])
        x = self.node(f"{name}/mlp/product", "Mul", [silu, up])
        return residual, self.linear(f"{name}/mlp/down", x, size.intermediate, size.hidden)

    def lengths(self) -> list[str]:
        """GroupQueryAttention's seqlens_k and total_sequence_length, from the mask."""
        self.weights += [
            numpy_helper.from_array(np.array(value, np.int64), name) for name, value in [("1", 1), ("[1]", [1])]
        ]
        last = self.node(
            "/mask/last", "Sub", [self.node("/mask/sum", "ReduceSum", ["attention_mask", "[1]"], keepdims=0), "1"]
        )
        total = self.node("/mask/total", "Gather", [self.node("/mask/shape", "Shape", ["attention_mask"]), "1"])
        return [self.node(f"{each}/cast", "Cast", [each], to=TensorProto.INT32) for each in (last, total)]

    def graph(self) -> onnx.GraphProto:
        size, declare = self.size, helper.make_tensor_value_info
        angles = np.outer(np.arange(size.context), 1e4 ** -np.linspace(0, 1, size.head // 2, endpoint=False))
        self.weight("cos", np.cos(angles).astype(self.dtype))
        self.weight("sin", np.sin(angles).astype(self.dtype))
        table = self.random.standard_normal((size.vocabulary, size.hidden), np.float32).astype(self.dtype)
        lengths, update = self.lengths(), ""
        residual = self.node("/embed", "Gather", [self.weight("embeddings", table), "input_ids"])
        for at in range(size.layers):
            residual, update = self.layer(at, residual, update, lengths)
        x, _ = self.norm("/final_norm", residual, update, is_last=True)
        self.linear("/lm_head", x, size.hidden, size.vocabulary, "logits")

        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        parts = [f"{at}.{part}" for at in range(size.layers) for part in ("key", "value")]
        inputs = [
            declare("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
            declare("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        ]
        outputs = [declare("logits", kind, ["batch_size", "sequence_length", size.vocabulary])]
        for values, prefix, length in ((inputs, "past_key_values", "past"), (outputs, "present", "total")):
            shape = ["batch_size", size.kv_heads, f"{length}_sequence_length", size.head]
            values += [declare(f"{prefix}.{part}", kind, shape) for part in parts]
        return helper.make_graph(self.nodes, "llama", inputs, outputs, self.weights)


def write_llama(folder: Path, size: Size, dtype: type = np.float16, seed: int = 0) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.onnx.data").open("wb") as data:
        graph = Builder(size, data, dtype, seed).graph()
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    path = folder / "model.onnx"
    path.write_bytes(helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString())
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "size", type=parse_size, help=f"{', '.join(SIZES)}; or layers,hidden,heads,kv_heads,mlp,vocabulary"
    )
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    print(write_llama(options.folder, options.size))
