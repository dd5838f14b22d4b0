"""A culprit cut out of its model, with the tensors that it read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.fusion.bisect import owned_steps
from gpuonnx.analysis.fusion.bodies import flattened
from gpuonnx.errors import InputError
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.graph.extract import sub_model
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.save import editable, serialize
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import host_nodes, parameter_positions
from gpuonnx.graph.schema import oldest_equal_opset
from gpuonnx.graph.values import Declared, Value, type_key, type_proto
from gpuonnx.runtime.record import NodeRecord, RunRecord

_MAX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


@dataclass(frozen=True, eq=False)
class ReproCase:
    nodes: Sequence[Node]
    given: Mapping[str, Value]  # all that the nodes read from outside
    constants: frozenset[str]  # those of them that are weights
    outputs: Sequence[str]
    optimization: str
    declared: Mapping[str, Declared] = field(default_factory=dict)  # declared types and shapes affect fusions
    opsets: Mapping[str, int] = field(default_factory=dict)  # in place of the model's own
    is_group: bool = False
    whole: Graph | None = None  # set if the case is the whole model
    is_unstable: bool = False  # whether the fault is being far from a float64 run
    earlier: Sequence[Mapping[str, Value]] = ()  # the feeds that its session must run first

    @property
    def feeds(self) -> dict[str, Value]:
        return {name: value for name, value in self.given.items() if name not in self.constants}

    @property
    def parameters(self) -> set[str]:
        """The tensors that set shapes and axes, and are not data."""
        return {node.inputs[at] for node in self.nodes for at in parameter_positions(node) if at < len(node.inputs)}

    @property
    def size(self) -> int:
        return sum(getattr(value, "size", 0) for value in self.given.values())

    def model(self, results: Mapping[str, Value]) -> onnx.ModelProto:
        """Outputs take their types from `results`, since ONNX's checker wants them declared."""
        held = self.whole.weights if self.whole else {name: self.given[name] for name in self.constants}
        if any(_bytes(value) > _MAX_BYTES for value in [list(held.values()), *self.given.values(), *results.values()]):
            raise InputError("The culprit's tensors are too large for ONNX's test-data layout, whose files hold 2 GB.")
        if self.whole:
            return serialize(editable(self.whole))
        model = sub_model(self.nodes, self.given, self.constants, self.outputs, self.declared, self.opsets)
        for output in model.graph.output:
            if (value := results.get(output.name)) is not None and not output.type.tensor_type.HasField("shape"):
                kind = type_proto(type_key(value), getattr(value, "shape", None))
                output.CopyFrom(helper.make_value_info(output.name, kind))
        return model


def _bytes(value: Value) -> int:
    return sum(map(_bytes, value)) if isinstance(value, list) else value.nbytes if isinstance(value, np.ndarray) else 0


def cases(record: RunRecord, judgement: NodeVerdict, rerunner: Rerunner) -> Iterable[ReproCase]:
    """The models that may show the fault, smallest first."""
    graph, optimization = record.graph, rerunner.settings.optimization
    if judgement.earlier_feeds:
        weights = {name: graph.weights[name] for node in graph.nodes for name in node.reads if name in graph.weights}
        given, constants = weights | record.feeds, frozenset(weights.keys() - record.feeds.keys())
        case = ReproCase(graph.nodes, given, constants, graph.outputs, optimization, graph.declared, is_group=True)
        return [replace(case, earlier=judgement.earlier_feeds)]
    if judgement.verdict == "unstable":
        return _unstable_cases(record, judgement)
    if judgement.group:
        return _group_cases(record, set(judgement.group), optimization)
    return [_alone(record, judgement.step.node, rerunner)]


def _unstable_cases(record: RunRecord, judgement: NodeVerdict) -> Iterator[ReproCase]:
    owners = {step.node: owner for owner, step in owned_steps(record)}
    regions = (dict.fromkeys(owners[step.node] for step in steps) for steps in unstable_regions(record, judgement))
    for nodes in dict.fromkeys(map(tuple, regions)):
        region = [node for node in nodes if node.operator != "Constant"]  # as weights, they can be anonymized
        if all(map(record.has, _outside(region))):
            yield replace(_together(record, set(region), "none"), is_unstable=True)


def _group_cases(record: RunRecord, names: set[str], optimization: str) -> Iterator[ReproCase]:
    graph = record.graph
    is_inner = not names <= graph.nodes_by_name.keys()
    source = flattened(record) if is_inner else record
    members = {node for node in source.graph.nodes if node.name in names}
    if len(members) < len(names):
        raise InputError("No reproducer can be made: the result does not hold all the nodes of the group.")
    yield _together(source, members, optimization)
    # A finding names only data nodes, but a fusion may need the shape arithmetic around them.
    wider = _with_shape_arithmetic(source.graph, members)
    if wider != members and all(source.has(name) for node in wider for name in node.reads):
        yield _together(source, wider, optimization)
    if record.kernels is not None:
        yield ReproCase(graph.nodes, record.feeds, frozenset(), graph.outputs, optimization, is_group=True, whole=graph)


def _alone(record: RunRecord, node: Node, rerunner: Rerunner) -> ReproCase:
    """One node as the diff ran it: unoptimized, and with its real shapes."""
    node = node.exit.whole if node.exit else node
    alone = replace(node, captures=node.capture_labels)
    sources = {name: source for name, source in zip(alone.reads, node.reads, strict=True) if name}
    return ReproCase(
        [alone],
        {name: _read(record, source) for name, source in sources.items()},
        frozenset(name for name, source in sources.items() if record.is_constant(source)),
        [name for name in node.outputs if name],
        "none",
        opsets={node.domain: oldest_equal_opset(node)} if rerunner.runs_whole_models else {},
    )


def _together(record: RunRecord, members: set[Node], optimization: str) -> ReproCase:
    graph = record.graph
    nodes = [node for node in graph.nodes if node in members]
    made = [name for node in nodes for name in node.outputs if name]
    outside = _outside(nodes)
    # Only what no member reads, or what the rest of the model needs: another output could prevent the fusion.
    readers = {name: set(graph.consumers.get(name, ())) for name in made}
    outputs = [name for name in made if name in graph.outputs or readers[name] - members]
    given = {name: _read(record, name) for name in outside}
    constants = frozenset(filter(record.is_constant, outside))
    return ReproCase(nodes, given, constants, outputs or made[-1:], optimization, graph.declared, is_group=True)


def _outside(nodes: Sequence[Node]) -> list[str]:
    made = {"", *(name for node in nodes for name in node.outputs)}
    return list(dict.fromkeys(name for node in nodes for name in node.reads if name not in made))


def unstable_regions(record: RunRecord, judgement: NodeVerdict) -> list[list[NodeRecord]]:
    """The steps from the rounding to the unstable node, all before that node, and all before its wrong outputs."""
    path = [step for step in record.steps if step.node.name in judgement.path]
    return [path, record.leading_to(judgement.step.node.outputs), record.leading_to(judgement.impacts)]


def _with_shape_arithmetic(graph: Graph, members: set[Node]) -> set[Node]:
    host = {node for node in host_nodes(graph) if node.operator != "Constant"}
    found = set(members)
    for node in reversed(graph.nodes):
        if node in host and any(reader in found for name in node.outputs for reader in graph.consumers.get(name, ())):
            found.add(node)
    return found


def _read(record: RunRecord, name: str) -> Value:
    if not record.has(name):
        raise InputError(f"No reproducer can be made: the result does not hold {name!r}, which the culprit reads.")
    return record.value(name)
