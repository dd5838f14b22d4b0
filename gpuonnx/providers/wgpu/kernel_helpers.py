"""Kernels from one WGSL expression, and from a numpy function alone."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuonnx.errors import KernelError, Unsupported
from gpuonnx.providers.wgpu.context import Context
from gpuonnx.providers.wgpu.device.tensor import Tensor
from gpuonnx.providers.wgpu.primitives.strided import elementwise
from gpuonnx.runtime.provider.kernel import Kernel, kernel

# Names that the surrounding shader and `elementwise` already use.
_TAKEN = re.compile(r"ctx|dtype|formula|i|params|result|at\d+|at_rest")


def elementwise_kernel(
    domain: str,
    op_type: str,
    expression: str,
    *,
    inputs: Sequence[str] = ("x",),
    attributes: Mapping[str, float] | None = None,
    dtype: DTypeLike | None = None,
    since: int = 1,
    until: int | None = None,
    reference: Callable[..., Any] | None = None,
    kind: str | None = None,
) -> Kernel:
    """Make a Kernel that computes one WGSL expression for each element of its broadcast inputs.

    The expression reads `inputs` and `attributes` by name. `attributes` holds their defaults, which also give
    their types: f32 for a float, i32 for an int. The result has the first input's dtype unless one is given.
    `kind` is as for `kernel`.
    """
    names, defaults = inputs.split() if isinstance(inputs, str) else list(inputs), dict(attributes or {})
    every = [*names, *defaults]
    for name in every:
        if not name.isidentifier() or every.count(name) > 1 or _TAKEN.fullmatch(name):
            raise KernelError(f"{name!r} cannot name an input or attribute: it is taken, or is no identifier.")
    if not names or not all(isinstance(value, int | float | np.number) for value in defaults.values()):
        raise KernelError("An elementwise kernel needs at least one input, and its attributes must be numbers.")
    formula = re.sub(r"(?<![.\w])\w+", lambda word: "params.own_" * (word[0] in defaults) + word[0], expression)

    def function(ctx: Context, *tensors: Tensor | None, **given: Any) -> Tensor:
        operands = {name: tensor for name, tensor in zip(names, tensors, strict=True) if tensor}
        if len(operands) < len(names):
            raise KernelError(f"the node omits an input, but the expression needs all of {', '.join(names)}")
        params = {
            f"own_{name}": np.asarray(given.get(name, value), type(value))[()] for name, value in defaults.items()
        }
        return elementwise(ctx, formula, operands[names[0]].dtype if dtype is None else dtype, params, **operands)

    parameter = inspect.Parameter
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter(name, parameter.POSITIONAL_ONLY) for name in ["ctx", *names]]
        + [parameter(name, parameter.KEYWORD_ONLY, default=value) for name, value in defaults.items()]
    )
    with_defaults = partial(reference, **defaults) if reference and defaults else reference
    return kernel(domain, op_type, since, with_defaults, until=until, kind=kind)(function)


def cpu_kernel(
    domain: str, op_type: str, since: int = 1, *, until: int | None = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """Make a Kernel of `function(*arrays, **attributes)`, which returns arrays. Its nodes run on the CPU."""
    kernel(domain, op_type, since, until=until)  # checks the arguments where they are written

    def decline(ctx: Context, /, *inputs: Tensor | None, **attributes: Any) -> None:
        raise Unsupported(f"{op_type} is a CPU-only operator")

    return lambda function: replace(kernel(domain, op_type, since, function, until=until)(decline), cpu_only=True)
