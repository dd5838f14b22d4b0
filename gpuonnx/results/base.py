"""What the result classes share: the explorer, the HTML report, and rows as DataFrames or JSON."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.files_in_use import HTML_PAGE, FilesInUse
from gpuonnx.runtime.interrupts import SafeInterrupts
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.widgets.explorer import Explorer


class Explorable:
    """A result that the explorer can show."""

    _files: FilesInUse

    @cached_property
    def _view_model(self) -> ViewModel:
        raise NotImplementedError

    def explore(self) -> Explorer:
        """Return the explorer widget. A result on the last line of a notebook cell shows one by itself."""
        from gpuonnx.viz.widgets.explorer import Explorer

        return Explorer(self._view_model)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one HTML file that opens offline, with slices of any culprits' tensors."""
        from gpuonnx.viz.report import write_report

        self._files.claim(path, HTML_PAGE)
        write_report(self._view_model, repr(self), path)

    def _ipython_display_(self) -> None:
        from gpuonnx.viz.widgets.display import display_result
        from gpuonnx.viz.widgets.explorer import Explorer

        plot = getattr(self, "plot", None)  # for the static output that a saved notebook keeps
        display_result(repr(self), lambda: Explorer(self._view_model, weak_when_hidden=True), plot)


def frame(rows: Iterable[Any], columns: str, **dtypes: str) -> pd.DataFrame:
    """A DataFrame of dicts or tuples. `columns` holds the names, separated by spaces."""
    import pandas as pd

    with SafeInterrupts():  # numpy swallows one that arrives while pandas compares dtypes
        table = pd.DataFrame(rows, columns=columns.split())
        return table.astype(dtypes) if dtypes else table


def json_row(row: Mapping[str, Any]) -> dict[str, Any]:
    """The row in strict JSON types, without its private fields. NaN becomes None, and infinity "inf"."""
    return {name: _json_cell(cell) for name, cell in row.items() if not name.startswith("_")}


def _json_cell(cell: Any) -> Any:
    if isinstance(cell, float) and not math.isfinite(cell):
        return None if math.isnan(cell) else str(cell)
    if isinstance(cell, Enum):
        return cell.value
    return list(map(_json_cell, cell)) if isinstance(cell, tuple | list) else cell
