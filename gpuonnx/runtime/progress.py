"""A progress bar that appears only once a run has proved long."""

import io
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

from gpuonnx.runtime.record import Step

_DELAY_SECONDS = 1.5


def with_progress(steps: Iterable[Step], total: int, label: str, shown: bool | None) -> Iterator[Step]:
    """With `shown` as None, the bar is drawn in notebooks and terminals, and not in logs."""
    ipython: Any = sys.modules.get("IPython")
    file = _CellLine(ipython.display) if ipython and hasattr(ipython.get_ipython(), "kernel") else sys.stderr
    disable = None if shown is None else not shown
    with tqdm(
        total=total, desc=label, unit="node", file=file, delay=_DELAY_SECONDS, leave=False, disable=disable
    ) as bar:
        for step in steps:
            yield step
            bar.update()


class _CellLine(io.StringIO):
    """One line of a cell's output, which ends up empty. tqdm's own widget leaves an error in a saved notebook."""

    def __init__(self, display: Any) -> None:
        super().__init__()
        self._handle = display.DisplayHandle()
        self._is_shown = False

    def isatty(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if text.strip() or self._is_shown:
            show = self._handle.update if self._is_shown else self._handle.display
            show({"text/plain": text.strip()}, raw=True)
            self._is_shown = True
        return len(text)
