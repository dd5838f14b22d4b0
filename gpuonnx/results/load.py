"""Opens a saved result."""

import os

from gpuonnx.files_in_use import LOADED_RUN, MODEL, FilesInUse
from gpuonnx.results.decoding.diff import DecodeDiff
from gpuonnx.results.diff import Diff
from gpuonnx.results.file.layers import read_layers
from gpuonnx.results.file.read import read_samples
from gpuonnx.results.file.sample import Sample
from gpuonnx.results.model_comparison import ModelComparison
from gpuonnx.results.multi_sample import SampledDiff
from gpuonnx.results.trace import Trace


def load(path: str | os.PathLike[str]) -> Diff | Trace | ModelComparison:
    """Open the Diff, Trace or ModelComparison that `save` wrote. It needs no GPU, no onnxruntime and no model file.

    Tensors are read when they are used, so leave the file where it is. Raises a FileError for one that is truncated,
    damaged, foreign or of a newer format.
    """
    samples = read_samples(path)
    layers = read_layers(path, samples[0])
    result = ModelComparison(layers, FilesInUse()) if layers else _result(samples)
    files = result._files
    for record in filter(None, [samples[0].record, samples[0].cpu_run]):
        if isinstance(model := record.settings.get("model"), str) and os.path.isfile(model):  # noqa: PTH113
            files.add(model, MODEL)
    files.add(path, LOADED_RUN)
    result._file_role = LOADED_RUN  # the whole may be saved over its file, but not one sample or trace of it
    return result


def _result(samples: list[Sample]) -> Diff | Trace:
    diffs = {}
    for sample in samples:
        if sample.cpu_run is None:
            return Trace(sample.record)
        diff = Diff(sample.record, sample.cpu_run, sample.judgements, sample.replaced, sample.outputs)
        if sample.name is None:
            return diff
        diffs[sample.name] = diff
    return DecodeDiff(diffs, log) if (log := samples[0].decoding) else SampledDiff(diffs)
