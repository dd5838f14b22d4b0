"""Checks the value that a user puts in a tensor's place."""

import copy

import numpy as np

from gpuonnx.errors import InputError
from gpuonnx.graph.values import Value, describe


def replacement(old: Value, value: Value, name: str) -> Value:
    """A private copy of `value`. For a tensor it has the old dtype, and a single number fills the old shape."""
    if not isinstance(old, np.ndarray):
        return copy.deepcopy(value)
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            new = np.array(np.broadcast_to(given, old.shape) if given.ndim == 0 else given, old.dtype, order="C")
        if value is None or (old.dtype.kind in "biu" and not (new == given).all()):
            raise ValueError(f"{old.dtype.name} cannot represent these values")
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"The tensor {name!r}, {describe(old)}, cannot be replaced with that: {error}") from error
    return new
