"""Opens a saved result."""

import os

from gpuonnx.results.diff import Diff
from gpuonnx.results.samples import SampledDiff
from gpuonnx.results.trace import Trace
from gpuonnx.storage.read import read_samples


def load(path: str | os.PathLike[str]) -> Diff | Trace:
    """The Diff or Trace that `save` wrote. It needs neither a GPU nor the model.

    Tensors are read when they are used, so leave the file where it is. Raises a FileError for one that is cut short,
    damaged, foreign or of a newer format.
    """
    diffs = {}
    for sample in read_samples(path):
        if sample.pure is None:
            return Trace(sample.record)
        diff = Diff(sample.record, sample.pure, sample.judgements, sample.replaced, sample.outputs)
        if sample.name is None:
            return diff
        diffs[sample.name] = diff
    return SampledDiff(diffs)
