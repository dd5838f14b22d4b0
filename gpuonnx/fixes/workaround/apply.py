"""Applies a workaround to a model, writes the code for it, and runs that same code."""

import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from gpuonnx.errors import Cause, Failure
from gpuonnx.fixes.float16.convert import Converter
from gpuonnx.fixes.rerun import Rerunner, RunResult
from gpuonnx.fixes.scripts import kernel_imports, render, run_script
from gpuonnx.graph.io.save import editable, graph_of, write_model
from gpuonnx.graph.node import BaseGraph, Node
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.abilities import Switch
from gpuonnx.runtime.record import RunRecord


@dataclass(frozen=True)
class Change:
    optimization: str
    on_cpu: tuple[str, ...] = ()  # a node within a body has the name that the body gives it
    float32: tuple[str, ...] = ()
    switch: Switch | None = None
    new_sessions: bool = False  # one for each run


class PatchedModel:
    """A model with a Change applied."""

    def __init__(self, change: Change, record: RunRecord, converter: Converter, rerunner: Rerunner) -> None:
        self._change, self._record, self._rerunner = change, record, rerunner
        self.model = model = editable(record.graph)
        self._all_on_cpu = [*rerunner.settings.on_cpu, *change.on_cpu]
        self.is_edited = bool(change.float32)
        pinned = [copy for node, copy in _counterparts(record.graph, model.graph, model) if node.name in change.on_cpu]
        if change.float32:
            converter.convert(model, change.float32)
        self._switch = switch = change.switch or Switch("")
        if pinned and rerunner.scripts:
            entries, is_marked = rerunner.scripts.keep_on_cpu(model, pinned)
            self._switch = replace(switch, session_config={**switch.session_config, **entries})
            self.is_edited |= is_marked

    def code(self, path: str) -> str:
        """Python that opens `session` on the model at this path."""
        rerunner, record, level = self._rerunner, self._record, self._change.optimization
        if rerunner.scripts:
            return rerunner.scripts.workaround_code(record.settings, path, level, self._switch, self.is_edited)
        changed = {"optimization": level} if level != rerunner.settings.optimization else {}
        return render(
            "session_workaround.py",
            model=path,
            provider=record.provider,
            arguments=rerunner.session_arguments | changed,
            imports=kernel_imports(record.kernels or ()),
            on_cpu=self._all_on_cpu,
        )

    def run(self, samples: Sequence[Mapping[str, Value]]) -> list[RunResult]:
        rerunner = self._rerunner
        if not rerunner.scripts:
            graph = graph_of(self.model)
            return [rerunner.run(graph, feeds, self._change.optimization, self._all_on_cpu) for feeds in samples]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            code = self.code(str(write_model(self.model, folder / "model.onnx")))
            (folder / "feeds").write_bytes(pickle.dumps([dict(feeds) for feeds in samples]))
            script = rerunner.scripts.confirmation_script(self._record.settings, code, self._switch, len(samples) + 1)
            (folder / "confirm.py").write_text(script, encoding="utf-8")
            finished = run_script(folder / "confirm.py", rerunner, len(samples))
            if finished.status.state != "right":
                failure = finished.failure or Failure(Cause.PROVIDER_ERROR, finished.output[-300:])
                return [RunResult(failure=failure)] * len(samples)
            results = pickle.loads((folder / "outputs").read_bytes())
        return [RunResult(dict(zip(self._record.graph.outputs, outputs, strict=True))) for outputs in results]


def _counterparts(graph: BaseGraph, copy: ir.Graph, model: ir.Model) -> Iterator[tuple[Node, ir.Node]]:
    """Each node, within bodies too, paired with its copy in the editable model."""
    for node, copied in zip(graph.nodes, copy, strict=True):
        yield node, copied
        for key, body in node.bodies.items():
            inner = copied.attributes[key].as_graph() if key else model.functions[copied.op_identifier()].graph
            yield from _counterparts(body, inner, model)
