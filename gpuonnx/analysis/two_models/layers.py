"""Cuts both models into layers at the aligned tensors, and decides which layer answers for each QDQ pair."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpuonnx.analysis.numerics.operators.table import copies_values, has_products
from gpuonnx.analysis.two_models.counterparts import Counterparts, converted
from gpuonnx.analysis.two_models.model_run import ModelRun, data_reads
from gpuonnx.graph.node import Node
from gpuonnx.graph.op_traits import parameter_positions
from gpuonnx.graph.quantization import is_quantized
from gpuonnx.graph.values import Value, is_float, is_half, same
from gpuonnx.runtime.record import NodeRecord


@dataclass(eq=False)
class Layer:
    """The steps of each model that lead from aligned tensors to the next aligned result."""

    node: Node  # the reference's that gives it its name
    results: Mapping[str, str]  # the reference's tensor for each of the candidate's
    sources: Mapping[str, str]  # likewise; some of the candidate's are dequantized copies
    steps: Sequence[NodeRecord]  # the candidate's
    reference_steps: Sequence[NodeRecord]
    reference_sources: Sequence[str]
    is_lossy: bool  # whether it is meant to differ: quantized, or in half precision
    # These two hold the reference's names for tensors that the candidate passes through a QDQ pair.
    charged: set[str] = field(default_factory=set)  # the pairs that count as its own error
    needs: set[str] = field(default_factory=set)  # the pairs that stay while it is quantized

    @property
    def key(self) -> str:
        return next(iter(self.results.values()))


def cut(reference: ModelRun, candidate: ModelRun, known: Counterparts, is_onnx: bool) -> list[Layer]:
    """The layers, in the candidate's running order."""
    readable = known.pairs | {
        name: known.pairs[c.source] for name, c in known.copies.items() if c.source in known.pairs
    }
    earlier = {other for name, other in known.pairs.items() if name not in candidate.producers}
    layers = []
    for step in candidate.record.steps:
        results = {name: known.pairs[name] for name in step.node.outputs if name in known.pairs}
        reference_steps, reference_sources = reference.steps_to(results.values(), earlier)
        earlier.update(results.values())
        if not reference_steps:
            continue
        steps, sources = candidate.steps_to(results, readable)
        named = _main_node([each.node for each in reference_steps], reference, is_onnx)
        is_lossy = _is_lossy(candidate, steps) or _is_lossy(reference, reference_steps)
        read = {name: readable[name] for name in sources}
        layers.append(Layer(named, results, read, steps, reference_steps, reference_sources, is_lossy))
    _assign_pairs(layers, candidate, known)
    return layers


def _main_node(nodes: Sequence[Node], run: ModelRun, is_onnx: bool) -> Node:
    """The last matrix product or convolution, or else the last node that does more than reshape."""

    def only_reshapes(node: Node) -> bool:
        result = run.value(node.outputs[0])
        return any(same(converted(run.value(name), result), result) for name in data_reads(node))

    products = (node for node in nodes[::-1] if is_onnx and has_products(node))
    return next(products, None) or next((node for node in nodes[:0:-1] if not only_reshapes(node)), nodes[0])


def _is_lossy(run: ModelRun, steps: Sequence[NodeRecord]) -> bool:
    names = (name for step in steps for name in (*data_reads(step.node), *step.node.outputs) if name)
    return any(is_quantized(step.node) for step in steps) or any(_is_narrow(run.value(name)) for name in names)


def _is_narrow(value: Value) -> bool:
    return is_half(value) or "float8" in str(getattr(value, "dtype", ""))


def _assign_pairs(layers: Sequence[Layer], candidate: ModelRun, known: Counterparts) -> None:
    """A pair is charged to the layer before it if that is quantized, and else to the quantized layers after it."""
    copies: dict[str, str] = {}
    for name, trip in known.copies.items():
        copies.setdefault(trip.source, name)
    quantized = {layer for layer in layers if _is_quantized_layer(layer, candidate, known, copies)}
    producers = {name: layer for layer in layers for name in layer.results}
    readers: dict[str, list[Layer]] = {}
    for layer in layers:
        for name in layer.sources.keys() & known.copies.keys():
            readers.setdefault(known.original(name), []).append(layer)
    for name in copies.keys() & known.pairs.keys():
        producer, after = producers.get(name), [layer for layer in readers.get(name, []) if layer in quantized]
        if producer and (producer in quantized or not after):
            owners, after = (
                [] if _only_repeats(producer, copies[name], candidate, known) else [producer],
                [producer, *after],
            )
        else:
            owners = after = after or readers.get(name, [])
        for layer in owners:
            layer.charged.add(known.pairs[name])
        for layer in after:
            layer.needs.add(known.pairs[name])
            layer.is_lossy = True


def _is_quantized_layer(layer: Layer, candidate: ModelRun, known: Counterparts, copies: Mapping[str, str]) -> bool:
    """It has quantized weights, or every float that it reads or writes goes through a pair."""
    if any(is_quantized(step.node) for step in layer.steps):
        return True
    made = {name for step in layer.steps for name in step.node.outputs}
    reads = [
        name
        for step in layer.steps
        for at, name in enumerate(step.node.reads)
        if name and name not in made and at not in parameter_positions(step.node) and is_float(candidate.value(name))
    ]
    is_fed_copies = bool(reads) and all(name in known.copies for name in reads)
    return is_fed_copies and (all(name in copies for name in layer.results) or has_products(layer.node))


def _only_repeats(layer: Layer, copy: str, candidate: ModelRun, known: Counterparts) -> bool:
    """Whether it moves values that are already quantized, and quantizes them again to the same steps."""

    def settings(name: str) -> list[Value]:
        return [candidate.value(each) for each in known.copies[name].steps[-1].node.inputs[1:]]

    sources = [name for name in layer.sources if is_float(candidate.value(name))]
    is_moving = bool(sources) and all(copies_values(step.node) for step in layer.steps)
    return is_moving and all(name in known.copies and same(settings(name), settings(copy)) for name in sources)
