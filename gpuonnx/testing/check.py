"""Runs a kernel against its reference, and shrinks a case that fails."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import defs, helper, numpy_helper

from gpuonnx.errors import Error, InputError
from gpuonnx.graph.extract import IR_VERSION
from gpuonnx.graph.schema import find_schema
from gpuonnx.graph.values import Array, type_proto
from gpuonnx.providers.wgpu.device.adapters import Adapter
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.session import Session
from gpuonnx.testing.cases import KernelCase, Space, special_values
from gpuonnx.text import count, printable


class CheckFailed(Error, AssertionError):
    """A kernel fails, or could not be checked. `diff` is the run of the case at `sizes`, with its inputs."""

    def __init__(self, message: str, sizes: Mapping[str, int], diff: Diff) -> None:
        super().__init__(printable(message))
        self.sizes = dict(sizes)
        self.diff = diff


@dataclass(frozen=True, repr=False)
class CheckSummary:
    """The result of `check_kernel`: the kernel's `op_type`, and how many cases it `passed`."""

    op_type: str
    passed: int
    skipped: dict[str, int]
    """How many cases the kernel declined or the reference could not compute, by reason."""

    def __repr__(self) -> str:
        skipped = [f"Skipped {count(number, 'case')}: {reason}" for reason, number in self.skipped.items()]
        return printable("\n".join([f"{self.op_type} passes {count(self.passed, 'case')}.", *skipped]))


def check_kernel(
    kernel: Kernel,
    inputs: Callable[..., Sequence[Any]] | None = None,
    *,
    attributes: Mapping[str, Any] | None = None,
    outputs: int = 1,
    dtype: DTypeLike = np.float32,
    special: Sequence[float] | None = None,
    opset: int | None = None,
    kernels: Iterable[Kernel] = (),
    adapter: int | str | Adapter | None = None,
    seed: int = 0,
) -> CheckSummary:
    """Judge and sanitize a kernel over awkward shapes and special values. Raises CheckFailed with the smallest case.

    Args:
        kernel: The kernel, which needs a reference unless the CPU has its operator.
        inputs: A function of named sizes, such as `lambda m, k, n: [(m, k), (k, n)]`. A shape is filled with
            random values, an array is used as it is, and None omits an input. By default each input that the
            kernel requires has the shape (rows, columns). Each size takes 23 values from 0 to 1,025.
        attributes: The node's attributes.
        outputs: How many outputs the node has.
        dtype: The type of the random inputs.
        special: The values to plant in them. By default zeros, small and large values, infinities and NaN.
        opset: By default the kernel's first; for a standard operator its last.
        kernels: Your other kernels that this one calls.
        adapter: As for a Session.
        seed: For the random values and sizes.
    """
    if not isinstance(kernel, Kernel):
        raise InputError(f"{kernel!r} is not a Kernel. Decorate the function with @gpuonnx.kernel.")
    inputs, dtype = inputs or _equal_shapes(kernel, attributes or {}), np.dtype(dtype)
    if not callable(inputs):
        raise InputError("inputs must be a function of named sizes, such as lambda m, k, n: [(m, k), (k, n)].")
    names = [name for name, size in inspect.signature(inputs).parameters.items() if size.default is size.empty]
    space = Space(inputs, names, dtype, special_values(dtype) if special is None else special, seed)
    version = opset or (kernel.since if kernel.domain else kernel.until or defs.onnx_opset_version())
    if not kernel.serves(version):
        raise InputError(f"opset is {version}, which the kernel does not serve.")
    everything = [*kernels, kernel]

    def run(case: KernelCase) -> Diff:
        model, feeds = _model(kernel, version, space.arrays(case), attributes or {}, outputs)
        return Session(model, adapter=adapter, kernels=everything, progress=False).diff(feeds, sanitize=True)

    passed, skipped = 0, Counter[str]()
    for case in space.cases():
        diff = run(case)
        if reason := _skip_reason(diff):
            skipped[reason] += 1
        elif _fails(diff):
            raise _failure(kernel, *_shrunk(space, run, case, diff))
        else:
            passed += 1
    if not passed:
        first = next(space.cases())
        raise CheckFailed(
            f"No case of {kernel.op_type} could be checked: {next(iter(skipped))}", first.sizes, run(first)
        )
    return CheckSummary(kernel.op_type, passed, dict(skipped))


def _equal_shapes(kernel: Kernel, attributes: Mapping[str, Any]) -> Callable[..., Sequence[Any]]:
    schema = find_schema(kernel.domain, kernel.op_type, kernel.until or defs.onnx_opset_version())
    _, *parameters = inspect.signature(kernel.function).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    number = sum(p.name not in attributes and not (schema and p.name in schema.attributes) for p in required)
    return lambda rows, columns: [(rows, columns)] * max(number, 1)


def _model(
    kernel: Kernel, opset: int, arrays: Sequence[Array | None], attributes: Mapping[str, Any], outputs: int
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    reads = ["" if array is None else f"input{at}" for at, array in enumerate(arrays)]
    writes = [f"output{at}" for at in range(outputs)]
    feeds = {name: array for name, array in zip(reads, arrays, strict=True) if array is not None}
    node = helper.make_node(kernel.op_type, reads, writes, name=kernel.op_type, domain=kernel.domain)
    node.attribute.extend(
        helper.make_attribute(name, numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value)
        for name, value in attributes.items()
    )
    declared = [helper.make_value_info(name, type_proto(array.dtype, array.shape)) for name, array in feeds.items()]
    graph = helper.make_graph([node], "check", declared, list(map(helper.make_empty_tensor_value_info, writes)))
    imports = [helper.make_opsetid(kernel.domain, opset)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=imports), feeds


def _skip_reason(diff: Diff) -> str:
    """Why the case is skipped, if it is. One that the reference cannot compute may be invalid."""
    (node,) = diff.to_dict()["nodes"]
    if node["verdict"] == "unchecked" and not diff._judgements[0].is_vacuous:  # an empty case tests the shapes
        return str(node["reason"])
    if node["verdict"] == "error" and (diff.culprits[0].cpu_rejects or node["outputs"][0] not in diff.trace):
        return str(node["message"].splitlines()[-1])
    return ""


def _fails(diff: Diff) -> bool:
    return not _skip_reason(diff) and any(finding.verdict in ("mismatch", "error") for finding in diff.culprits)


def _shrunk(space: Space, run: Callable[[KernelCase], Diff], case: KernelCase, diff: Diff) -> tuple[KernelCase, Diff]:
    while found := next(((other, d) for other in space.simpler(case) if _fails(d := run(other))), None):
        case, diff = found
    return case, diff


def _failure(kernel: Kernel, case: KernelCase, diff: Diff) -> CheckFailed:
    settings = [f"{name}={size}" for name, size in case.sizes.items()]
    if case.special is not None:
        settings.append(f"{case.special} in input {case.target}")
    values = [
        f"{name} = {np.array2string(array.ravel(), separator=', ')}"
        for name, array in diff.trace.feeds.items()
        if 0 < array.size <= 4
    ]
    headline = f"{kernel.op_type} fails. The smallest case found: {', '.join(settings) or 'the given inputs'}."
    return CheckFailed("\n".join([headline, diff.culprits[0].message, *values]), case.sizes, diff)
