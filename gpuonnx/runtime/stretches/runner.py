"""Gives the executor each node's results from a stretch that has run ahead of it."""

from collections.abc import Callable, Sequence

from gpuonnx.errors import Failure, ProviderError
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.runtime.stretches.planner import Stretch, StretchPlanner
from gpuonnx.runtime.stretches.shapes import Types, type_of

# A stretch's results are all in memory at once, in the provider and here.
_BUDGET_SHARE, _MIN_BYTES, _MAX_BYTES = 0.25, 8 << 20, 256 << 20


class StretchRunner:
    """A result counts only if the node's inputs in the stretch are those that the executor has for it."""

    def __init__(
        self, planner: StretchPlanner, budget: float, is_alone: Callable[[Node], bool], when_idle: Callable[[], None]
    ) -> None:
        """`when_idle` is called once the provider has run the model's last node."""
        self._planner, self._is_alone, self._when_idle = planner, is_alone, when_idle
        self._limit = min(max(budget * _BUDGET_SHARE, _MIN_BYTES), _MAX_BYTES)
        self.failures: list[Failure] = []
        self._nodes: tuple[Node, ...] = ()
        self._waiting: dict[Node, Types] = {}  # those that the executor has not reached
        self._on_device: set[Node] = set()
        self._tensors: dict[str, Value] = {}
        self._last_users: dict[str, Node] = {}
        self._producers: dict[str, tuple[Node, Types]] = {}

    def __call__(
        self, executor: Executor, step: NodeRecord, plan: Sequence[PlannedNode], at: int
    ) -> Sequence[Value] | None:
        """The results of the node at this place in the plan, or None if it must run alone."""
        node = step.node
        if node not in self._waiting or not self._has_same_inputs(node, executor):
            self._start(executor, plan, at)
        if self._waiting.pop(node, None) is None:
            return None
        results = [self._tensors.get(name) for name in node.outputs]
        for name in {name for name in node.reads + node.outputs if self._last_users.get(name) is node}:
            del self._tensors[name]
        if node not in self._on_device:
            return None
        step.stretch = self._nodes
        return results

    def _has_same_inputs(self, node: Node, executor: Executor) -> bool:
        changed = [name for name in node.reads if name and not same(executor.value(name), self._tensors[name])]
        for producer, inputs in (self._producers[name] for name in changed if name in self._producers):
            if producer not in self._on_device:  # the provider's CPU fallback differs from the reference
                self._planner.keep_apart(producer, inputs, any_shape=True)
        return not changed

    def _start(self, executor: Executor, plan: Sequence[PlannedNode], at: int) -> None:
        self._waiting, self._tensors = {}, {}
        while True:
            upcoming = map(plan.__getitem__, range(at, len(plan)))
            stretch = self._planner.plan(upcoming, executor, self._limit, self._is_alone)
            if len(stretch.nodes) < 2 and not stretch.has_unknown_shapes:
                return
            try:
                self._run(stretch)
            except ProviderError as error:
                self._planner.split(stretch, error.failure)
                self.failures.append(error.failure)
            else:
                if stretch.following is None and plan[-1].node is executor.graph.nodes[-1]:
                    self._when_idle()
                return

    def _run(self, stretch: Stretch) -> None:
        nodes, planner = tuple(stretch.nodes), self._planner
        results, on_device = planner.provider.run_stretch(nodes, stretch.given, stretch.constants, stretch.nbytes)
        self._nodes, self._waiting, self._on_device = nodes, dict(stretch.nodes), set(on_device)
        self._tensors = tensors = {**stretch.given, **results}
        self._last_users = {name: node for node in nodes for name in node.reads + node.outputs if name}
        self._producers = {name: (node, inputs) for node, inputs in stretch.nodes.items() for name in node.outputs}
        for node, inputs in stretch.nodes.items():
            if any(stretch.made[name] not in (None, type_of(tensors[name])) for name in node.outputs if name):
                planner.keep_apart(node, inputs, any_shape=False)  # its shape misleads the arithmetic after it
                break
            planner.shapes.observe(node, [*map(tensors.get, node.reads)], [*map(tensors.get, node.outputs)])
