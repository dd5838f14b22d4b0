"""The explorer as a notebook widget."""

import uuid
import weakref
from collections.abc import Collection
from typing import Any

import anywidget
import traitlets

from gpuonnx.errors import InputError
from gpuonnx.text import suggestion
from gpuonnx.viz.bundle import script, style
from gpuonnx.viz.views.overview import overview
from gpuonnx.viz.views.queries import Answered, QueryHandler, Question, tensor_question
from gpuonnx.viz.views.view_model import ViewModel

_FREED = "The tensors have been freed. Run the cell again to see them."


class NodeWidget(anywidget.AnyWidget):
    """A widget that shows a graph, and shares its selected node with Python."""

    _css = style()
    _names: Collection[str] = ()  # the nodes that can be selected

    selected = traitlets.Unicode().tag(sync=True)
    _contents = traitlets.Dict().tag(sync=True)
    fallback_class = traitlets.Unicode().tag(sync=True)  # the CSS class of the static output that a live view hides

    def __init__(self, **traits: Any) -> None:
        super().__init__(fallback_class=f"gpuonnx-{uuid.uuid4().hex}", **traits)

    @traitlets.validate("selected")
    def _known_node(self, proposal: Any) -> str:
        if (name := str(proposal["value"])) and name not in self._names:
            raise InputError(f"No node is called {name!r}.{suggestion(name, self._names)}")
        return name


class Explorer(NodeWidget):
    """`selected` is the selected node's name: read it, set it or observe it. `close()` frees the tensors."""

    _esm = f"{script('explorer/widget')}\nexport default {{ render: entry.render }};"
    views = traitlets.Int()  # how many outputs show it

    def __init__(self, subject: ViewModel, *, weak_when_hidden: bool = False) -> None:
        """With `weak_when_hidden`, a widget whose output was cleared no longer keeps the subject alive."""
        self._weak_when_hidden = weak_when_hidden
        self._answers: QueryHandler | None = None
        self._view_model: weakref.ref[ViewModel] | None = None
        super().__init__()
        self.show(subject, subject.opening)
        self.on_msg(self._receive)

    def show(self, subject: ViewModel, node: int | None, tensor: str | None = None) -> None:
        """Show a run, opened on the node at this position and, if one is named, on a tensor."""
        self._view_model, self._answers = weakref.ref(subject), QueryHandler(subject)
        runs = [sample for _, sample in subject.samples] or [subject]
        self._names = {judged.step.node.name for run in runs for judged in run.judgements}
        questions: list[Question] = [] if node is None else [["node", node]]
        questions += [] if tensor is None else [tensor_question(tensor)]
        # Sent with the overview, so that the first picture needs neither a round trip nor an idle kernel.
        answers = [answered for question in questions for answered in self._answers.with_follow_ups(question)]
        with self.hold_sync():
            own: dict[str, Any] = {"answers": answers, "tensor": tensor, "revision": uuid.uuid4().hex}
            can_reproduce = bool(subject.record.settings) and not subject.is_two_runs and subject.layers is None
            self._contents = overview(subject) | own | {"canReproduce": can_reproduce}
            self.selected = "" if node is None else subject.judgements[node].step.node.name

    def close(self) -> None:
        """Remove the widget, and free its tensors."""
        self._view_model = self._answers = None
        super().close()

    def _receive(self, _: object, message: dict[str, Any], buffers: object) -> None:
        if self._answers is None and self._view_model and (subject := self._view_model()):
            self._answers = QueryHandler(subject)
        if message["kind"] == "ask":
            self.send({"id": message["id"], "answers": self._answered(message["question"], message["sample"])})
        elif message["kind"] == "close":
            self.close()
        else:
            self.views += 1 if message["kind"] == "shown" else -1
            if self.views <= 0 and self._weak_when_hidden:
                self._answers = None

    def _answered(self, question: Question, sample: int) -> list[Answered]:
        if self._answers is None:
            return [(question, {"problem": _FREED})]
        try:
            if sample != self._answers.subject.sample:
                self._answers = QueryHandler(self._answers.subject.of_sample(sample))
            return list(self._answers.with_follow_ups(question))
        except Exception as error:  # raised here, it would go to a log, and leave the page waiting
            return [(question, {"problem": f"This cannot be shown: {type(error).__name__}: {error}"})]

    def __repr__(self) -> str:
        return "The gpuonnx explorer, which needs a running kernel."
