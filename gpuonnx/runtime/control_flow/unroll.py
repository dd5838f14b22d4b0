"""Turns nodes with bodies into the plain nodes that this run takes through them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.node import SubgraphOutput
from gpuonnx.runtime.control_flow.operators import Control, find_control
from gpuonnx.runtime.control_flow.scope import Live, Scope, Stalled
from gpuonnx.runtime.plan import PlannedNode


def unrolled(tasks: Sequence[PlannedNode], live: Live) -> Iterator[PlannedNode]:
    """Each task must have run before the next is asked for: which comes next depends on its results."""
    for task in tasks:
        control = find_control(task.node) if task.bodies else None
        if control and all(map(live.has, task.node.reads)) and not live.has_kernel_for_body(task.node):
            yield from _entered(task, control, live)
        else:
            yield task


def _entered(task: PlannedNode, control: Control, live: Live) -> Iterator[PlannedNode]:
    node, scope = task.node, Scope(task, live, unrolled)
    try:
        results = yield from control(scope)
        if len(results) < len(node.outputs):
            raise InvalidNode(f"its body gives {len(results)} results, but must give {len(node.outputs)}")
    except InvalidNode as error:
        steered = replace(node, captures=(*node.captures, *scope.decisions))
        yield PlannedNode(steered, invalid=error, last_uses=task.last_uses + scope.leftovers())
        return
    except Stalled as missing:
        results = [missing.args[0]] * len(node.outputs)
    closing = replace(
        node,
        inputs=(*results[: len(node.outputs)], *scope.decisions),
        captures=node.reads,
        bodies={},
        exit=SubgraphOutput(node, tuple(scope.decisions.values())),
    )
    yield PlannedNode(closing, last_uses=task.last_uses + scope.leftovers())
