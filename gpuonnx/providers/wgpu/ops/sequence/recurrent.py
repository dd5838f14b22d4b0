"""RNN, GRU and LSTM: for each time step, a matrix product and a cell shader that serve both directions."""

from functools import partial
from typing import Any

import numpy as np

from gpuonnx.graph.attributes.rnn import directions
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


def _recur(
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

    def given(name: str, tensor: Tensor | None, *shape: int) -> Tensor:
        if tensor is not None:
            prim.require_shape(name, tensor, shape)
        return tensor or prim.filled(ctx, shape, np.zeros(1, x.dtype))

    def laid_out(state: Tensor) -> Tensor:
        return prim.permute(ctx, state, [1, 0, 2]) if layout else state

    def first_state(name: str, tensor: Tensor | None) -> Tensor:
        state = laid_out(given(name, tensor, *((batch, ways) if layout else (ways, batch)), hidden))
        # ONNX leaves the last state of an empty sequence open. onnxruntime's is zero.
        formula, lengths = "choose(0.0, state, steps > 0)", ctx.view(reads["lengths"], (batch, 1))
        return elementwise(ctx, formula, np.float32, state=state, steps=lengths)

    if sequence_lens is not None:
        prim.require_shape("sequence_lens", sequence_lens, [batch])
        prim.require_within(ctx, "sequence_lens", sequence_lens, 0, steps)
    reads = {
        "from_x": multiply(ctx, ctx.view(x, (steps * batch, x.shape[2])), w, transpose_b=True),
        "bias": given("B", bias, ways, 2 * width),
        "lengths": sequence_lens or ctx.tensor(np.full(batch, steps), np.int32),
    }
    states = {"hidden": first_state("initial_h", initial_h)}
    if cell == "LSTM":
        reads["peepholes"] = given("P", peepholes, ways, 3 * hidden)
        states["cell"] = first_state("initial_c", initial_c)
    y = prim.filled(ctx, (batch, steps, ways, hidden) if layout else (steps, ways, batch, hidden), np.zeros(1, x.dtype))
    y_strides = prim.dense_strides(y.shape)
    params = {
        **{"steps": steps, "batch": batch, "hidden": hidden, "width": width},
        "backward_way": ways - 1 if passes[-1].backward else -1,
        "x_stride": (1, steps) if layout else (batch, 1),
        "y_stride": [y_strides[axis] for axis in ((1, 2, 0) if layout else (0, 1, 2))],
        "alpha": [activation.alpha for way in passes for activation in way.activations],
        "beta": [activation.beta for way in passes for activation in way.activations],
        "clip": float(clip) if clip > 0 else np.inf,  # a negative one is onnxruntime's way to say none
        "input_forget": input_forget,
    }
    formulas = tuple(tuple(_ACTIVATIONS[activation.name] for activation in way.activations) for way in passes)

    def advance(stage: str, step: int, products: dict[str, Tensor], writes: dict[str, Tensor]) -> None:
        threads, tensors, timed = ways * batch * hidden, reads | products, {**params, "step": step}
        prim.launch(ctx, "recurrent.wgsl", threads, tensors, states | writes, timed, stage=stage, formulas=formulas)

    r_candidate = None
    if cell == "GRU" and not linear_before_reset:
        r_candidate = prim.rearrange(
            ctx, Strided(r, prim.dense_strides(r.shape), 2 * hidden**2), (ways, hidden, hidden)
        )
    for step in range(steps):
        products = {"from_h": multiply(ctx, states["hidden"], r, transpose_b=True)}
        if r_candidate:
            reset = ctx.empty((ways, batch, hidden), np.float32)
            advance("reset", step, products, {"reset": reset})
            products["from_reset"] = multiply(ctx, reset, r_candidate, transpose_b=True)
        advance("GRU after reset" if r_candidate else cell, step, products, {"y": y})
    return [y, *(prim.convert(ctx, laid_out(state), x.dtype) for state in states.values())]


CELLS = [kernel("", cell, since=7)(partial(_recur, cell)) for cell in _GATES]
