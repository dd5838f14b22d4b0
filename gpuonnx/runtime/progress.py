"""A progress bar that appears only once a run has proved long."""

import warnings
from collections.abc import Iterable, Iterator

from gpuonnx.runtime.record import Step

_DELAY_SECONDS = 1.5


def with_progress(steps: Iterable[Step], total: int, label: str, shown: bool | None) -> Iterator[Step]:
    """With `shown` as None, the bar is drawn in notebooks and terminals, and not in logs."""
    with warnings.catch_warnings(action="ignore"):  # it warns where widgets cannot be shown, and draws text
        from tqdm.auto import tqdm
    disable = None if shown is None else not shown
    with tqdm(total=total, desc=label, unit="node", delay=_DELAY_SECONDS, leave=False, disable=disable) as bar:
        for step in steps:
            yield step
            bar.update()
