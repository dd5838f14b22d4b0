"""Operators computed here in numpy, a family to a module.

A module's OVERRIDES replace both engines, and its CORRECTIONS replace onnx.reference alone. Each maps
an operator to `function(node, *inputs, **attributes)`, which returns a value, or a tuple for several outputs,
or raises Unsupported to leave the node to the engines.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Literal

from gpuonnx.errors import Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.schema import all_attributes
from gpuonnx.graph.values import Value

Table = Literal["OVERRIDES", "CORRECTIONS"]


def from_table(table: Table, node: Node, inputs: Sequence[Value]) -> list[Value]:
    function = _functions(table).get(node.operator)
    if function is None:
        raise Unsupported(node.operator)
    result = function(node, *inputs, **all_attributes(node))
    return list(result[: len(node.outputs)]) if isinstance(result, tuple) else [result]


def table_inputs(node: Node) -> tuple[int, ...]:
    """The inputs that the operator's function widens by itself, a part at a time, since they may be huge."""
    function = _functions("OVERRIDES").get(node.operator) or _functions("CORRECTIONS").get(node.operator)
    return getattr(function, "tables", ())


@cache
def _functions(table: Table) -> Mapping[str, Callable[..., Value]]:
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]
    return {operator: function for module in modules for operator, function in getattr(module, table, {}).items()}
