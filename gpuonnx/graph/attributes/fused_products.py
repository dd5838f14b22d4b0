"""What onnxruntime fuses into a matrix product or a convolution."""

from collections.abc import Sequence

from gpuonnx.errors import Unsupported
from gpuonnx.graph.attributes.shapes import Shaped, require

_PARAMETERS = {
    **dict.fromkeys(["", "Relu", "Sigmoid", "Tanh"], ()),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
}


def activation_parameters(activation: str, values: Sequence[float]) -> dict[str, float]:
    """The values, by the names that the standard operator gives them as attributes."""
    if activation not in _PARAMETERS:
        raise Unsupported(f"its activation is {activation!r}")
    names = _PARAMETERS[activation]
    require(len(values) >= len(names), f"{activation} is given {len(values)} parameters, but needs {len(names)}")
    return dict(zip(names, values, strict=False))


def batch_order(a: Shaped, b: Shaped) -> list[int]:
    """The axes under transBatchA or transBatchB: the first one moves to just before the last."""
    rank = len(a.shape)
    require(rank == len(b.shape) > 2, "to transpose a batch, A and B must have one rank, of at least 3")
    return [*range(1, rank - 1), 0, rank - 1]
