"""Runs a session with IO binding. The worker loads this file alone, and scripts hold a copy of its class."""

from typing import Any

import numpy as np
import onnxruntime as ort


class BoundSession:
    """Runs like a session, but from buffers that stay on the device: one set for each set of input shapes."""

    def __init__(self, session: Any, device: str, device_id: int, captures_graph: bool) -> None:
        self._session, self._device, self._captures_graph = session, (device, device_id), captures_graph
        self._bound: dict[str, tuple[Any, dict[str, Any], Any]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, output_names: None, feeds: dict[str, Any]) -> list[Any]:
        shapes = str(sorted((name, value.shape) for name, value in feeds.items()))
        if shapes not in self._bound:
            self._bound[shapes] = self._bind(feeds)
        binding, inputs, options = self._bound[shapes]
        for name, value in feeds.items():
            inputs[name].update_inplace(np.require(value, requirements="C"))
        if not self._captures_graph:  # the outputs' shapes may depend on the inputs' values
            for output in self._session.get_outputs():
                binding.bind_output(output.name, *self._device)
            for name, buffer in inputs.items():  # binding copies an input that is read on another device
                binding.bind_ortvalue_input(name, buffer)
        self._session.run_with_iobinding(binding, options)
        return [np.array(output) for output in binding.copy_outputs_to_cpu()]

    def _bind(self, feeds: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        binding, inputs = self._session.io_binding(), {name: self._buffer(value) for name, value in feeds.items()}
        for name, buffer in inputs.items():
            buffer.update_inplace(np.require(feeds[name], requirements="C"))
            binding.bind_ortvalue_input(name, buffer)
        if not self._captures_graph:
            return binding, inputs, None
        # A captured graph writes to fixed buffers. A run that is not captured, number -1, gives their shapes.
        results = self._session.run(None, feeds, self._graph_number(-1))
        for output, result in zip(self._session.get_outputs(), results, strict=True):
            binding.bind_ortvalue_output(output.name, self._buffer(result))
        return binding, inputs, self._graph_number(len(self._bound))

    def _buffer(self, like: Any) -> Any:
        # Only the session knows a plugin's allocator, and older versions have no way to ask it.
        create = getattr(
            self._session, "create_ortvalue_from_shape_and_type", ort.OrtValue.ortvalue_from_shape_and_type
        )
        return create(list(like.shape), like.dtype.type, *self._device)

    def _graph_number(self, number: int) -> Any:
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(number))
        return options
