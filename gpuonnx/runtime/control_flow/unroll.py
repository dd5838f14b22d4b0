"""Unrolls If, Loop, Scan, SequenceMap and function calls into the plain nodes that this run executes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from gpuonnx.errors import BeyondLimit, InvalidNode
from gpuonnx.graph.node import BaseGraph, Node, SubgraphOutput
from gpuonnx.graph.op_traits import is_random
from gpuonnx.graph.values import Declared
from gpuonnx.runtime.control_flow.scope import ExecutorView, MissingCondition, Scope, Unrolling
from gpuonnx.runtime.plan import PlannedNode

MAX_ITERATIONS = 100_000  # of one Loop or Scan, together with those inside it
MAX_OPEN_ITERATIONS = 10_000  # of a Loop that only its condition can end within that

# Runs the bodies of one operator, and returns the names of its results.
Control = Callable[[Scope], Unrolling[list[str]]]


def unrolled(plan: Sequence[PlannedNode], executor: ExecutorView) -> Iterator[PlannedNode]:
    """Yield the nodes to run. Each must run before the next is requested, since its results may decide that."""
    for at, planned in enumerate(plan):
        control = _find_control(planned.node) if planned.bodies else None
        if control and all(map(executor.has, planned.node.reads)) and not executor.has_kernel_for_body(planned.node):
            yield from _entered(planned, control, executor)
        else:
            executor.place = plan, at
            yield planned
            executor.place = None


def _entered(planned: PlannedNode, control: Control, executor: ExecutorView) -> Iterator[PlannedNode]:
    node, scope = planned.node, Scope(planned, executor, unrolled)
    try:
        results = yield from control(scope)
        if len(results) < len(node.outputs):
            raise InvalidNode(f"its body gives {len(results)} results, but must give {len(node.outputs)}")
    except InvalidNode as error:
        with_deps = replace(node, captures=(*node.captures, *scope.decisions))
        yield PlannedNode(with_deps, invalid=error, last_uses=planned.last_uses + scope.leftovers())
        return
    except MissingCondition as missing:
        results = [missing.args[0]] * len(node.outputs)
    closing = replace(
        node,
        inputs=(*results[: len(node.outputs)], *scope.decisions),
        captures=node.reads,
        bodies={},
        exit=SubgraphOutput(node, tuple(scope.decisions.values())),
    )
    yield PlannedNode(closing, last_uses=planned.last_uses + scope.leftovers())


def _find_control(node: Node) -> Control | None:
    """None for a node without bodies, and for the few whose bodies are left to the CPU."""
    if "" in node.bodies:
        return _call
    if node.operator == "If" and {"then_branch", "else_branch"} <= node.bodies.keys():
        return _if
    if node.operator == "Scan" and node.opset < 9:  # that version has a batch axis and sequence lengths
        return None
    return {"Loop": _loop, "Scan": _scan, "SequenceMap": _map}.get(node.operator) if "body" in node.bodies else None


def _call(scope: Scope) -> Unrolling[list[str]]:
    omitted = len(scope.node.bodies[""].inputs) - len(scope.node.inputs)
    return (yield from scope.body("", "", [*scope.node.inputs, *[""] * omitted]))


def _if(scope: Scope) -> Unrolling[list[str]]:
    branch = "then_branch" if scope.decide((*scope.node.inputs, "")[0], "cond") else "else_branch"
    return (yield from scope.body(branch, branch, []))


def _loop(scope: Scope) -> Unrolling[list[str]]:
    limit, condition = (*scope.node.inputs, "", "")[:2]
    state = list(scope.node.inputs[2:])
    declared = scope.node.bodies["body"].declared_outputs
    if len(declared) <= len(state):
        raise InvalidNode(f"its body has {len(declared)} outputs, but must have at least {1 + len(state)}")
    stacks = _Stacks(scope, declared[1 + len(state) :])
    yield from stacks.start()
    trips: Any = scope.decide(limit, "the trip count M") if limit else None
    condition = condition or (yield from scope.constant("", "condition", np.array(True)))
    is_open = trips is None or trips > MAX_ITERATIONS
    for iteration in range(MAX_OPEN_ITERATIONS + 1 if is_open else trips):
        if not scope.decide(condition, "the condition"):
            break
        if is_open and iteration == 1 and _has_fixed_condition(scope.node.bodies["body"]):
            end = "it never ends" if trips is None else f"it takes all of its {trips:,} iterations"
            raise BeyondLimit(f"its condition cannot change, so {end}; the limit is {MAX_ITERATIONS:,} iterations")
        if is_open and iteration == MAX_OPEN_ITERATIONS:
            raise BeyondLimit(
                f"it is still running after {MAX_OPEN_ITERATIONS:,} iterations, the limit for a Loop with no trip "
                f"count of at most {MAX_ITERATIONS:,}"
            )
        _count_iteration(scope)
        path = f"iteration {iteration}"
        given = [(yield from scope.constant(path, "counter", np.array(iteration, np.int64))), condition, *state]
        condition, *results = yield from scope.body("body", path, given)
        state = results[: len(state)]
        yield from stacks.add(path, results[len(state) :])
        scope.release({*given, *results} - {condition, *state})
    return [*state, *(yield from stacks.finish())]


def _has_fixed_condition(body: BaseGraph) -> bool:
    """Whether the body's condition output depends on nothing that changes between iterations."""
    changing = {declared.name for at, declared in enumerate(body.inputs) if at != 1}
    for node in body.nodes:
        if node.domain or node.operator == "Dropout" or is_random(node) or not changing.isdisjoint(node.reads):
            changing.update(filter(None, node.outputs))
    return body.outputs[0] not in changing


def _count_iteration(scope: Scope) -> None:
    if next(scope.iterations) >= MAX_ITERATIONS:
        raise BeyondLimit(f"it exceeds the limit of {MAX_ITERATIONS:,} iterations, which nested loops share")


def _scan(scope: Scope) -> Unrolling[list[str]]:
    node, attributes = scope.node, scope.node.attributes
    count = attributes.get("num_scan_inputs", 0)
    if not 0 < count <= len(node.inputs):
        raise InvalidNode(f"num_scan_inputs is {count}, but must be from 1 to its {len(node.inputs)} inputs")
    state, scanned = list(node.inputs[:-count]), node.inputs[-count:]
    declared = node.bodies["body"].declared_outputs[len(state) :]
    axes, backward = (_per_tensor(node, f"scan_input_{name}", count) for name in ("axes", "directions"))
    stacks = _Stacks(scope, declared)
    yield from stacks.start()
    length = _common_length([np.shape(scope.executor.outline(name)) for name in scanned], axes)
    if length > MAX_ITERATIONS:
        raise BeyondLimit(f"it scans {length:,} steps, but the limit is {MAX_ITERATIONS:,} iterations")
    for iteration in range(length):
        _count_iteration(scope)
        path, given = f"iteration {iteration}", list(state)
        for at, name in enumerate(scanned):
            position = np.array(length - 1 - iteration if backward[at] else iteration, np.int64)
            index = yield from scope.constant(path, f"index {at}", position)
            given.append((yield from scope.implicit_node("Gather", path, f"slice {at}", [name, index], axis=axes[at])))
            scope.release({index})
        results = yield from scope.body("body", path, given)
        state = results[: len(state)]
        yield from stacks.add(path, results[len(state) :])
        scope.release({*given, *results} - set(state))
    return [*state, *(yield from stacks.finish())]


def _map(scope: Scope) -> Unrolling[list[str]]:
    node, declared = scope.node, scope.node.bodies["body"].declared_outputs
    lengths = {name: len(held) for name in node.inputs if isinstance(held := scope.executor.outline(name), list)}
    if not node.inputs or node.inputs[0] not in lengths or len(set(lengths.values())) > 1:
        raise InvalidNode("its first input must be a sequence, and any other sequence must be as long")
    length = scope.decide((yield from scope.implicit_node("SequenceLength", "", "length", node.inputs[:1])), "a length")
    items: list[list[str]] = [[] for _ in declared]
    for iteration in range(length):
        _count_iteration(scope)
        path, given = f"iteration {iteration}", list(node.inputs)
        index = yield from scope.constant(path, "index", np.array(iteration, np.int64))
        for at, name in enumerate(node.inputs):
            if name in lengths:
                given[at] = yield from scope.implicit_node("SequenceAt", path, f"item {at}", [name, index])
        results = yield from scope.body("body", path, given)
        for kept, result in zip(items, results, strict=True):
            kept.append(result)
        scope.release({index, *given} - set(results))
    names = []
    for at, (kept, output) in enumerate(zip(items, declared, strict=True)):
        empty = {} if kept else {"dtype": int(ir.DataType.from_numpy(output.dtype or np.dtype(np.float32)))}
        op_type = "SequenceConstruct" if kept else "SequenceEmpty"
        names.append((yield from scope.implicit_node(op_type, "", f"sequence {at}", kept, **empty)))
    return names


def _per_tensor(node: Node, name: str, count: int) -> list[int]:
    values = list(node.attributes.get(name, [0] * count))
    if len(values) != count:
        raise InvalidNode(f"{name} is {values}, but must hold {count} values")
    return values


def _common_length(shapes: Sequence[tuple[int, ...]], axes: Sequence[int]) -> int:
    lengths = set()
    for shape, axis in zip(shapes, axes, strict=True):
        if not -len(shape) <= axis < len(shape):
            raise InvalidNode(f"scan_input_axes holds {axis}, but that input has rank {len(shape)}")
        lengths.add(shape[axis])
    if len(lengths) > 1:
        raise InvalidNode(f"the scanned inputs have lengths {sorted(lengths)}, which must be equal")
    return lengths.pop()


class _Stacks:
    """The scan outputs: each iteration's result, joined along a new axis."""

    def __init__(self, scope: Scope, declared: Sequence[Declared]) -> None:
        self._scope, self._declared = scope, declared
        self._axes = self._backward = [0] * len(declared)
        if scope.node.operator == "Scan":
            self._axes = _per_tensor(scope.node, "scan_output_axes", len(declared))
            self._backward = _per_tensor(scope.node, "scan_output_directions", len(declared))
        self._axis_names: list[str] = []
        self._layers: list[list[str]] = [[] for _ in declared]

    def start(self) -> Unrolling[None]:
        for at, axis in enumerate(self._axes):
            self._axis_names.append((yield from self._scope.constant("", f"axis {at}", np.array([axis], np.int64))))

    def add(self, path: str, results: Sequence[str]) -> Unrolling[None]:
        for at, pair in enumerate(zip(results, self._axis_names, strict=True)):
            self._layers[at].append((yield from self._scope.implicit_node("Unsqueeze", path, f"layer {at}", pair)))

    def finish(self) -> Unrolling[list[str]]:
        names = []
        for at, declared in enumerate(self._declared):
            layers, axis, backward = self._layers[at], self._axes[at], self._backward[at]
            if layers:
                joining = self._scope.implicit_node(
                    "Concat", "", f"stack {at}", layers[:: -1 if backward else 1], axis=axis
                )
            else:
                shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
                shape.insert(axis % (len(shape) + 1), 0)
                joining = self._scope.constant("", f"stack {at}", np.zeros(shape, declared.dtype or np.float32))
            names.append((yield from joining))
        return names
