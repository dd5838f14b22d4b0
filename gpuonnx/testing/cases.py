"""The cases that a kernel is checked on, and the simpler cases that a failing one shrinks to."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.graph.values import FLOATS, Array, DType

# Empty, odd, and on either side of the usual sizes of vectors, tiles and workgroups.
_AWKWARD = (0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 32, 33, 63, 64, 65, 128, 129, 255, 256, 257, 1025)
_PLAIN = (3, 5, 2, 7, 4, 6)  # unequal, so that axes cannot be mixed up unnoticed
_MIXTURES = 12
_LARGEST_MIXTURE = 20_000


@dataclass(frozen=True)
class KernelCase:
    sizes: Mapping[str, int]
    special: float | None = None  # a value to plant
    target: int = 0  # in which input
    places: slice | None = None  # at which flat indices; by default every third


@dataclass(frozen=True)
class Space:
    """`inputs` turns named sizes into each input's shape, or its values."""

    inputs: Callable[..., Sequence[Any]]
    names: Sequence[str]
    dtype: DType
    specials: Sequence[float]
    seed: int

    def cases(self) -> Iterator[KernelCase]:
        plain = {name: _PLAIN[at % len(_PLAIN)] for at, name in enumerate(self.names)}
        yield KernelCase(plain)
        for name in self.names:
            yield from (KernelCase(plain | {name: size}) for size in _AWKWARD if size != plain[name])
        random = np.random.default_rng(self.seed)
        for _ in range(_MIXTURES if len(self.names) > 1 else 0):
            sizes = {name: int(random.choice(_AWKWARD[1:])) for name in self.names}
            while math.prod(sizes.values()) > _LARGEST_MIXTURE:
                largest = max(sizes, key=sizes.__getitem__)
                sizes[largest] = sizes[largest] // 2 + 1 if sizes[largest] > 2 else 1
            yield KernelCase(sizes)
        for target, given in enumerate(self._given(plain)):
            if isinstance(given, tuple):
                yield from (KernelCase(plain, special, target) for special in self.specials)

    def simpler(self, case: KernelCase) -> Iterator[KernelCase]:
        """The cases that this one can shrink to, simplest first."""
        if case.special is not None:
            yield KernelCase(case.sizes)
        for name, size in case.sizes.items():
            nearer = [size - (size >> halvings) for halvings in range(1, size.bit_length())]
            smaller = sorted(other for other in {*_AWKWARD, *nearer} if 0 < other < size)
            yield from (replace(case, sizes={**case.sizes, name: other}) for other in smaller)
        if case.special is not None and case.places is None:
            size = math.prod(self._given(case.sizes)[case.target])
            yield from (replace(case, places=slice(at, at + 1)) for at in range(0, min(size, 48), 3))

    def arrays(self, case: KernelCase) -> list[Array | None]:
        arrays: list[Array | None] = []
        for at, given in enumerate(self._given(case.sizes)):
            if isinstance(given, tuple):
                given = self._random(given, np.random.default_rng([self.seed, at]))
                if case.special is not None and at == case.target:
                    given.reshape(-1)[case.places or slice(None, None, 3)] = case.special
            arrays.append(None if given is None else np.asarray(given))
        return arrays

    def _given(self, sizes: Mapping[str, int]) -> Sequence[Any]:
        given = self.inputs(**sizes)
        if not isinstance(given, list) or not all(
            x is None or isinstance(x, tuple | np.ndarray | np.generic) for x in given
        ):
            raise InputError("inputs must return a list that holds, for each input, a shape tuple, an array or None.")
        return given

    def _random(self, shape: tuple[int, ...], random: np.random.Generator) -> Array:
        if self.dtype in FLOATS:
            return np.array(random.standard_normal(shape), self.dtype)
        low, high = {"b": (0, 2), "u": (0, 10)}.get(self.dtype.kind, (-9, 10))
        return np.array(random.integers(low, high, shape), self.dtype)


def special_values(dtype: DType) -> Sequence[float]:
    if dtype in FLOATS:
        # exp overflows float32 at 100, and the square of 1e-4 vanishes when added to 1.
        return [0.0, -0.0, 1e-4, 100.0, -100.0, math.inf, -math.inf, math.nan]
    return [0, np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype.kind in "iu" else []
