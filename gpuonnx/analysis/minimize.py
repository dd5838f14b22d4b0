"""Delta debugging (ddmin)."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def minimize(
    items: Sequence[T], suffices: Callable[[Sequence[T]], bool], most_trials: float = math.inf
) -> tuple[list[T], bool]:
    """A minimal subset of the items for which `suffices` holds. It must hold for all, and is never asked for none.

    The second result is whether the search ran to its end, so that no single item can be dropped.
    """
    kept, length = list(range(len(items))), len(items)
    tried: set[tuple[int, ...]] = set()
    while len(kept) > 1:
        length, before = (min(length, len(kept)) + 1) // 2, len(kept)
        for start in reversed(range(0, len(kept), length)):
            trial = (*kept[:start], *kept[start + length :])
            if not trial or trial in tried:
                continue
            if len(tried) >= most_trials:
                return [items[at] for at in kept], False
            tried.add(trial)
            if suffices([items[at] for at in trial]):
                kept = list(trial)
        if length == 1 and len(kept) == before:
            break
    return [items[at] for at in kept], True
