"""The Gelu family, and the activations that are fused into products."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpuonnx.graph.attributes.fused_products import activation_parameters
from gpuonnx.graph.attributes.shapes import require_one_of, share
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array
from gpuonnx.providers.cpu.ops.contrib.float64 import contrib


def logistic(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x < 0, small, 1) / (1 + small))


def gelu(x: Array) -> Array:
    tails = np.fromiter(map(math.erfc, (x / -math.sqrt(2)).ravel().tolist()), np.float64, x.size)
    return np.asarray(x * tails.reshape(x.shape) / 2)


def gelu_by_tanh(x: Array) -> Array:
    return np.asarray(x * logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))


_FUSED: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "Clip": np.clip,
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": logistic,
    "Tanh": np.tanh,
}


def activated(x: Array, activation: str, parameters: Sequence[float]) -> Array:
    values = activation_parameters(activation, parameters).values()
    return np.asarray(_FUSED[activation](x, *values))


def with_bias(x: Array, bias: Array | None) -> Array:
    require_one_of("bias", bias, x.shape[-1:])
    return x if bias is None else x + bias


def _bias_split_gelu(node: Node, x: Array, bias: Array) -> Array:
    share("a row of X", bias.size, "the number of halves", 2)
    left, right = np.split(with_bias(x, bias), 2, -1)
    return np.asarray(left * gelu(right))


def _bias_add(node: Node, x: Array, bias: Array, skip: Array) -> Array:
    require_one_of("skip", skip, x.shape)
    return np.asarray(with_bias(x, bias) + skip)


CORRECTIONS = contrib(
    BiasAdd=_bias_add,
    BiasGelu=lambda node, x, bias: gelu(with_bias(x, bias)),
    BiasSplitGelu=_bias_split_gelu,
    FastGelu=lambda node, x, bias=None: gelu_by_tanh(with_bias(x, bias)),
    Gelu=lambda node, x: gelu(x),
    QuickGelu=lambda node, x, alpha=1.702: x * logistic(np.float32(alpha) * x),
)
