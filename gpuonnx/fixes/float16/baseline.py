"""What the float32 model does on each sample, which its conversions are compared with."""

from collections.abc import Mapping

import numpy as np

from gpuonnx.analysis.diff.branches import Branch, branch_input, unvisited
from gpuonnx.analysis.outputs.blank import BlankOutputs
from gpuonnx.fixes.float16.ranges import Range, merged, ranges
from gpuonnx.fixes.rerun import Rerunner, unrepeatable
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.inputs.decoder import DecoderInputs
from gpuonnx.graph.values import Value
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import listing

SampleKey = int | str
_MAX_BRANCH_SAMPLES = 8


class Baseline:
    """Runs each sample on the CPU. It keeps all tensors only of the runs that reached a node first."""

    def __init__(
        self, graph: Graph, samples: Mapping[SampleKey, Feeds], rerunner: Rerunner, are_generated: bool
    ) -> None:
        self._graph, self._rerunner = graph, rerunner
        self.feeds: dict[SampleKey, Feeds] = {}
        self.outputs: dict[SampleKey, dict[str, Value]] = {}
        self.records: dict[SampleKey, RunRecord] = {}
        self.ranges: list[Range] = []
        self.incomparable = ""  # why no other run's outputs can be compared with these
        self._reached: set[str] = set()
        self._blank = BlankOutputs()
        for name, feeds in samples.items():
            record = rerunner.record(graph, feeds)
            if failed := next((step for step in record.steps if step.failed), None):
                raise node_error(failed)
            self._add(name, feeds, record)
        if are_generated:
            self._add_branch_samples()
        if (blank := self._blank.names) and not self.incomparable:
            self.incomparable = f"even in float32, the output {listing(blank)} is NaN or empty in every sample"

    @property
    def unvisited(self) -> list[Branch]:
        return unvisited(self.records.values())

    def _add(self, name: SampleKey, feeds: Feeds, record: RunRecord) -> None:
        graph = self._graph
        self.feeds[name], self.outputs[name] = feeds, {output: record.value(output) for output in graph.outputs}
        self._blank.add(self.outputs[name])
        self.ranges = merged([*self.ranges, *ranges(record)])
        self.incomparable = self.incomparable or unrepeatable(record)
        reached = {graph.model_path(step.node.name) for step in record.steps}
        if not self.records or reached - self._reached or unvisited([*self.records.values(), record]) != self.unvisited:
            self.records[name] = record
            self._reached |= reached

    def _add_branch_samples(self) -> None:
        """Set a flag or a setting so that another branch runs. Data is left alone, since its range is what counts."""
        tried: set[Branch] = set()
        while len(tried) < _MAX_BRANCH_SAMPLES and (
            branch := next((b for b in self.unvisited if b not in tried), None)
        ):
            tried.add(branch)
            for parent, record in list(self.records.items()):
                change = branch_input(record, branch, self._rerunner.reference)
                if change and change[1].size == 1:
                    feeds = DecoderInputs(self._graph).with_value(self.feeds[parent], *change)
                    variant = self._rerunner.record(self._graph, feeds)
                    if not any(step.failed for step in variant.steps):
                        self._add(f"{parent}, {change[0]}={np.ravel(change[1])[0]}", feeds, variant)
                    break
