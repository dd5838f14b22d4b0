"""What the attributes of RNN, GRU and LSTM mean."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpuonnx.errors import InvalidNode, Unsupported

_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# The defaults of each one's alpha and beta. Affine and ScaledTanh are not ONNX operators, so they have none.
_COEFFICIENTS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    "Affine": (None, None),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "LeakyRelu": (0.01,),
    "ScaledTanh": (None, None),
    "ThresholdedRelu": (1.0,),
}


@dataclass(frozen=True)
class Activation:
    name: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Direction:
    backward: bool
    activations: Sequence[Activation]  # f, g and h, as far as the cell has them


def directions(
    op_type: str,
    direction: str,
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Direction]:
    if direction not in _BACKWARD:
        raise InvalidNode(f"direction is {direction!r}, but must be one of {', '.join(_BACKWARD)}")
    backward, each = _BACKWARD[direction], len(_DEFAULT_ACTIVATIONS[op_type])
    names = list(activations or _DEFAULT_ACTIVATIONS[op_type] * len(backward))
    # RNN's default names two, whatever the direction.
    if len(names) != each * len(backward) and (op_type, len(names)) != ("RNN", 2):
        raise InvalidNode(f"activations is {names}, but must name {each * len(backward)} functions")
    known = {name.lower(): name for name in _COEFFICIENTS}
    given, resolved = (iter(activation_alpha), iter(activation_beta)), []
    for asked in names[: each * len(backward)]:
        if (name := known.get(asked.lower())) is None:
            raise InvalidNode(f"activations names {asked!r}, but must choose from {', '.join(sorted(_COEFFICIENTS))}")
        found = [next(values, default) for values, default in zip(given, _COEFFICIENTS[name], strict=False)]
        if None in found:
            raise Unsupported(f"{name} is given no alpha or beta, for which ONNX has no default")
        resolved.append(Activation(name, *(float(value or 0) for value in found)))
    return [Direction(back, resolved[at * each : (at + 1) * each]) for at, back in enumerate(backward)]
