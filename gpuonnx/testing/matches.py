"""A diff as an assertion."""

import inspect
import os
import warnings
from contextlib import ExitStack
from numbers import Real
from typing import Any

from gpuonnx.errors import Error, FileError, InputError
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.results.diff import Diff
from gpuonnx.results.summary import LOW_COVERAGE
from gpuonnx.session import Session
from gpuonnx.text import listing, printable, suggestion


class MatchFailed(Error, AssertionError):
    """A model has a culprit, or too little of it was checked. The message is the summary of `diff`, its Diff."""

    def __init__(self, message: str, diff: Diff) -> None:
        super().__init__(printable(message))
        self.diff = diff


def assert_matches(
    model: ModelSource | Session,
    feeds: Any = None,
    provider: str | None = None,
    *,
    min_coverage: float | None = None,
    save: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Diff:
    """Diff the model, and return the Diff if it is `ok`. Otherwise, or if nothing was checked, raise MatchFailed.

    Args:
        model: As for a Session; or a Session, to share one among tests.
        feeds: As for `Session.diff`; without them, inputs are generated.
        provider: As for a Session; by default "wgpu".
        min_coverage: The share of data nodes that must have been checked, in each sample. With 1, a fallback to the
            CPU fails. Without it, less than half gives a warning.
        save: Where to save the Diff if it fails, for `gpuonnx.load`.
        options: Any other argument of `Session` or of `Session.diff`, such as `samples` or `optimization`.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    if min_coverage is not None and not (isinstance(min_coverage, Real) and 0 <= float(min_coverage) <= 1):
        raise InputError(f"min_coverage is {min_coverage!r}, but must be a share from 0 to 1.")
    diff = _diff(model, feeds, options if provider is None else {"provider": provider, **options})
    coverage = min(each.coverage for each in diff.samples.values() or [diff])
    if diff.ok and coverage >= (min_coverage or 0):
        if min_coverage is None and coverage < LOW_COVERAGE:
            warnings.warn(f"This passes, but little was checked. Accept that with min_coverage=.\n{diff}", stacklevel=2)
        return diff
    lines = [f"The coverage is {coverage:.4g}, and min_coverage is {min_coverage}."] if diff.ok else []
    lines.append(repr(diff))
    if save is not None:
        try:
            diff.save(save)
            lines.append(f"\nTo explore it: gpuonnx.load({os.fspath(save)!r})")
        except FileError as error:  # the verdict matters more
            lines.append(f"\n{error}")
    raise MatchFailed("\n".join(lines), diff)


def _diff(model: ModelSource | Session, feeds: Any, options: dict[str, Any]) -> Diff:
    of_session, of_diff = (inspect.signature(taker).parameters.keys() for taker in (Session, Session.diff))
    for name in options.keys() - of_session - of_diff:
        raise InputError(f"assert_matches has no option {name!r}.{suggestion(name, [*of_session, *of_diff])}")
    setup = {name: value for name, value in options.items() if name in of_session}
    with ExitStack() as stack:
        if not isinstance(model, Session):
            model = stack.enter_context(Session(model, **{"progress": False, **setup}))
        elif setup:
            raise InputError(f"{listing(list(setup))} cannot be given with a Session, which has its own.")
        return model.diff(feeds, **{name: value for name, value in options.items() if name not in setup})
