"""An opened adapter, with the compiled objects that all sessions on it share."""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import wgpu

from gpuonnx.errors import AdapterError
from gpuonnx.providers.wgpu.device.adapters import Adapter, adapters, candidates, native_adapters, require_unforked
from gpuonnx.providers.wgpu.device.shaders import Pipeline, binding_layout, cause_of, compile_pipeline


class Device:
    def __init__(self, adapter: Adapter) -> None:
        try:
            native = native_adapters()[adapter]
            self.native = native.request_device_sync(required_features=list({"timestamp-query"} & native.features))
        except (wgpu.GPUError, RuntimeError) as error:
            raise AdapterError(f"{adapter} cannot be opened: {cause_of(error)}") from error
        self.adapter = adapter
        self.limits: dict[str, int] = dict(self.native.limits)
        if not self.limits["max-compute-workgroups-per-dimension"]:
            raise AdapterError(f"{adapter} has no compute shaders.")
        self._params_layout = binding_layout(self.native, ["uniform"])
        self.pipeline = lru_cache(maxsize=4096)(self._pipeline)
        self.params_group = lru_cache(maxsize=8192)(self._params_group)

    def is_lost(self) -> bool:
        """wgpu reports a loss only by refusing the next request."""
        require_unforked()  # each use of a Session begins here
        try:
            self.native.create_bind_group_layout(entries=[])  # no buffer: a warm run allocates none
        except wgpu.GPUError as error:
            return "lost" in str(error)
        return False

    def _pipeline(self, source: str, params_declaration: str) -> Pipeline:
        layout = self._params_layout if params_declaration else None
        return compile_pipeline(self.native, source + params_declaration, layout)

    def _params_group(self, content: bytes) -> Any:
        buffer = self.native.create_buffer_with_data(data=content, usage=wgpu.BufferUsage.UNIFORM)
        entries = [{"binding": 0, "resource": {"buffer": buffer}}]
        return self.native.create_bind_group(layout=self._params_layout, entries=entries)


_devices: dict[Adapter, Device] = {}
_refused: set[Adapter] = set()
_opening = threading.Lock()


def open_device(adapter: Adapter) -> Device:
    require_unforked()
    with _opening:
        if adapter not in _devices or _devices[adapter].is_lost():
            _devices[adapter] = Device(adapter)
        return _devices[adapter]


def open_first(choices: Sequence[Adapter]) -> Device:
    """The first of the adapters that can be opened. If none can, the error has the cause for each."""
    require_unforked()
    causes = []
    # A failed attempt is slow and leaks memory, so it is repeated only as a last resort.
    for adapter in sorted(choices, key=lambda each: each in _refused):
        try:
            device = open_device(adapter)
        except AdapterError as error:
            _refused.add(adapter)
            causes.append(str(error))
        else:
            _refused.discard(adapter)
            return device
    if others := [f"  {adapter.index}: {adapter}" for adapter in adapters() if adapter not in choices]:
        causes += ["This machine also has:", *others]
    raise AdapterError("\n".join(causes))


def default_adapter() -> Adapter:
    """The adapter that a Session takes when it is given none. If none opens, the one that it tries first."""
    choices = candidates()
    try:
        return open_first(choices).adapter if len(choices) > 1 else choices[0]
    except AdapterError:
        return choices[0]
