"""Logs a node's passes and scratch tensors as plain data, without keeping any buffer alive."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from gpuonnx.graph.values import DType, dtype_name
from gpuonnx.providers.wgpu.device.shaders import Binding
from gpuonnx.providers.wgpu.device.tensor import BufferStorage, Held, Tensor, named_tensors
from gpuonnx.runtime.provider.kernel_log import KernelLog, Pass, Scratch


class KernelLogger:
    """Tensors are identified by number until `close`: only then is it known which of them are outputs."""

    def __init__(self, kernel_log: KernelLog, input_names: Sequence[str], inputs: Sequence[Held]) -> None:
        self._kernel_log = kernel_log
        given = list(named_tensors(input_names, inputs))
        self._names = {at: name for at, (name, _) in enumerate(given)}
        self._numbers = WeakKeyDictionary({tensor.storage: at for at, (_, tensor) in enumerate(given)})
        self._first_made = len(given)
        self._made: dict[int, tuple[str, DType, tuple[int, ...], int]] = {}
        self._passes: list[tuple[str, int | None, tuple[int, ...], list[tuple[Binding, int]]]] = []

    def __len__(self) -> int:
        return len(self._passes)

    def tensor(self, op_type: str, tensor: Tensor) -> int:
        if tensor.storage not in self._numbers:
            number = self._numbers[tensor.storage] = self._first_made + len(self._made)
            self._made[number] = op_type, tensor.dtype, tensor.shape, tensor.nbytes
        return self._numbers[tensor.storage]

    def shader(self, wgsl: str) -> int:
        shaders = self._kernel_log.shaders
        if wgsl not in shaders:
            shaders.append(wgsl)
        return shaders.index(wgsl)

    def add_pass(
        self, op_type: str, shader: int | None, grid: tuple[int, ...], bound: Sequence[tuple[Binding, Tensor]]
    ) -> None:
        numbered = [(binding, self.tensor(op_type, tensor)) for binding, tensor in bound]
        self._passes.append((op_type, shader, grid, numbered))

    def close(self, output_names: Sequence[str], outputs: Sequence[Held]) -> None:
        names, scratch = self._names, self._kernel_log.scratch
        for name, tensor in named_tensors(output_names, outputs):
            if name and tensor.storage in self._numbers:
                names.setdefault(self._numbers[tensor.storage], name)
        for number, (op_type, dtype, shape, nbytes) in self._made.items():
            if number not in names:
                names[number] = f"scratch {len(scratch) + 1}"
                scratch.append(Scratch(names[number], op_type, dtype_name(dtype), shape, nbytes))
        for op_type, shader, grid, bound in self._passes:
            reads = {binding.name: names[number] for binding, number in bound if not binding.writable}
            writes = {binding.name: names[number] for binding, number in bound if binding.writable}
            self._kernel_log.passes.append(Pass(op_type, shader, grid, reads, writes))

    def name_of(self, storage: BufferStorage) -> str:
        """Only after `close`."""
        return self._names[self._numbers[storage]]
