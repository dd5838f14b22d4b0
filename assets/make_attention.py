"""Writes attention.onnx, the demo's model: one transformer layer with seeded random weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, TOKENS, WIDTH, HEADS = 100, 30, 32, 4


class Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.random = np.random.RandomState(0)  # its stream is the same in every numpy release

    def node(self, name: str, *inputs: str, **attributes: object) -> str:
        """`name` ends in the op type, as exporters write it."""
        op_type, output = name.rsplit("/")[-1], f"{name}_output"
        self.nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def constant(self, name: str, values: object, dtype: type = np.float32) -> str:
        self.weights.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def weight(self, name: str, *shape: int, scale: float) -> str:
        return self.constant(name, self.random.standard_normal(shape) * scale)

    def linear(self, scope: str, x: str, inputs: int, outputs: int) -> str:
        weight = self.weight(f"{scope}/weight", inputs, outputs, scale=inputs**-0.5)
        bias = self.weight(f"{scope}/bias", outputs, scale=0.1)
        return self.node(f"{scope}/Add", self.node(f"{scope}/MatMul", x, weight), bias)

    def heads(self, scope: str, x: str, perm: list[int]) -> str:
        shape = self.constant(f"{scope}/shape", [0, 0, HEADS, -1], np.int64)
        split = self.node(f"{scope}/Reshape", self.linear(scope, x, WIDTH, WIDTH), shape)
        return self.node(f"{scope}/Transpose", split, perm=perm)

    def attention(self, x: str) -> str:
        query = self.heads("/attention/query", x, [0, 2, 1, 3])
        key = self.heads("/attention/key", x, [0, 2, 3, 1])
        value = self.heads("/attention/value", x, [0, 2, 1, 3])
        scores = self.node("/attention/scores/MatMul", query, key)
        scale = self.constant("/attention/scale", (WIDTH // HEADS) ** -0.5)
        weights = self.node("/attention/Softmax", self.node("/attention/scores/Mul", scores, scale), axis=-1)
        mixed = self.node("/attention/mix/MatMul", weights, value)
        mixed = self.node("/attention/mix/Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = self.node("/attention/mix/Reshape", mixed, self.constant("/attention/shape", [0, 0, -1], np.int64))
        return self.node("/attention/Add", x, self.linear("/attention/output", mixed, WIDTH, WIDTH))

    def feed_forward(self, x: str) -> str:
        hidden = self.node("/feed_forward/Relu", self.linear("/feed_forward/up", x, WIDTH, 2 * WIDTH))
        return self.node("/feed_forward/Add", x, self.linear("/feed_forward/down", hidden, 2 * WIDTH, WIDTH))


def attention_model() -> onnx.ModelProto:
    build = Builder()
    x = build.node("/embedding/Gather", build.weight("/embedding/table", VOCABULARY, WIDTH, scale=1), "tokens")
    build.feed_forward(build.attention(x))
    build.nodes[-1].output[0] = "hidden"
    tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, ["batch", TOKENS])
    hidden = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, ["batch", TOKENS, WIDTH])
    graph = helper.make_graph(build.nodes, "attention", [tokens], [hidden], build.weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model, full_check=True)
    return model


if __name__ == "__main__":
    onnx.save(attention_model(), Path(__file__).with_name("attention.onnx"))
