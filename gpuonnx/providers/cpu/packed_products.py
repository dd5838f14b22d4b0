"""Large 4-bit MatMulNBits nodes on onnxruntime, which is several times as fast as numpy once it has packed the weights.

A diff multiplies by each matrix at least three times, and a decoding does that at every step.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np
import psutil

from gpuonnx.graph.attributes.matmul_nbits import BIAS, checked_packing, has_plain_layout
from gpuonnx.graph.extract import sub_model
from gpuonnx.graph.io.read_only import is_fixed, release_pages
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, Declared, Value, as_float32
from gpuonnx.providers.cpu.engines import Runner, cpu_session

_MIN_BYTES = 128 << 10
_MAX_BYTES, _MEMORY_SHARE = 4 << 30, 0.125  # of all the copies; the first matrices to come stay
_MAX_BLOCK = 256  # beyond it, onnxruntime dequantizes the whole matrix at each run


class PackedProducts:
    def __init__(self, ort: ModuleType) -> None:
        self._ort, self._lock = ort, threading.Lock()
        self._room = min(_MAX_BYTES, _MEMORY_SHARE * psutil.virtual_memory().available)
        self._matrices: dict[Hashable, _Matrix] = {}

    def run(self, node: Node, inputs: Sequence[Value]) -> list[Value] | None:
        """None if the node is left to numpy. Its accuracy_level must be 0."""
        given: list[Value] = [*inputs, *[None] * BIAS]
        x, weights, scales, zeros, groups, bias = given[: BIAS + 1]
        if not (has_plain_layout(node) and isinstance(weights, np.ndarray) and weights.nbytes >= _MIN_BYTES):
            return None
        packing = checked_packing(node.attributes, inputs)
        is_usual = packing.bits == 4 and packing.block <= _MAX_BLOCK and groups is None and len(inputs) <= BIAS + 1
        has_one_type = all(each is None or each.dtype == x.dtype for each in (scales, bias)) and x.itemsize <= 4
        if not (is_usual and has_one_type and x.size and is_fixed(weights)) or getattr(zeros, "itemsize", 1) > 1:
            return None
        key = weights.ctypes.data, packing, zeros is None
        with self._lock:
            if key not in self._matrices:
                if weights.nbytes > self._room:
                    return None
                self._room -= weights.nbytes
                self._matrices[key] = _Matrix(weights.reshape(packing.columns, packing.blocks, -1))
        feeds = {"x": as_float32(x).reshape(-1, packing.depth)}
        feeds["scales"] = as_float32(scales).reshape(packing.columns, -1)
        feeds |= {} if zeros is None else {"zeros": zeros.reshape(packing.columns, -1)}
        y = self._matrices[key].runner(self._ort, node, feeds)(feeds)[0].reshape(*x.shape[:-1], -1)
        release_pages(weights)  # or a mapped matrix would be in memory twice
        return [np.asarray(y if bias is None else y + bias.reshape(-1), x.dtype)]


class _Matrix:
    """It holds the weights, so that no other array gets their address."""

    def __init__(self, weights: Array) -> None:
        self._weights, self._lock = weights, threading.Lock()
        self._runner: Runner | None = None

    def runner(self, ort: ModuleType, node: Node, feeds: dict[str, Array]) -> Runner:
        with self._lock:
            if self._runner is None:
                alone = replace(node, inputs=("x", "weights", *list(feeds)[1:]), outputs=("y",))
                rows, weights = {"x": Declared("x", feeds["x"].dtype, None)}, {"weights": self._weights}
                model = sub_model([alone], feeds | weights, weights, ["y"], rows, external=weights)
                self._runner = cpu_session(ort, model, weights=weights)
            return self._runner
