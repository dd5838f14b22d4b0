"""Flattens a run of ONNX Runtime's optimized model: the nodes of each branch and iteration join those around them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.op_traits import PARAMETERS, SHAPE_OPS
from gpuonnx.providers.ort.profile.events import GraphEvent, KernelEvent, reason_for, tensor_bytes
from gpuonnx.providers.ort.profile.names import subgraphs, unmarked
from gpuonnx.providers.ort.profile.node_mapping import COPIES, Executed
from gpuonnx.providers.ort.profile.taken_path import Inlined, TakenPath, body_inputs, body_path, carried


@dataclass
class _Frame:
    """One execution of a graph of the optimized model."""

    own: Inlined
    place: str  # its path without iteration numbers, under which its weights are named
    names: dict[str, str]  # the paths of its inputs and weights, and of tensors that the model does not have
    outer: "_Frame | None" = None
    fallback: str = ""  # the path of the node whose body it is, if that is on the CPU
    made: set[str] = field(default_factory=set)
    copies: dict[str, str] = field(default_factory=dict)

    def tensor(self, name: str) -> str:
        if name in self.names:
            return self.names[name]
        return self.outer.tensor(name) if self.outer and name else name

    def fallback_crossed(self, path: str) -> str:
        """The nearest node on the CPU through which a tensor from outside comes into this graph."""
        if path in self.made or not self.outer:
            return ""
        return self.fallback or self.outer.fallback_crossed(path)


class UnrolledRun:
    """`executed` and `taken` name nodes and tensors by the same paths."""

    def __init__(
        self,
        graph: Graph,
        optimized: onnx.GraphProto,
        run: GraphEvent,
        fed: Mapping[str, int],
        reasons: Mapping[str, str],
    ) -> None:
        self.executed: list[Executed] = []
        self.given = dict(fed)  # the bytes of feeds and weights
        self.has_entered = False
        self.closed: set[str] = set()  # the op types of nodes whose bodies ran, but cannot be shown
        self._origin, self._reasons, self._sizes = run.origin, reasons, dict(fed)
        uploaded = _read_on_gpu(optimized, run)
        self._on_gpu = {name: name in uploaded for name in fed}  # weights are left out: each is where it is read
        main = Inlined.main(graph)
        self._run(_Frame(main, "", {}), optimized, run)
        self.taken = TakenPath(main)

    def _run(self, frame: _Frame, optimized: onnx.GraphProto, run: GraphEvent) -> list[str]:
        """Returns the paths of the graph's outputs."""
        own = frame.own
        own.first = len(self.executed)
        own.fold(optimized)
        for name in (name for node in optimized.node for name in node.output if name):
            frame.names[name] = own.tensor(name) or own.path + name
        for weight in optimized.initializer:
            path = frame.names.setdefault(weight.name, frame.place + weight.name)
            self.given.setdefault(path, tensor_bytes(ir.DataType(weight.data_type), weight.dims))
        for node, event in _matched(optimized, run):
            executed = self._describe(frame, node, event)
            if event.bodies and _can_enter(node, event):
                executed = self._enter(frame, node, event, executed)
            else:
                self.closed.update([node.op_type] if event.bodies else [])
                executed = replace(executed, inputs=(*self._reads(frame, node, event), *self._held(frame, node)))
            frame.made.update(executed.outputs)
            self._append(executed)
        return [frame.tensor(output.name) for output in optimized.output]

    def _describe(self, frame: _Frame, node: onnx.NodeProto, event: KernelEvent) -> Executed:
        sizes = [tensor.nbytes for tensor in event.outputs]
        launched = event.work if event.bodies and _can_enter(node, event) else event.all_work
        return Executed(
            name=unmarked(node.name),
            op_type=node.op_type,
            on_gpu=event.on_gpu,
            inputs=tuple(map(frame.tensor, node.input)),
            outputs=tuple(map(frame.tensor, node.output)),
            sizes=tuple(sizes) if len(sizes) > 1 else (event.output_bytes,),
            result=event.result,
            dtypes=tuple(tensor.dtype for tensor in event.inputs),
            start=event.start - self._origin,
            seconds=event.own_seconds,
            reason=reason_for(event.name, event.op_type, self._reasons),
            scope=frame.own.path,
            passes=tuple(work.timed_pass(node.op_type, self._origin) for work in launched),
        )

    def _append(self, node: Executed) -> None:
        self.executed.append(node)
        outputs = list(filter(None, node.outputs))
        self._sizes.update(zip(outputs, node.sizes, strict=False))
        self._on_gpu.update(dict.fromkeys(outputs, node.on_gpu and node.op_type not in ("MemcpyToHost", *SHAPE_OPS)))

    def _reads(self, frame: _Frame, node: onnx.NodeProto, event: KernelEvent) -> Iterator[str]:
        """A body takes its tensors from outside on the side where it reads them, with no Memcpy node to show it."""
        sizes = dict(zip(filter(None, node.input), (tensor.nbytes for tensor in event.inputs), strict=False))
        for at, name in enumerate(node.input):
            path = frame.tensor(name)
            if frame.outer and path not in frame.made and self._is_elsewhere(path, _reads_on_gpu(node, at, event)):
                if path not in frame.copies:
                    frame.copies[path] = self._copy(frame, path, sizes.get(name, 0), frame.fallback_crossed(path))
                path = frame.copies[path]
            yield path

    def _is_elsewhere(self, path: str, on_gpu: bool) -> bool:
        return self._on_gpu.get(path, on_gpu) != on_gpu

    def _copy(self, frame: _Frame, path: str, size: int, fallback: str) -> str:
        op_type, copy = COPIES[self._on_gpu[path]], f"{frame.own.path}(copy {len(self.executed)})"
        self._append(Executed("", op_type, True, (path,), (copy,), (size,), fallback=fallback))
        return copy

    def _held(self, frame: _Frame, node: onnx.NodeProto) -> list[str]:
        """The tensors on the GPU that a node's bodies may read. They live until it ends, whichever branch runs."""
        return [path for path in map(frame.tensor, _captures(node)) if self._on_gpu.get(path)]

    def _enter(self, frame: _Frame, node: onnx.NodeProto, event: KernelEvent, executed: Executed) -> Executed:
        """Add the nodes of the bodies that ran. Returns the node itself, as one that passes on their results."""
        self.has_entered = True
        holder, own = frame.own.producer(next(filter(None, executed.outputs), "")) or (frame.own, None)
        own = own if own and own.op_type == node.op_type else None
        path = holder.path + own.name if own else f"{holder.path}({executed.name or node.op_type})"
        is_loop, bodies = node.op_type == "Loop", subgraphs(node)
        scanned = next((x.i for x in node.attribute if x.name == "num_scan_inputs"), 0)
        key = _branch(bodies, event.bodies[0]) if node.op_type == "If" else "body"
        assert key is not None
        state = list(executed.inputs[carried(node.op_type, len(bodies[key].input), scanned)])
        kept, results = [], []
        for number, run in enumerate(event.bodies):
            prefix = body_path(path, node.op_type, key, number)
            inlined = holder.enter(own, key, number) if own else Inlined(None, prefix, {}, holder)
            given = body_inputs(prefix, node.op_type, state, scanned)
            self._on_gpu |= {name: event.on_gpu and not is_loop for name in given if name not in state}
            names = dict(zip((declared.name for declared in bodies[key].input), given, strict=False))
            inner = _Frame(inlined, f"{frame.place}{executed.name}/{key}/", names, frame, "" if event.on_gpu else path)
            results = self._run(inner, bodies[key], run)
            for at, result in enumerate(results):  # they go to the node's own side, and a condition to the host
                if self._is_elsewhere(result, event.on_gpu and not (is_loop and at == 0)):
                    results[at] = self._copy(inner, result, self._sizes.get(result, 0), inner.fallback)
            state = results[: len(state)]
            kept += results[len(state) :]
        passed = results if node.op_type == "If" else state[is_loop:]
        reads = [name for name in executed.inputs if name not in self.given or self._on_gpu.get(name)]
        inputs = (*passed, *kept, *reads, *self._held(frame, node))
        return replace(executed, inputs=inputs, passes_on=len(passed), body_path=path)


def _matched(graph: onnx.GraphProto, run: GraphEvent) -> Iterator[tuple[onnx.NodeProto, KernelEvent]]:
    """Unnamed nodes are matched with their events by their order."""
    waiting: dict[tuple[str, str], deque[onnx.NodeProto]] = defaultdict(deque)
    for node in graph.node:
        waiting[node.name, node.op_type].append(node)
    for event in run.nodes:
        if named := waiting[event.name, event.op_type] or waiting["", event.op_type]:
            yield named.popleft(), event


def _branch(bodies: Mapping[str, onnx.GraphProto], run: GraphEvent) -> str | None:
    """The branch that holds exactly the nodes that ran, unless both do."""
    keys = [key for key, body in bodies.items() if len(body.node) == len(run.nodes) == len(list(_matched(body, run)))]
    return keys[0] if len(keys) == 1 else None


def _can_enter(node: onnx.NodeProto, event: KernelEvent) -> bool:
    if node.op_type == "If":
        return _branch(subgraphs(node), event.bodies[0]) is not None
    # A Scan before opset 9 has one more input, the sequence lengths.
    return node.op_type in ("Loop", "Scan") and len(subgraphs(node)["body"].input) == len(node.input)


def _captures(node: onnx.NodeProto) -> list[str]:
    found = []
    for body in subgraphs(node).values():
        own = {x.name for x in body.input} | {x.name for x in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        found += [name for inner in body.node for name in (*inner.input, *_captures(inner)) if name not in own]
    return list(dict.fromkeys(found))


def _reads_on_gpu(node: onnx.NodeProto, at: int, event: KernelEvent) -> bool:
    is_condition = (node.op_type, at) in (("If", 0), ("Loop", 1))
    is_parameter = is_condition or at in PARAMETERS.get(node.op_type, ())
    return event.on_gpu and node.op_type != "MemcpyFromHost" and not is_parameter


def _read_on_gpu(graph: onnx.GraphProto, run: GraphEvent) -> set[str]:
    """A feed goes where the main graph's nodes read it, or else where the nodes are whose bodies read it."""
    direct, in_bodies = defaultdict(list), defaultdict(list)
    for node, event in _matched(graph, run):
        for at, name in enumerate(node.input):
            direct[name].append(_reads_on_gpu(node, at, event))
        for name in _captures(node):
            in_bodies[name].append(event.on_gpu)
    indirect = {name for name, sides in in_bodies.items() if name not in direct and all(sides)}
    return indirect | {name for name, sides in direct.items() if any(sides)}
