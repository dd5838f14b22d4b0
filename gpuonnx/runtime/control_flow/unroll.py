"""Turns nodes with bodies into the plain nodes that this run takes through them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.node import Exit
from gpuonnx.runtime.control_flow.operators import Control, find_control
from gpuonnx.runtime.control_flow.scope import Live, Scope, Stalled
from gpuonnx.runtime.plan import Task


def unrolled(tasks: Sequence[Task], live: Live) -> Iterator[Task]:
    """Each task must have run before the next is asked for: which comes next depends on its results."""
    for task in tasks:
        control = find_control(task.node) if task.bodies else None
        if control and all(map(live.has, task.node.reads)) and not live.runs_whole(task.node):
            yield from _entered(task, control, live)
        else:
            yield task


def _entered(task: Task, control: Control, live: Live) -> Iterator[Task]:
    node, scope = task.node, Scope(task, live, unrolled)
    try:
        results = yield from control(scope)
        if len(results) < len(node.outputs):
            raise InvalidNode(f"its body gives {len(results)} results, but must give {len(node.outputs)}")
    except InvalidNode as error:
        steered = replace(node, captures=(*node.captures, *scope.decisions))
        yield Task(steered, invalid=error, last_uses=task.last_uses + scope.leftovers())
        return
    except Stalled as missing:
        results = [missing.args[0]] * len(node.outputs)
    closing = replace(
        node,
        inputs=(*results[: len(node.outputs)], *scope.decisions),
        captures=node.reads,
        bodies={},
        exit=Exit(node, tuple(scope.decisions.values())),
    )
    yield Task(closing, last_uses=task.last_uses + scope.leftovers())
