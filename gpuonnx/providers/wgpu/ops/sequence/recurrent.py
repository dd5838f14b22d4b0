"""RNN, GRU and LSTM: for each time step, a matrix product and a cell shader that serve both directions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.rnn import directions
from gpuonnx.graph.values import DType
from gpuonnx.providers.wgpu import primitives as prim
from gpuonnx.providers.wgpu.ops.linalg.matmul import multiply
from gpuonnx.providers.wgpu.primitives import Context, Strided, Tensor, elementwise, kernel, require

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATIONS = {
    "Affine": "alpha * x + beta",
    "Elu": "choose(x, alpha * exp_minus_one(x), less_f32(x, 0.0))",
    "HardSigmoid": "clip_to_unit(alpha * x + beta)",
    "LeakyRelu": "choose(x, alpha * x, less_f32(x, 0.0))",
    "Relu": "max_f32(x, 0.0)",
    "ScaledTanh": "alpha * hyperbolic_tangent(beta * x)",
    "Sigmoid": "logistic(x)",
    "Softplus": "soft_plus(x)",
    "Softsign": "div_f32(x, 1.0 + abs(x))",
    "Tanh": "hyperbolic_tangent(x)",
    "ThresholdedRelu": "choose(x, 0.0, less_f32(x, alpha))",
}


def _recurrent(
    cell: str,
    ctx: Context,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float = np.inf,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    **activations: Any,
) -> list[Tensor]:
    passes = directions(cell, direction, **activations)
    require(x.ndim == r.ndim == 3, f"X has rank {x.ndim} and R rank {r.ndim}, but both must have rank 3")
    require(clip != 0, "clip is 0, but must be positive")
    steps, batch = x.shape[1::-1] if layout else x.shape[:2]
    ways, hidden = len(passes), r.shape[2] if hidden_size is None else hidden_size
    width = _GATES[cell] * hidden
    prim.require_shape("W", w, (ways, width, x.shape[2]))
    prim.require_shape("R", r, (ways, width, hidden))
    lengths = sequence_lens or ctx.tensor(np.full(batch, steps), np.int32)
    if sequence_lens is not None:
        prim.require_shape("sequence_lens", lengths, [batch])
        prim.require_within(ctx, "sequence_lens", lengths, 0, steps)

    or_zeros = partial(_or_zeros, ctx, x.dtype)
    from_x = multiply(ctx, ctx.view(x, (steps * batch, x.shape[2])), w, transpose_b=True)
    reads = {"from_x": from_x, "bias": or_zeros("B", bias, (ways, 2 * width)), "lengths": lengths}
    state_shape = (batch, ways, hidden) if layout else (ways, batch, hidden)
    states = {"hidden": _initial_state(ctx, or_zeros("initial_h", initial_h, state_shape), lengths, layout)}
    if cell == "LSTM":
        reads["peepholes"] = or_zeros("P", peepholes, (ways, 3 * hidden))
        states["cell"] = _initial_state(ctx, or_zeros("initial_c", initial_c, state_shape), lengths, layout)
    y = or_zeros("Y", None, (batch, steps, ways, hidden) if layout else (steps, ways, batch, hidden))

    params = {
        **{"steps": steps, "batch": batch, "hidden": hidden, "width": width, "input_forget": input_forget},
        "backward_way": ways - 1 if passes[-1].backward else -1,
        "x_stride": (1, steps) if layout else (batch, 1),
        "y_stride": [prim.dense_strides(y.shape)[axis] for axis in ((1, 2, 0) if layout else (0, 1, 2))],
        "alpha": [activation.alpha for way in passes for activation in way.activations],
        "beta": [activation.beta for way in passes for activation in way.activations],
        "clip": float(clip) if clip > 0 else np.inf,  # onnxruntime takes a negative one for none
    }
    formulas = tuple(tuple(_ACTIVATIONS[activation.name] for activation in way.activations) for way in passes)

    def run_cell(stage: str, step: int, products: dict[str, Tensor], writes: dict[str, Tensor]) -> None:
        tensors = reads | products, states | writes
        threads, at_step = ways * batch * hidden, {**params, "step": step}
        prim.launch(ctx, "recurrent.wgsl", threads, *tensors, at_step, stage=stage, formulas=formulas)

    if cell == "GRU" and not linear_before_reset:
        _run_reset_first_gru(ctx, run_cell, steps, states["hidden"], r, y)
    else:
        for step in range(steps):
            run_cell(cell, step, {"from_h": multiply(ctx, states["hidden"], r, transpose_b=True)}, {"y": y})
    return [y, *(prim.convert(ctx, _swap_layout(ctx, state, layout), x.dtype) for state in states.values())]


def _or_zeros(ctx: Context, dtype: DType, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    if tensor is not None:
        prim.require_shape(name, tensor, shape)
    return tensor or prim.filled(ctx, shape, np.zeros(1, dtype))


def _swap_layout(ctx: Context, state: Tensor, layout: int) -> Tensor:
    """Between the node's layout and the shader's, [direction, batch, hidden]."""
    return prim.permute(ctx, state, [1, 0, 2]) if layout else state


def _initial_state(ctx: Context, given: Tensor, lengths: Tensor, layout: int) -> Tensor:
    """ONNX leaves the last state of an empty sequence open. onnxruntime's is zero."""
    state, steps = _swap_layout(ctx, given, layout), ctx.view(lengths, (lengths.size, 1))
    return elementwise(ctx, "choose(0.0, state, steps > 0)", np.float32, state=state, steps=steps)


def _run_reset_first_gru(
    ctx: Context, run_cell: Callable[..., None], steps: int, state: Tensor, r: Tensor, y: Tensor
) -> None:
    """The reset gate applies before the candidate's matrix product, so each step takes two of each."""
    ways, _, hidden = state.shape
    r_candidate = prim.rearrange(ctx, Strided(r, prim.dense_strides(r.shape), 2 * hidden**2), (ways, hidden, hidden))
    for step in range(steps):
        products = {"from_h": multiply(ctx, state, r, transpose_b=True)}
        reset = ctx.empty(state.shape, np.float32)
        run_cell("reset", step, products, {"reset": reset})
        products["from_reset"] = multiply(ctx, reset, r_candidate, transpose_b=True)
        run_cell("GRU after reset", step, products, {"y": y})


CELLS = [kernel("", cell, since=7)(partial(_recurrent, cell)) for cell in _GATES]
