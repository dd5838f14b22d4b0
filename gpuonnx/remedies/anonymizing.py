"""Takes the model's names and values out of a case, as far as its fault survives that."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpuonnx.analysis.measures import is_numeric, mask_values, widened
from gpuonnx.errors import InputError
from gpuonnx.graph.values import Array
from gpuonnx.remedies.case import Case

_DRAWS = 4
_LONGEST_PLAIN_ATTRIBUTE = 16


def renamed(case: Case) -> Case:
    if any(node.bodies for node in case.nodes):
        raise InputError("A node with a subgraph or a function cannot be anonymized: its body holds names and weights.")
    made = [name for node in case.nodes for name in node.outputs if name]
    names = {"": ""} | {name: f"{'w' if name in case.constants else 'x'}{at}" for at, name in enumerate(case.given)}
    names |= {name: f"y{at}" for at, name in enumerate(made)}
    sizes: dict[str, str] = {}

    def size(given: int | str | None) -> int | str | None:
        return sizes.setdefault(given, f"d{len(sizes)}") if isinstance(given, str) else given

    return replace(
        case,
        nodes=[
            replace(
                node,
                name=f"node{at}",
                inputs=tuple(names[name] for name in node.inputs),
                outputs=tuple(names[name] for name in node.outputs),
            )
            for at, node in enumerate(case.nodes)
        ],
        given={names[name]: value for name, value in case.given.items()},
        constants=frozenset(names[name] for name in case.constants),
        outputs=[names[name] for name in case.outputs],
        declared={
            names[name]: replace(entry, name=names[name], shape=entry.shape and tuple(map(size, entry.shape)))
            for name, entry in case.declared.items()
            if name in names
        },
    )


def randomized(case: Case, persists: Callable[[Case], bool]) -> tuple[Case, list[str]]:
    """The case with random data, and the names of the data that had to stay. All at once, or else one by one."""
    private = [name for name in case.given if _is_data(case, name)]
    stayed: list[str] = []
    swappable = [name for name in private if is_numeric(case.given[name])]
    if swappable and (swapped := next(filter(persists, _swaps(case, swappable)), None)):
        case = swapped
    else:
        for name in swappable:
            swapped = next(filter(persists, _swaps(case, [name])), None) if len(swappable) > 1 else None
            case, stayed = (swapped, stayed) if swapped else (case, [*stayed, name])
    tables = [f"{node.name}.{key}" for node in case.nodes for key, value in node.attributes.items() if _is_table(value)]
    return case, [*stayed, *(name for name in private if name not in swappable), *tables]


def _is_data(case: Case, name: str) -> bool:
    """Shapes, axes and constants of one number, such as an exponent, are part of what the nodes compute."""
    size = getattr(case.given[name], "size", 2)
    return name not in case.parameters and size > (1 if name in case.constants else 0)


def _is_table(attribute: object) -> bool:
    """Attributes may hold weights too, as a tree ensemble's do."""
    return isinstance(attribute, list | np.ndarray) and np.size(attribute) > _LONGEST_PLAIN_ATTRIBUTE


def _swaps(case: Case, names: list[str]) -> Iterator[Case]:
    for draw in range(_DRAWS):
        random = np.random.default_rng([draw, *map(list(case.given).index, names)])
        yield replace(case, given={**case.given, **{name: _like(case.given[name], random, draw) for name in names}})


def _like(value: Array, random: np.random.Generator, draw: int) -> Array:
    """The first draw knows nothing of the real floats. Later ones know their mean and spread, or their range."""
    exact = widened(value)
    ordinary = exact[np.isfinite(exact) & ~mask_values(exact)]
    low, high = (ordinary.min(), ordinary.max()) if ordinary.size else (0, 0)
    if value.dtype.kind == "b" or "int" in value.dtype.name:
        return np.asarray(np.floor(random.uniform(low, high + 1, value.shape)).clip(low, high)).astype(value.dtype)
    if draw == 0 or not ordinary.size:
        values = random.standard_normal(value.shape)
    elif draw == 1 or low == high:
        mean = _rough(ordinary.mean())
        values = random.normal(mean, _rough(ordinary.std()) or abs(mean) / 10 or 1, value.shape)
    else:
        values = random.uniform(_rough(low), _rough(high), value.shape)
    if draw and ordinary.size < exact.size:  # masks, infinities and NaNs, in other places
        special = random.permutation(exact.reshape(-1)).reshape(value.shape)
        values = np.where(np.isfinite(special) & ~mask_values(special), values, special)
    return np.asarray(values).astype(value.dtype)


def _rough(number: float) -> float:
    return float(f"{number:.2g}")
