"""A progress bar that appears only once a run has taken a while."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from itertools import chain, repeat
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")

_DELAY_SECONDS = 1.5

progress_target: ContextVar[Callable[[str], None] | None] = ContextVar("progress_target", default=None)
"""Where the bar goes in place of a cell's output, which a widget's callback does not have."""


def with_progress(steps: Iterable[T], total: int, label: str, shown: bool | None, unit: str = "node") -> Iterator[T]:
    """With `shown` as None, the bar is drawn in notebooks and terminals, and not in logs."""
    show = progress_target.get() or _cell_line()
    file, disable = _Line(show) if show else sys.stderr, None if shown is None else not shown
    with tqdm(total=total, desc=label, unit=unit, file=file, delay=_DELAY_SECONDS, leave=False, disable=disable) as bar:
        for step in steps:
            yield step
            bar.update()


def _cell_line() -> Callable[[str], None] | None:
    """Sets one line of a cell's output. tqdm's own widget leaves an error in a saved notebook."""
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    handle = ipython.display.DisplayHandle()
    methods = chain([handle.display], repeat(handle.update))
    return lambda text: next(methods)({"text/plain": text}, raw=True)


class _Line(io.StringIO):
    """A fake terminal for tqdm, which passes each update to `show` and is cleared at the end."""

    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show
        self._is_shown = False

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if text.strip() or self._is_shown:
            self._show(text.strip())
            self._is_shown = True
        return len(text)
