"""A change to how a model is run: the lines that make it, and a run of those very lines."""

import pickle
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from gpuonnx.errors import Cause, Failure
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.rerun import Rerunner, RunResult
from gpuonnx.fixes.scripts import adapter_argument, kernel_imports, render, run_script
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.save import editable, graph_of, write_model
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.record import RunRecord

_BY_NAME, _BY_MARK = "session.name_based_layer_assignment", "session.layer_assignment_settings"
_MARK = "keep_on_cpu"
_PLAIN_NAME = re.compile(r"[\w/.:-]+", re.ASCII)


@dataclass(frozen=True)
class Change:
    optimization: str
    on_cpu: tuple[str, ...] = ()  # a node within a body goes by its name there
    float32: tuple[str, ...] = ()


class PatchedModel:
    """A model with a change made."""

    def __init__(self, change: Change, record: RunRecord, converter: Converter, rerunner: Rerunner) -> None:
        self._change, self._record, self._rerunner = change, record, rerunner
        self.model = model = editable(record.graph)
        self.is_edited = bool(change.float32)
        pinned = [copy for node, copy in _counterparts(record.graph, model.graph, model) if node.name in change.on_cpu]
        if change.float32:
            converter.convert(model, change.float32)
        self._entries = self._pin(pinned) if pinned and rerunner.settings.providers else {}

    def _pin(self, pinned: Sequence[ir.Node]) -> dict[str, str]:
        """onnxruntime matches parts of names. Where that would catch other nodes, the model gets marks instead."""
        names = list(dict.fromkeys(node.name or "" for node in pinned))
        bodies = [self.model.graph, *(function.graph for function in self.model.functions.values())]
        others = "\0".join({node.name or "" for body in bodies for node in body.all_nodes() if node not in pinned})
        if all(_PLAIN_NAME.fullmatch(name) and name not in others for name in names):
            return {_BY_NAME: f"cpu({','.join(names)})"}
        for node in pinned:
            node.metadata_props["layer_ann"] = _MARK
        self.is_edited = True
        return {_BY_MARK: f"cpu(={_MARK})"}

    def code(self, path: str) -> str:
        """Python that opens `session` on the model at this path."""
        change, settings = self._change, self._rerunner.settings
        if not settings.providers:
            kernels = self._record.kernels or ()
            return render(
                "session_workaround.py",
                model=path,
                provider=self._record.provider,
                adapter=adapter_argument(settings),
                imports=kernel_imports(kernels),
                on_cpu=self._all_on_cpu,
            )
        changed = ["optimization"] * (change.optimization != settings.optimization) + ["model"] * self.is_edited
        facts = {"model": ascii(path), "optimization": change.optimization, "entries": self._entries}
        return render("ort_workaround.py", settings=settings, changed=changed, **facts)

    @property
    def _all_on_cpu(self) -> list[str]:
        return [*self._rerunner.settings.on_cpu, *self._change.on_cpu]

    def run(self, samples: Sequence[Mapping[str, Value]]) -> list[RunResult]:
        settings = self._rerunner.settings
        if not settings.providers:
            graph = graph_of(self.model)
            return [self._rerunner.run(graph, feeds, on_cpu=self._all_on_cpu) for feeds in samples]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            code = self.code(str(write_model(self.model, folder / "model.onnx")))
            (folder / "feeds").write_bytes(pickle.dumps([dict(feeds) for feeds in samples]))
            script = render("ort_confirm.py", code=code, settings=settings, runs=len(samples) + 1)
            (folder / "confirm.py").write_text(script, encoding="utf-8")
            finished = run_script(folder / "confirm.py", settings, len(samples))
            if finished.status.state != "right":
                failure = finished.failure or Failure(Cause.PROVIDER_ERROR, finished.output[-300:])
                return [RunResult(failure=failure)] * len(samples)
            results = pickle.loads((folder / "outputs").read_bytes())
        return [RunResult(dict(zip(self._record.graph.outputs, outputs, strict=True))) for outputs in results]


def _counterparts(graph: Graph, copy: ir.Graph, model: ir.Model) -> Iterator[tuple[Node, ir.Node]]:
    for node, twin in zip(graph.nodes, copy, strict=True):
        yield node, twin
        for key, body in node.bodies.items():
            inner = twin.attributes[key].as_graph() if key else model.functions[twin.op_identifier()].graph
            yield from _counterparts(body, inner, model)
