"""If, Loop, Scan and function calls. Each runs its bodies, and returns the names of the node's results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpuonnx.errors import BeyondLimit, InvalidNode
from gpuonnx.graph.graph import Declared, Graph
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import is_random
from gpuonnx.runtime.control_flow.scope import Scope, Tasks

MAX_ITERATIONS = 100_000  # of one Loop or Scan, together with those inside it
MAX_OPEN_ITERATIONS = 10_000  # of a Loop that only its condition can end within that

Control = Callable[[Scope], Tasks[list[str]]]


def find_control(node: Node) -> Control | None:
    """None for a node without bodies, and for the few whose bodies are left to the CPU."""
    if "" in node.bodies:
        return _call
    if node.operator == "Scan" and node.opset < 9:  # that version has a batch axis and sequence lengths
        return None
    needed, control = _CONTROLS.get(node.operator, (set(), None))
    return control if needed <= node.bodies.keys() else None


def _call(scope: Scope) -> Tasks[list[str]]:
    omitted = len(scope.node.bodies[""].inputs) - len(scope.node.inputs)
    return (yield from scope.body("", "", [*scope.node.inputs, *[""] * omitted]))


def _if(scope: Scope) -> Tasks[list[str]]:
    branch = "then_branch" if scope.decide((*scope.node.inputs, "")[0], "cond") else "else_branch"
    return (yield from scope.body(branch, branch, []))


def _loop(scope: Scope) -> Tasks[list[str]]:
    limit, condition = (*scope.node.inputs, "", "")[:2]
    state = list(scope.node.inputs[2:])
    declared = scope.node.bodies["body"].declared_outputs
    if len(declared) <= len(state):
        raise InvalidNode(f"its body has {len(declared)} outputs, but must have at least {1 + len(state)}")
    stacks = yield from _Stacks.start(scope, declared[1 + len(state) :])
    trips: Any = scope.decide(limit, "the trip count M") if limit else None
    condition = condition or (yield from scope.constant("", "condition", np.array(True)))
    is_open = trips is None or trips > MAX_ITERATIONS
    for turn in range(MAX_OPEN_ITERATIONS + 1 if is_open else trips):
        if not scope.decide(condition, "the condition"):
            break
        if is_open and turn == 1 and _has_fixed_condition(scope.node.bodies["body"]):
            end = "it never ends" if trips is None else f"it takes all of its {trips:,} iterations"
            raise BeyondLimit(f"its condition cannot change, so {end}; the limit is {MAX_ITERATIONS:,} iterations")
        if is_open and turn == MAX_OPEN_ITERATIONS:
            raise BeyondLimit(
                f"it is still running after {MAX_OPEN_ITERATIONS:,} iterations, the limit for a Loop with no trip "
                f"count of at most {MAX_ITERATIONS:,}"
            )
        _count_iteration(scope)
        path = f"iteration {turn}"
        given = [(yield from scope.constant(path, "counter", np.array(turn, np.int64))), condition, *state]
        condition, *results = yield from scope.body("body", path, given)
        state = results[: len(state)]
        yield from stacks.add(path, results[len(state) :])
        scope.release({*given, *results} - {condition, *state})
    return [*state, *(yield from stacks.finish())]


def _has_fixed_condition(body: Graph) -> bool:
    """Whether a body that has answered true to a true condition must always do so."""
    changing = {declared.name for at, declared in enumerate(body.inputs) if at != 1}
    for node in body.nodes:
        if node.domain or node.operator == "Dropout" or is_random(node) or not changing.isdisjoint(node.reads):
            changing.update(filter(None, node.outputs))
    return body.outputs[0] not in changing


def _count_iteration(scope: Scope) -> None:
    if next(scope.iterations) >= MAX_ITERATIONS:
        raise BeyondLimit(f"it passes the limit of {MAX_ITERATIONS:,} iterations, which nested loops share")


def _scan(scope: Scope) -> Tasks[list[str]]:
    node, attributes = scope.node, scope.node.attributes
    count = attributes.get("num_scan_inputs", 0)
    if not 0 < count <= len(node.inputs):
        raise InvalidNode(f"num_scan_inputs is {count}, but must be from 1 to its {len(node.inputs)} inputs")
    state, scanned = list(node.inputs[:-count]), node.inputs[-count:]
    declared = node.bodies["body"].declared_outputs[len(state) :]
    axes, backward = (_per_tensor(node, f"scan_input_{name}", count) for name in ("axes", "directions"))
    stacks = yield from _Stacks.start(
        scope, declared, *(_per_tensor(node, f"scan_output_{name}", len(declared)) for name in ("axes", "directions"))
    )
    length = _common_length([np.shape(scope.live.outline(name)) for name in scanned], axes)
    if length > MAX_ITERATIONS:
        raise BeyondLimit(f"it scans {length:,} steps, but the limit is {MAX_ITERATIONS:,} iterations")
    for turn in range(length):
        _count_iteration(scope)
        path, given = f"iteration {turn}", list(state)
        for at, name in enumerate(scanned):
            position = np.array(length - 1 - turn if backward[at] else turn, np.int64)
            index = yield from scope.constant(path, f"index {at}", position)
            given.append((yield from scope.glue("Gather", path, f"slice {at}", [name, index], axis=axes[at])))
            scope.release({index})
        results = yield from scope.body("body", path, given)
        state = results[: len(state)]
        yield from stacks.add(path, results[len(state) :])
        scope.release({*given, *results} - set(state))
    return [*state, *(yield from stacks.finish())]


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

    def __init__(self, scope: Scope, declared: Sequence[Declared], axes: Sequence[int], backward: Sequence[int]):
        self._scope = scope
        self._outputs = list(zip(declared, axes, backward, strict=True))
        self._axis_names: list[str] = []
        self._layers: list[list[str]] = [[] for _ in declared]

    @classmethod
    def start(
        cls, scope: Scope, declared: Sequence[Declared], axes: Sequence[int] = (), backward: Sequence[int] = ()
    ) -> Tasks["_Stacks"]:
        stacks = cls(scope, declared, axes or [0] * len(declared), backward or [0] * len(declared))
        for at, (_, axis, _) in enumerate(stacks._outputs):
            stacks._axis_names.append((yield from scope.constant("", f"axis {at}", np.array([axis], np.int64))))
        return stacks

    def add(self, path: str, results: Sequence[str]) -> Tasks[None]:
        for at, pair in enumerate(zip(results, self._axis_names, strict=True)):
            self._layers[at].append((yield from self._scope.glue("Unsqueeze", path, f"layer {at}", pair)))

    def finish(self) -> Tasks[list[str]]:
        names = []
        for at, ((declared, axis, backward), layers) in enumerate(zip(self._outputs, self._layers, strict=True)):
            if layers:
                joining = self._scope.glue("Concat", "", f"stack {at}", layers[:: -1 if backward else 1], axis=axis)
            else:
                shape = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
                shape.insert(axis % (len(shape) + 1), 0)
                joining = self._scope.constant("", f"stack {at}", np.zeros(shape, declared.dtype or np.float32))
            names.append((yield from joining))
        return names


_CONTROLS: dict[str, tuple[set[str], Control]] = {
    "If": ({"then_branch", "else_branch"}, _if),
    "Loop": ({"body"}, _loop),
    "Scan": ({"body"}, _scan),
}
