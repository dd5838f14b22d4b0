"""Finds the outputs that say nothing about a model, since any broken model gives the same."""

from collections.abc import Mapping

import numpy as np

from gpuonnx.graph.values import Value, is_float


class BlankOutputs:
    """Takes the original model's outputs, one sample at a time."""

    def __init__(self) -> None:
        self._names: dict[str, None] = {}
        self._filled: set[str] = set()
        self._telling: set[str] = set()

    def add(self, outputs: Mapping[str, Value]) -> None:
        for name, value in outputs.items():
            self._names[name] = None
            if not isinstance(value, np.ndarray) or value.size:
                self._filled.add(name)
                if not (is_float(value) and np.isnan(value).all()):
                    self._telling.add(name)

    @property
    def names(self) -> list[str]:
        """Those that were only ever NaN. Empty ones count if no output held a value: an unused cache is normal."""
        return [
            name for name in self._names if name not in self._telling and (name in self._filled or not self._telling)
        ]
