"""Decides where a stretch ends."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from gpuonnx.errors import Cause, Failure, InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import SHAPE_OPS, parameter_positions
from gpuonnx.graph.values import Value
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.plan import PlannedNode
from gpuonnx.runtime.provider.abilities import RunsStretches
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.provider.kernel_log import KernelLog
from gpuonnx.runtime.stretches.shapes import ShapePredictor, TensorType, Types, type_of

_MAX_NODES = 512  # onnxruntime's time to load a model grows faster than its node count
_MAX_PARAMETER_SIZE = 128


@dataclass
class Stretch:
    """Consecutive nodes of the provider's. The shape arithmetic between them is done beforehand, and fed."""

    nodes: dict[Node, Types] = field(default_factory=dict)  # with the types of their inputs
    given: dict[str, Value] = field(default_factory=dict)  # what they read from outside
    constants: set[str] = field(default_factory=set)  # those that are the same in every run
    made: dict[str, TensorType | None] = field(default_factory=dict)
    nbytes: int = 0  # of the constants and the results
    following: Node | None = None  # the first node that is left out

    @property
    def has_unknown_shapes(self) -> bool:
        return None in self.made.values()


class StretchPlanner:
    """A Session has one. It keeps its cuts, so that later runs find the same stretches, which are still loaded."""

    def __init__(self, provider: RunsStretches, cpu: Provider) -> None:
        self.provider, self._cpu = provider, cpu
        self.shapes = ShapePredictor()
        self._cuts: set[str] = set()  # the nodes that start a stretch
        self._apart: set[Hashable] = set()  # the kinds of node that run alone

    def plan(
        self, upcoming: Iterable[PlannedNode], executor: Executor, limit: float, is_alone: Callable[[Node], bool]
    ) -> Stretch:
        """As many of the upcoming nodes as fit into `limit` bytes, and whose shapes can be known beforehand."""
        forecast = _Forecast(executor)
        stretch = forecast.stretch
        for planned in upcoming:
            node = stretch.following = planned.node
            if planned.bodies or not all(map(forecast.has, node.reads)) or (stretch.nodes and node.name in self._cuts):
                return stretch
            if len(stretch.nodes) == _MAX_NODES or any(stretch.made.get(name, True) is None for name in node.reads):
                fits = False
            elif planned.on_host:
                fits = forecast.compute(planned, self._cpu)
            elif planned.on_cpu or is_alone(node) or not (types := self._types(node, forecast)):
                return stretch
            else:
                fits = forecast.add(node, *types, limit)
            if not fits:
                self._cuts.add(node.name)
                return stretch
        stretch.following = None
        return stretch

    def _types(self, node: Node, forecast: "_Forecast") -> tuple[Types, Types] | None:
        """Those of the node's inputs and outputs, or None if it cannot join the stretch."""
        inputs = tuple(map(forecast.type_of, node.reads))
        given = {at: name for at, name in enumerate(node.reads) if name}
        is_apart = {_kind(node, inputs), _kind(node, inputs, any_shape=True)} & self._apart
        positions = [at for at in parameter_positions(node) if at in given]
        if (
            is_apart
            or any(inputs[at] is None for at in given)
            or any(given[at] in forecast.stretch.made for at in positions)
        ):
            return None
        parameters = {at: forecast.value(given[at]) for at in positions}
        if any(value.size > _MAX_PARAMETER_SIZE for value in parameters.values()):
            return None
        outputs = self.shapes.outputs(node, inputs, parameters)
        can_pass = all(self.provider.can_pass(each.dtype) for each in inputs + outputs if each)
        return (inputs, outputs) if can_pass else None

    def split(self, stretch: Stretch, failure: Failure) -> None:
        """After a failure: take out the node that it names, or else halve the stretch."""
        nodes = list(stretch.nodes)
        # Each further try of a hang would take the whole timeout.
        named = [node for node in nodes if node.name == failure.node or failure.cause == Cause.HANG or len(nodes) <= 2]
        self._apart.update(_kind(node, stretch.nodes[node]) for node in named)
        if not named:
            self._cuts.update(node.name for node in (nodes[len(nodes) // 2], stretch.following) if node)

    def keep_apart(self, node: Node, inputs: Types, any_shape: bool) -> None:
        """Run such nodes alone from now on."""
        self._apart.add(_kind(node, inputs, any_shape))


def _kind(node: Node, inputs: Types, any_shape: bool = False) -> Hashable:
    return node.signature, any_shape, tuple(each and each.dtype for each in inputs) if any_shape else inputs


class _Forecast:
    """What is known of each tensor while a stretch is put together."""

    def __init__(self, executor: Executor) -> None:
        self.stretch = Stretch()
        self._executor = executor
        self._on_host: dict[str, Value] = {}
        self._constants: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.stretch.made or name in self._on_host or self._executor.has(name)

    def value(self, name: str) -> Value:
        return self._on_host[name] if name in self._on_host else self._executor.value(name)

    def type_of(self, name: str) -> TensorType | None:
        return self.stretch.made[name] if name in self.stretch.made else type_of(self.value(name))

    def compute(self, planned: PlannedNode, cpu: Provider) -> bool:
        """Do a node's shape arithmetic, if that needs no result of the stretch."""
        node, inputs = planned.node, []
        for name in node.reads:
            if name not in self.stretch.made:
                inputs.append(self.value(name))
            elif node.operator in SHAPE_OPS and (made := self.stretch.made[name]):
                inputs.append(np.broadcast_to(np.zeros((), made.dtype), made.shape))
            else:
                return False
        try:
            self._on_host.update(zip(node.outputs, cpu.execute(node, inputs, KernelLog()), strict=True))
        except (InvalidNode, Unsupported, MemoryError):
            return False
        self._constants.update(node.outputs if planned.constant else ())
        return True

    def add(self, node: Node, inputs: Types, outputs: Types, limit: float) -> bool:
        """Add the node, if it fits. The first one's weights always do."""
        stretch = self.stretch
        new = {name: self.value(name) for name in node.reads if name and name not in stretch.made}
        constants = {name for name in new if self._is_constant(name)} - stretch.constants
        weights = sum(new[name].nbytes for name in constants)
        # Rounded up, so that a stretch keeps its end while a cache grows from step to step.
        results = sum(1 << (math.prod(each.shape) * each.dtype.itemsize - 1).bit_length() for each in outputs if each)
        if results + (stretch.nbytes + weights if stretch.nodes else 0) > limit:
            return False
        stretch.nodes[node] = inputs
        stretch.given |= new
        stretch.constants |= constants
        stretch.made |= {name: made for name, made in zip(node.outputs, outputs, strict=True) if name}
        stretch.nbytes += weights + results
        return True

    def _is_constant(self, name: str) -> bool:
        return name in self._constants if name in self._on_host else self._executor.is_constant(name)
