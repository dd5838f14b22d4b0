"""Saves a comparison of two models: as a diff of the graph of layers, and one more document with the rest."""

import os
from typing import Annotated

import msgspec

from gpuonnx.analysis.two_models.findings import LayerFacts, LayerReport
from gpuonnx.results.file import schema
from gpuonnx.results.file.archive import Reader
from gpuonnx.results.file.read import output_error
from gpuonnx.results.file.sample import Sample
from gpuonnx.results.file.write import output_entry, write_samples

LAYERS = "layers.json"


class LayersEntry(msgspec.Struct):
    """Part of the format, under the same rules as the index."""

    layers: list[LayerFacts]  # one for each step
    outputs: list[tuple[int | str, Annotated[list[schema.OutputEntry], msgspec.Meta(min_length=1)]]]  # by sample
    sample: int | str  # whose tensors the file holds
    tolerance: Annotated[float, msgspec.Meta(ge=0)]
    unaligned: list[str]
    missing_outputs: list[str]
    extra_outputs: list[str]
    is_onnx: bool
    impact_samples: schema.Count
    blank_outputs: list[str] = []
    unvisited: list[str] = []


_COPIED = LayersEntry.__struct_fields__[2:]


def write_layers(path: str | os.PathLike[str], report: LayerReport) -> None:
    outputs = [(name, list(map(output_entry, rows))) for name, rows in report.outputs.items()]
    entry = LayersEntry(list(report.facts), outputs, *(getattr(report, name) for name in _COPIED))
    sample = Sample(report.candidate, report.reference, report.verdicts)
    write_samples(path, [sample], {LAYERS: msgspec.to_builtins(entry)})


def read_layers(path: str | os.PathLike[str], sample: Sample) -> LayerReport | None:
    """None if the file holds another kind of result."""
    reader = Reader(path)
    if not reader.has(LAYERS):
        return None
    try:
        entry = msgspec.convert(reader.document(LAYERS), LayersEntry)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise reader.damaged(f"its layers break the format: {error}") from error
    outputs = {name: list(map(output_error, rows)) for name, rows in entry.outputs}
    if sample.cpu_run is None or len(entry.layers) != len(sample.judgements) or entry.sample not in outputs:
        raise reader.damaged("its layers do not fit its run")
    copied = {name: getattr(entry, name) for name in _COPIED}
    return LayerReport(sample.record, sample.cpu_run, sample.judgements, entry.layers, outputs, **copied)
