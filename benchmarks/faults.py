"""Seeded faults for verdicts.py. It imports nothing from gpuonnx, so that no bound can shape a fault."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

MASK = -9e3  # additive attention masks lie below this

SUMS = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GlobalAveragePool", "MatMul", "MatMulInteger", "ReduceMean"}
SUMS |= {"Attention", "GroupQueryAttention", "MatMulNBits", "MultiHeadAttention"}
MOVES = {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "MaxPool", "Pad"}
MOVES |= {"Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
# Drawn evenly, most faults would land on data movement, where any change is easy to find.
FAMILY_SHARES = {"sums": 0.4, "other arithmetic": 0.45, "data movement": 0.15}


def family(op_type: str) -> str:
    return "sums" if op_type in SUMS else "data movement" if op_type in MOVES else "other arithmetic"


def target(dtype: np.dtype, is_single: bool, is_half_sum: bool) -> float:
    """The size from which a fault must be found. `is_half_sum`: the provider keeps this node's sum in float16."""
    if dtype == np.float16:
        return 0.25 if is_single else 0.05 if is_half_sum else 0.02
    return 1e-3


def unmasked(x: np.ndarray) -> np.ndarray:
    return np.isfinite(x) & (x > MASK) if x.dtype.kind == "f" else np.ones(x.shape, bool)


def scales(x: np.ndarray) -> np.ndarray:
    """What sizes are relative to: the larger of each element and the rms of the unmasked ones."""
    live, exact = unmasked(x), x.astype(np.float64)
    rms = np.sqrt(np.mean(exact[live] ** 2)) if live.any() else 0.0
    return np.where(live, np.maximum(np.abs(exact), rms), 0)


# Each kind changes `x` in place. That is a float64 matrix whose rows are the tensor's last axis.
Kind = Callable[[np.ndarray, np.ndarray, float, Generator], None]


def wrong_factor(x, scale, size, random):
    x *= 1 + size


def wrong_bias(x, scale, size, random):
    x += size * scale[scale > 0].min(initial=scale.max())


def noise(x, scale, size, random):
    x += size * scale * random.uniform(-1, 1, x.shape)


def short_mantissa(x, scale, size, random):
    mantissa, exponent = np.frexp(x)
    steps = 2.0 ** max(np.floor(-np.log2(abs(size))), 1)
    x[:] = np.ldexp(np.round(mantissa * steps) / steps, exponent)


def one_element(x, scale, size, random):
    at = random.choice(np.flatnonzero(scale)) if scale.any() else 0
    x.flat[at] += size * scale.flat[at]


def one_row(x, scale, size, random):
    at = random.integers(len(x))
    x[at] += size * scale[at] * random.uniform(-1, 1, x.shape[1])


def edge_tile(x, scale, size, random):
    edge = np.s_[:, -random.integers(1, 9) :]
    x[edge] += size * scale[edge] * random.uniform(-1, 1, x[edge].shape)


def unwritten_tail(x, scale, size, random):
    x.flat[-random.integers(1, 65) :] = 0


def stale_block(x, scale, size, random):
    length = min(64, x.size // 2)
    source, place = random.integers(x.size - length + 1, size=2)
    x.flat[place : place + length] = x.flat[source : source + length]


def off_by_one(x, scale, size, random):
    at = random.integers(len(x))
    x[at] = np.roll(x[at], 1)


def swapped_rows(x, scale, size, random):
    rows = random.integers(len(x), size=2)
    x[rows] = x[rows[::-1]]


def clamped(x, scale, size, random):
    limit = np.abs(x[scale > 0]).max(initial=0) * random.uniform(0.5, 0.95)
    np.clip(x, -limit, limit, out=x)


def not_finite(x, scale, size, random):
    x.flat[random.integers(x.size)] = random.choice([np.nan, np.inf])


# The first take the size that is drawn. The others have whatever size the data gives them.
SIZED = (wrong_factor, wrong_bias, noise, short_mantissa, one_element, one_row, edge_tile)
STRUCTURAL = (unwritten_tail, stale_block, off_by_one, swapped_rows, clamped)


@dataclass(frozen=True)
class Site:
    node: str
    op_type: str
    tensor: str
    is_half_sum: bool = False


@dataclass(frozen=True)
class Fault:
    site: Site
    kind: Kind
    size: float
    seed: int

    def __call__(self, tensor: np.ndarray) -> np.ndarray:
        """The tensor with the fault in it. Masks stay as they are, since a change to one has no size."""
        x = tensor.astype(np.float64).reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
        with np.errstate(all="ignore"):
            self.kind(x, scales(tensor).reshape(x.shape), self.size, np.random.default_rng(self.seed))
            if tensor.dtype.kind != "f":
                x = np.round(x).clip(np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
            return np.where(unmasked(tensor), x.reshape(tensor.shape).astype(tensor.dtype), tensor)


def measure(right: np.ndarray, faulty: np.ndarray) -> tuple[float, int]:
    """The size of a fault as it was stored, and the number of elements that it changed."""
    changed = unmasked(right) & (right != faulty)
    with np.errstate(all="ignore"):
        sizes = np.abs(faulty[changed].astype(np.float64) - right[changed]) / scales(right)[changed]
    return float(np.where(np.isnan(sizes), np.inf, sizes).max(initial=0)), int(changed.sum())


def draw_runs(
    sites: Sequence[Site], healthy: Mapping[str, np.ndarray], faults: int, per_run: int, seed: int
) -> Iterator[list[Fault]]:
    """Lists of faults on different nodes. `sites` is in running order, and so is each list."""
    random = np.random.default_rng(seed)
    sites = [site for site in sites if healthy[site.tensor].dtype.kind in "fiu" and healthy[site.tensor].size]
    families = [family(site.op_type) for site in sites]
    weights = np.array([FAMILY_SHARES[name] / families.count(name) for name in families])
    for done in range(0, faults, per_run):
        run: dict[int, Fault] = {}
        while len(run) < min(per_run, faults - done, len(sites)):
            at = random.choice(len(sites), p=weights / weights.sum())
            right = healthy[sites[at].tensor]
            fault = _draw(sites[at], right.dtype, random)
            if measure(right, fault(right))[1]:
                run[at] = fault
        *others, last = (run[at] for at in sorted(run))
        # A NaN spreads, and would leave nothing for a later fault to change.
        if healthy[last.site.tensor].dtype.kind == "f" and random.random() < min(per_run / 20, 0.5):
            last = Fault(last.site, not_finite, 0, last.seed)
        yield [*others, last]


def _draw(site: Site, dtype: np.dtype, random: Generator) -> Fault:
    kinds = SIZED if random.random() < 0.75 else STRUCTURAL
    kind = kinds[random.integers(len(kinds))]
    # Most lie just above the target, where they are hardest. The rest show how far below it one can go.
    least = target(dtype, kind is one_element, site.is_half_sum)
    decades_below = np.log10(least / 0.01) if dtype == np.float16 else 3
    size = least * 10 ** (random.uniform(0, 1) if random.random() < 0.75 else random.uniform(-decades_below, 0))
    return Fault(site, kind, size * random.choice([-1, 1]), int(random.integers(2**31)))
