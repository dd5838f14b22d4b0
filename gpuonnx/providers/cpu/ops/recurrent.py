"""RNN, GRU and LSTM.

onnx.reference ignores sequence_lens, clip and most activations. onnxruntime has no layout 1, and gives
ThresholdedRelu a default alpha of 0.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpuonnx.errors import InvalidNode
from gpuonnx.graph.attributes.rnn import Activation, directions
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Array, DType

_ACTIVATIONS: dict[str, Callable[[Array, float, float], Any]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "Elu": lambda x, alpha, beta: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, alpha, beta: np.where(x < 0, alpha * x, x),
    "Relu": lambda x, alpha, beta: np.maximum(x, 0),
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "Sigmoid": lambda x, alpha, beta: np.exp(-np.logaddexp(0, -x)),
    "Softplus": lambda x, alpha, beta: np.logaddexp(0, x),
    "Softsign": lambda x, alpha, beta: x / (1 + np.abs(x)),
    "Tanh": lambda x, alpha, beta: np.tanh(x),
    "ThresholdedRelu": lambda x, alpha, beta: np.where(x < alpha, 0, x),
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _recurrent(
    node: Node, x: Array, w: Array, r: Array, *optional: Array | None, **attributes: Any
) -> tuple[Array, ...]:
    chosen = {name: value for name, value in attributes.items() if name.startswith("activation")}
    passes, batch_first = directions(node.op_type, attributes["direction"], **chosen), attributes.get("layout", 0)
    inputs = (x.swapaxes(0, 1) if batch_first else x).astype(np.promote_types(x.dtype, np.float32))
    steps, batch, features = inputs.shape
    ways, hidden = len(passes), attributes.get("hidden_size") or r.shape[2]
    width = _GATES[node.op_type] * hidden

    checked = partial(_checked, inputs.dtype)
    bias, lengths, initial_h, initial_c, peepholes = [*optional, *[None] * 5][:5]
    w, r = checked("W", w, (ways, width, features)), checked("R", r, (ways, width, hidden))
    bias, peepholes = checked("B", bias, (ways, 2 * width)), checked("P", peepholes, (ways, 3 * hidden))
    lengths = checked("sequence_lens", lengths, (batch,), steps).astype(int)
    if ((lengths < 0) | (lengths > steps)).any() or attributes.get("clip") == 0:
        raise InvalidNode(f"sequence_lens must be in [0, {steps}], and clip must be positive")
    state_shape = (batch, ways, hidden) if batch_first else (ways, batch, hidden)
    states = np.stack([checked("initial_h", initial_h, state_shape), checked("initial_c", initial_c, state_shape)])

    h, c = states.swapaxes(1, 2) if batch_first else states  # views, so `states` ends up with the last values
    y = np.zeros((steps, ways, batch, hidden), inputs.dtype)
    for way, direction in enumerate(passes):
        cell = partial(_cell, node, r[way], bias[way, width:], peepholes[way], direction.activations)
        from_x = inputs @ w[way].T + bias[way, :width]
        _run_direction(cell, from_x, lengths, direction.backward, h[way], c[way], y[:, way])
    outputs = y.transpose(2, 0, 1, 3) if batch_first else y, *states
    return tuple(value.astype(x.dtype, order="C") for value in outputs)


def _checked(dtype: DType, name: str, value: Array | None, shape: tuple[int, ...], default: int = 0) -> Array:
    if value is not None and value.shape != shape:
        raise InvalidNode(f"{name} has shape {list(value.shape)}, but must have {list(shape)}")
    return np.full(shape, default, dtype) if value is None else value.astype(dtype)


def _run_direction(
    cell: Callable[..., Any], from_x: Array, lengths: Array, backward: bool, h: Array, c: Array, y: Array
) -> None:
    """Update the states `h` and `c` and fill `y`, in place. An empty sequence's states become zero."""
    h[lengths == 0] = c[lengths == 0] = 0
    for time in reversed(range(len(y))) if backward else range(len(y)):
        live = time < lengths
        h[live], c[live] = cell(from_x[time, live], h[live], c[live])
        y[time, live] = h[live]


def _cell(
    node: Node, r: Array, bias: Array, peepholes: Array, roles: Sequence[Activation], x: Array, h: Array, c: Array
) -> tuple[Array, Array]:
    def activate(role: int, value: Array, clip: float = node.attributes.get("clip", np.inf)) -> Any:
        clipped = np.clip(value, -clip, clip) if clip > 0 else value
        return _ACTIVATIONS[roles[role].name](clipped, roles[role].alpha, roles[role].beta)

    from_h = h @ r.T + bias
    gates = np.split(x + from_h, _GATES[node.op_type], 1)
    if node.op_type == "RNN":
        return activate(0, gates[0]), c
    if node.op_type == "GRU":
        keep, reset, last = activate(0, gates[0]), activate(0, gates[1]), slice(2 * h.shape[1], None)
        is_linear = node.attributes.get("linear_before_reset")
        recalled = reset * from_h[:, last] if is_linear else (reset * h) @ r[last].T + bias[last]
        return (1 - keep) * activate(1, x[:, last] + recalled) + keep * h, c
    to_input, to_output, to_forget = np.split(peepholes, 3)
    input_gate = activate(0, gates[0] + to_input * c)
    keep = 1 - input_gate if node.attributes.get("input_forget") else activate(0, gates[2] + to_forget * c)
    c = keep * c + input_gate * activate(1, gates[3])
    # As in onnxruntime, clip applies to the gates and not to the cell.
    return activate(0, gates[1] + to_output * c) * activate(2, c, np.inf), c


OVERRIDES = dict.fromkeys(_GATES, _recurrent)
