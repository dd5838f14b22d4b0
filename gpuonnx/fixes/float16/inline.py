"""Inlines a model's functions, so that each call gets its own types and the weights passed to it are converted."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.origins import set_module
from gpuonnx.graph.io.save import editable, graph_of
from gpuonnx.graph.node import BaseGraph

_NAME = "gpuonnx.name"  # a node's name, kept in its metadata while the inliner renames it


def inlined(graph: Graph) -> Graph:
    """Each node from a function is named by its path, as in a run of the original. A few calls cannot be inlined."""
    if not any(node.function for node in graph.all_nodes()):
        return graph
    model = editable(graph)
    shared = set(model.functions)
    _copy_functions(graph, model.graph, model, "", "")
    InlinePass(lambda function: function.identifier() not in shared)(model)
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    for node in model.graph.all_nodes():
        node.name = node.metadata_props.pop(_NAME)
    return graph_of(model)


def _copy_functions(graph: BaseGraph, copy: ir.Graph, model: ir.Model, node_prefix: str, tensor_prefix: str) -> None:
    """Give each call its own copy of the function, with the names that it will have once inlined."""
    for node, twin in zip(graph.nodes, copy, strict=True):
        name = twin.metadata_props[_NAME] = node_prefix + node.name
        for value in twin.outputs if tensor_prefix else ():
            value.name = value.name and tensor_prefix + value.name
        if tensor_prefix and node.origin.module is not None:
            set_module(twin, node.origin.module)
        if node.function and _can_inline(twin, node.function, model):
            function = node.function.clone()
            function.overload = twin.overload = f"gpuonnx_{len(model.functions)}"
            model.functions[function.identifier()] = function
            del function.outputs[len(twin.outputs) :]
            _copy_functions(node.bodies[""], function.graph, model, f"{name}/", f"{tensor_prefix}{node.name}/")
        elif not node.function:
            for key, body in node.bodies.items():
                inner = twin.attributes[key].as_graph()
                for value in {*inner.inputs, *inner.initializers.values()} if tensor_prefix else ():
                    value.name = f"{tensor_prefix}{value.name}"
                _copy_functions(body, inner, model, "", tensor_prefix)


def _can_inline(call: ir.Node, function: ir.Function, model: ir.Model) -> bool:
    has_other_opset = any(model.opset_imports.get(key, own) != own for key, own in function.opset_imports.items())
    takes_graph = any(each.type == ir.AttributeType.GRAPH for each in call.attributes.values())
    passes_input_on = any(output.producer() is None for output in function.outputs)
    fits = len(call.inputs) <= len(function.inputs) and len(call.outputs) <= len(function.outputs)
    return fits and not (has_other_opset or takes_graph or passes_input_on)
