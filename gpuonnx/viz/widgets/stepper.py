"""The stepper's buttons, above an explorer of what has run so far."""

import html
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import ipywidgets as w
import numpy as np

from gpuonnx.errors import Error, InputError
from gpuonnx.graph.values import Value, is_float
from gpuonnx.runtime.progress import progress_target
from gpuonnx.viz.views.view_model import ViewModel
from gpuonnx.viz.widgets.explorer import Explorer


class Steppable(Protocol):
    @property
    def done(self) -> bool: ...
    @property
    def live(self) -> list[str]: ...
    @property
    def _view_model(self) -> ViewModel: ...
    def next(self) -> object: ...
    def run(self, until: str | None, *, op_type: str | None, nonfinite: bool, culprit: bool) -> object: ...
    def __setitem__(self, name: str, value: Value) -> None: ...


def _from_cpu(subject: ViewModel, name: str) -> Value:
    return (subject.cpu_run or subject.record).value(name)


def _zeros(subject: ViewModel, name: str) -> Value:
    if not isinstance(value := subject.record.value(name), np.ndarray):
        raise InputError(f"{name!r} is not a tensor.")
    return np.zeros_like(value)


def _finite(subject: ViewModel, name: str) -> Value:
    value = subject.record.value(name)
    return np.where(np.isfinite(value), value, np.zeros((), value.dtype)) if is_float(value) else value


_REPLACEMENTS = {"the CPU reference run's value": _from_cpu, "zeros": _zeros, "itself, NaN and Inf as 0": _finite}


class StepperWidget(w.VBox):  # type: ignore[misc]
    """`explorer` is the explorer inside it. `close()` frees the tensors."""

    def __init__(self, stepper: Steppable, *, weak_when_hidden: bool = False) -> None:
        """`weak_when_hidden` is as for an Explorer."""
        self._stepper: weakref.ref[Steppable] | None = weakref.ref(stepper)
        self._keep_alive: Steppable | None = stepper
        graph = stepper._view_model.record.graph
        self.explorer = Explorer(stepper._view_model, weak_when_hidden=weak_when_hidden)
        if weak_when_hidden:
            self.explorer.observe(self._hold_while_shown, "views")
        self.fallback_class = self.explorer.fallback_class
        fitted = {"layout": {"width": "auto", "margin": "2px 8px"}, "style": {"description_width": "initial"}}
        self._until = w.Combobox(description="Stop at", placeholder="a node or tensor", **fitted)
        self._until.options = [node.name for node in graph.nodes]
        self._op_type = w.Combobox(placeholder="an op type", layout={"width": "10em"})
        self._op_type.options = sorted({node.op_type for node in graph.all_nodes()})
        self._nonfinite = w.Checkbox(False, description="NaN or Inf", indent=False, **fitted)
        self._culprit = w.Checkbox(True, description="a culprit", indent=False, **fitted)
        self._tensor = w.Dropdown(description="Live tensor", **fitted)
        self._tensor.layout.max_width = "32em"
        self._replacement = w.Dropdown(options=list(_REPLACEMENTS), description="with", **fitted)
        self._problem, self._progress = w.HTML(), w.Label()
        self._buttons = step, run, replace = [
            self._button("Next", "Run the next data node", lambda stepper: stepper.next()),
            self._button("Run", "Run until one of the conditions is met", self._run),
            self._button("Replace", "Replace the live tensor in both runs", self._replace),
        ]
        rows = [
            [step, run, self._until, self._op_type, self._nonfinite, self._culprit, self._progress],
            [self._tensor, replace, self._replacement, self._problem],
        ]
        super().__init__(
            [*(w.HBox(row, layout={"flex_flow": "row wrap"}) for row in rows), self.explorer],
            layout={"width": "100%", "min_width": "0"},
        )
        self.explorer.observe(lambda change: None if change["new"] else self.close(), "comm")
        self._is_refreshing = False
        self._tensor.observe(lambda change: None if self._is_refreshing else self.refresh(change["new"]), "value")
        self.refresh()

    def refresh(self, tensor: str | None = None) -> None:
        """Show the last node, or the given tensor with the node that made it."""
        if not (stepper := self._current_stepper()):
            return
        subject = stepper._view_model
        last = len(subject.judgements) - 1 if subject.judgements else None
        live = stepper.live[::-1]
        if tensor is None and last is None:
            tensor = next(iter(live), None)
        node = subject.opening if stepper.done else last
        self.explorer.show(subject, node if tensor is None else subject.producers.get(tensor), tensor)
        self._is_refreshing = True
        self._tensor.options = live
        self._tensor.value = tensor if tensor in live else next(iter(live), None)
        self._is_refreshing = False
        for button in self._buttons:
            button.disabled = stepper.done

    def close(self) -> None:
        """Remove the widget, and release the stepper."""
        if getattr(self, "_stepper", None):
            self._stepper = self._keep_alive = None
            for row in self.children:
                for part in [*getattr(row, "children", ()), row]:
                    part.close()
        super().close()

    def _current_stepper(self) -> Steppable | None:
        return self._stepper() if self._stepper else None

    def _hold_while_shown(self, change: dict[str, int]) -> None:
        self._keep_alive = self._current_stepper() if change["new"] > 0 else None

    def _button(self, label: str, tooltip: str, action: Callable[[Steppable], object]) -> Any:
        def act(_: object) -> None:
            token = progress_target.set(lambda text: setattr(self._progress, "value", text))
            try:
                self._problem.value = ""
                if stepper := self._current_stepper():
                    action(stepper)
            except Error as error:
                self._problem.value = f'<b class="tex2jax_ignore mathjax_ignore">{html.escape(str(error))}</b>'
            finally:
                progress_target.reset(token)

        button = w.Button(description=label, tooltip=tooltip, layout={"width": "6.5em"})
        button.on_click(act)
        return button

    def _run(self, stepper: Steppable) -> None:
        until, op_type = self._until.value or None, self._op_type.value or None
        stepper.run(until, op_type=op_type, nonfinite=self._nonfinite.value, culprit=self._culprit.value)
        if until and (until == self.explorer.selected or until in stepper.live):
            self._until.value = ""  # reached, and it cannot be reached twice

    def _replace(self, stepper: Steppable) -> None:
        if name := self._tensor.value:
            stepper[name] = _REPLACEMENTS[self._replacement.value](stepper._view_model, name)
            if name not in stepper._view_model.replaced:
                self._problem.value = "Both runs already had that value."

    def __repr__(self) -> str:
        return "The gpuonnx stepper, which needs a running kernel."
