"""A diff that runs one node at a time, under the caller's control."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.diff.breakpoints import Breakpoints
from gpuonnx.analysis.diff.driver import DiffDriver
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.errors import InputError, SpillError, UnknownTensorError
from gpuonnx.graph.values import Value
from gpuonnx.results.diff import Diff
from gpuonnx.results.finding import Finding, findings
from gpuonnx.results.summary import context_lines, headline, outputs_line, replaced_lines
from gpuonnx.runtime.patch import replacement
from gpuonnx.runtime.provider.abilities import Progress
from gpuonnx.runtime.record import NodeRecord, RunRecord, require_visited
from gpuonnx.text import count, printable, suggestion
from gpuonnx.viz.views.view_model import ViewModel

if TYPE_CHECKING:
    from gpuonnx.viz.widgets.stepper import StepperWidget


class Stepper:
    """Runs and judges a model a node at a time. Between nodes, `stepper[name]` reads or replaces a live tensor."""

    def __init__(self, driver: DiffDriver, lock: AbstractContextManager[Any], progress: Progress) -> None:
        self._driver = driver
        self._progress = progress
        self._lock = lock
        self._ended = ""  # then "finished" or "cut short"
        self._stop_reason = ""
        self._is_concluded = True
        self._text_updaters: list[Callable[[str], None]] = []  # each rewrites the text that a saved notebook shows
        self._widgets: weakref.WeakSet[StepperWidget] = weakref.WeakSet()

    @property
    def _record(self) -> RunRecord:
        return self._driver.record

    @property
    def _judge(self) -> Judge:
        return self._driver.judge

    def next(self) -> Stepper:
        """Run up to and including the next data node. Constants and shape arithmetic stop it only by failing."""
        self._advance(
            self._driver.steps, lambda done: "" if done.step.placement != "host" or done.verdict in CULPRITS else None
        )
        return self

    def run(
        self, until: str | None = None, *, op_type: str | None = None, nonfinite: bool = False, culprit: bool = False
    ) -> Stepper:
        """Run to the end, or through the next node that meets any of the conditions.

        Args:
            until: The name of a node, or of a tensor that it makes.
            op_type: An op type, such as "Softmax".
            nonfinite: Stop at a data node whose output holds a NaN or an infinity.
            culprit: Stop at a mismatch or an error.
        """
        breakpoints = Breakpoints(until, op_type, nonfinite, culprit)
        breakpoints.check(self._record)
        stop = None if breakpoints == Breakpoints() else lambda done: breakpoints.hit(done, self._record)
        self._advance(self._progress(self._driver.steps), stop)
        if until is not None and (self.done or breakpoints.is_past(self._record.steps[-1].node, self._record.graph)):
            require_visited([self._record], [until])
        return self

    def finish(self) -> Diff:
        """Run to the end, and return the result."""
        diff = self._finished()
        require_visited([self._record], self._driver.options.patch)
        return diff

    def _finished(self) -> Diff:
        judgements = self.run()._judgements()
        return Diff(
            self._record, self._judge.cpu_run, judgements, frozenset(self._judge.replaced), self._driver.outputs
        )

    @property
    def done(self) -> bool:
        """Whether the run has come to its end."""
        return bool(self._ended)

    @property
    def node(self) -> str | None:
        """The name of the node that ran last; None before the first."""
        return self._record.steps[-1].node.name if self._record.steps else None

    @property
    def verdict(self) -> str | None:
        """That node's verdict. `overflow` and `unstable` are known only once they have reached a model output."""
        return self._judgements()[-1].verdict if self.node else None

    @property
    def culprits(self) -> list[Finding]:
        """The nodes found at fault so far."""
        return findings(self._judgements(), self._record)

    @property
    def live(self) -> list[str]:
        """The names of the tensors that the last node used or a later one needs, without the weights."""
        return [name for name in self._record.tensors if self._driver.executor.has(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.live)

    def __getitem__(self, name: str) -> Value:
        """A copy of a tensor that has been computed, or of a weight."""
        if not name or not self._record.has(name):
            raise UnknownTensorError(f"No tensor {name!r} has been computed.{suggestion(name, self._record.tensors)}")
        return copy.deepcopy(self._record.value(name))

    def __setitem__(self, name: str, value: Value) -> None:
        """Replace a live tensor or a weight, for this run only. Both runs continue from it, so no node is blamed."""
        old = self[name]
        if self.done or not self._driver.executor.has(name):
            raise InputError(f"The tensor {name!r} is no longer live: no node that is still to run reads it.")
        new = replacement(old, value, name)
        self._judgements()  # what has run is judged on the old value
        self._driver.replace(name, new)
        self._refresh(name)

    def explore(self) -> StepperWidget:
        """Return the stepper as a widget. Calls from Python update it too."""
        return self._widget(weak_when_hidden=False)

    def _widget(self, weak_when_hidden: bool) -> StepperWidget:
        from gpuonnx.viz.widgets.stepper import StepperWidget

        widget = StepperWidget(self, weak_when_hidden=weak_when_hidden)
        self._widgets.add(widget)
        return widget

    def _advance(self, steps: Iterator[NodeRecord], stop: Callable[[NodeVerdict], str | None] | None) -> None:
        if self._ended == "cut short":
            raise InputError("An exception cut this run short. Start another with session.step().")
        if self._ended:
            return
        with self._lock:
            self._is_concluded = False
            try:
                with nullcontext() if stop else self._judge.overlapped():
                    reason, problem = self._run_to(steps, stop)
            except BaseException:  # the current node is half done
                self._ended = "cut short"
                self._refresh()
                raise
            self._stop_reason, self._ended = reason or "", "finished" if reason is None else ""
        self._refresh()
        if problem:
            kept = f"{count(len(self._record.steps), 'node')}, with {count(len(self.culprits), 'culprit')}"
            error = SpillError(f"{problem} The run stopped after {kept}.", self)
            error.add_note("The error's `partial` is the run, as a Stepper. Its `finish()` goes on from there.")
            raise error

    def _run_to(
        self, steps: Iterator[NodeRecord], stop: Callable[[NodeVerdict], str | None] | None
    ) -> tuple[str | None, str]:
        """Returns why it stopped, or None at the end, and any error in writing tensors to disk."""
        for _ in steps:
            if problem := self._record.budget.problem():
                return "tensors cannot be written to disk", problem
            if stop and (reason := stop(self._judge.judgements[-1])) is not None:
                return reason, ""
        return None, ""

    def _judgements(self) -> list[NodeVerdict]:
        if not self._is_concluded:
            with self._lock:
                self._driver.conclude(self._ended == "finished")
            self._is_concluded = True
        return self._judge.judgements

    def _refresh(self, tensor: str | None = None) -> None:
        self.__dict__.pop("_view_model", None)
        for widget in list(self._widgets):
            widget.refresh(tensor)
        for update in self._text_updaters:
            update(repr(self))

    def _status(self) -> str:
        ran = count(len(self._record.steps), "node")
        if self._ended == "finished":
            return f"Finished. {headline(self._judgements())}"
        if self._ended or self.node is None:
            return f"Cut short by an exception after {ran}." if self._ended else "Ready: no node has run yet."
        reason = f": {self._stop_reason}" if self._stop_reason else ""
        where = f"Paused after {self.node!r} ({self.verdict}){reason}."
        return printable(f"{where} So far: {ran}, {count(len(self.culprits), 'culprit')}.")

    @cached_property
    def _view_model(self) -> ViewModel:
        judgements, cpu_run, replaced = list(self._judgements()), self._judge.cpu_run, frozenset(self._judge.replaced)
        notes = context_lines(self._record, cpu_run.device, judgements) + replaced_lines(replaced)
        outputs = outputs_line([self._driver.outputs], judgements) if self._driver.outputs else ""
        return ViewModel(self._record, judgements, self._status(), notes, cpu_run, replaced, outputs=outputs)

    def _ipython_display_(self) -> None:
        from gpuonnx.viz.widgets.display import display_result

        self._text_updaters.append(display_result(repr(self), lambda: self._widget(weak_when_hidden=True)))

    def __repr__(self) -> str:
        is_at_culprit = not self.done and self.verdict in CULPRITS
        return f"{self._status()}\n{self.culprits[-1]}" if is_at_culprit else self._status()
