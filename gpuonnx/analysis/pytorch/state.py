"""Undoes what a forward pass does to a module."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gpuonnx.analysis.pytorch.tensors import is_dense, torch


@contextmanager
def state_restored(model: Any) -> Iterator[None]:
    """Restore each module's attributes, the lists and dicts among them, and the values of all but its parameters."""
    modules = list(model.modules())
    attributes = [value for module in modules for value in vars(module).values()]
    containers: list[Any] = [
        *map(vars, modules),
        *(each for each in attributes if type(each) in (dict, OrderedDict, list, set)),
    ]
    tensors = [each for each in (*model.buffers(), *attributes) if isinstance(each, torch.Tensor) and is_dense(each)]
    # Copying every parameter would double the memory, and only an embedding with max_norm writes to its own.
    tensors += [
        each for module in modules if getattr(module, "max_norm", None) is not None for each in module.parameters()
    ]
    contents = [(container, container.copy()) for container in containers]
    values = [(tensor, tensor.detach().clone()) for tensor in tensors if not tensor.is_meta]
    try:
        yield
    finally:
        for container, before in contents:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(before)
        for tensor, before in values:
            if not torch.equal(tensor, before):
                tensor.detach().copy_(before)
