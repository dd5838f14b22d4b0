"""Which of the candidate's tensors stand for which of the reference's, and how a value gets from one to the other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gpuonnx.analysis.numerics.metrics import is_numeric, widened
from gpuonnx.analysis.two_models.model_run import ModelRun
from gpuonnx.graph.quantization import integer_form, is_dequantize, is_quantize
from gpuonnx.graph.values import Value, is_float, saturated
from gpuonnx.runtime.record import NodeRecord

Basis = Literal["input", "output", "name", "metadata", "value"]


@dataclass(frozen=True)
class RoundTrip:
    """The steps that quantize a tensor and dequantize it again."""

    source: str
    steps: Sequence[NodeRecord]


@dataclass
class Counterparts:
    """All keys are the candidate's tensors."""

    copies: Mapping[str, RoundTrip]  # the dequantized copies of other tensors
    integers: Mapping[str, tuple[str, float, int]]  # those that exist only quantized: float name, scale, zero point
    pairs: dict[str, str] = field(default_factory=dict)  # the reference's tensor; no key is a copy
    bases: dict[str, Basis] = field(default_factory=dict)

    @classmethod
    def of(cls, reference: ModelRun, candidate: ModelRun) -> "Counterparts":
        """No pairs yet. A quantized tensor that the reference has too is a tensor like any other."""
        weights, copies, integers = candidate.record.graph.weights, {}, {}
        for name in candidate.data:
            step = candidate.producers[name]
            source = step.node.inputs[0] if is_dequantize(step.node) else ""
            first = candidate.producers.get(source)
            if (form := integer_form(name, weights)) and not is_quantize(step.node) and name not in reference.producers:
                integers[name] = form
            elif source in integers:
                copies[name] = RoundTrip(source, [step])
            elif first and is_quantize(first.node) and source not in reference.producers:
                settings = filter(None, [*first.node.inputs[1:], *step.node.inputs[1:]])
                if candidate.constants.issuperset(settings):
                    before = copies.get(first.node.inputs[0], RoundTrip(first.node.inputs[0], []))
                    copies[name] = RoundTrip(before.source, [*before.steps, first, step])
        return cls(copies, integers)

    def original(self, name: str) -> str:
        return self.copies[name].source if name in self.copies else name

    def add(self, name: str, other: str, basis: Basis) -> None:
        self.pairs[self.original(name)], self.bases[self.original(name)] = other, basis

    def remove(self, name: str) -> None:
        del self.pairs[name], self.bases[name]

    def dequantized(self, name: str, value: Value) -> Value:
        if name not in self.integers or not is_numeric(value):
            return value
        _, scale, zero = self.integers[name]
        return np.asarray((value.astype(np.float32) - zero) * np.float32(scale))

    def quantized(self, name: str, value: Value, like: Value) -> Value:
        """The reference's value as the candidate's tensor `name` holds it, which is `like`."""
        if name in self.integers and is_float(value) and like.dtype.kind in "iu":
            _, scale, zero = self.integers[name]
            limits = np.iinfo(like.dtype)
            value = np.asarray(np.clip(np.rint(widened(value) / scale) + zero, limits.min, limits.max), like.dtype)
        return converted(value, like)


def converted(value: Value, like: Value) -> Value:
    """In the other's type, and in its shape if they have the same size."""
    if isinstance(value, list) and isinstance(like, list) and len(value) == len(like):
        return list(map(converted, value, like))
    if not (is_numeric(value) and is_numeric(like)):
        return value
    if value.dtype != like.dtype and is_float(value) == is_float(like):
        value = saturated(value, like.dtype) if is_float(like) else value.astype(like.dtype)
    return value.reshape(like.shape) if value.shape != like.shape and value.size == like.size else value


def are_alike(a: Value, b: Value) -> bool:
    """Whether they can be the same tensor of two models."""
    if is_numeric(a) and is_numeric(b):
        return bool(a.size == b.size and is_float(a) == is_float(b))
    return type(a) is type(b) and np.shape(a) == np.shape(b) if isinstance(a, np.ndarray) else type(a) is type(b)
