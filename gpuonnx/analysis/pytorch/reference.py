"""Runs a torch.nn.Module or an ExportedProgram on the feeds of its ONNX export."""

import copy
import inspect
import itertools
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from gpuonnx.analysis.pytorch.recording import ModuleRun, ProgramRun, Recording
from gpuonnx.analysis.pytorch.state import state_restored
from gpuonnx.analysis.pytorch.tensors import InFloat64, to_torch, torch
from gpuonnx.analysis.two_models.model_run import ModelRun
from gpuonnx.errors import Error, InputError, Unsupported
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.text import listing


class TorchReference:
    is_onnx = False

    def __init__(self, model: Any, inputs: Sequence[str]) -> None:
        """`inputs` names the export's inputs, in order."""
        if isinstance(model, torch.jit.ScriptModule):
            raise InputError(
                "A TorchScript module hides its submodules' tensors. Give the module that it was made from."
            )
        self._program = model if isinstance(model, torch.export.ExportedProgram) else None
        self._model, self._inputs = model.module() if self._program else model, list(inputs)
        self.label = f"{'an ExportedProgram' if self._program else type(model).__name__} on torch {torch.__version__}"
        state = list(itertools.chain(self._model.parameters(), self._model.buffers()))
        if any(torch.nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in state):
            raise InputError("The PyTorch model has no weights yet: some are lazy, or on the meta device. Load them.")
        if self._program and any(map(_drops_at_random, self._program.graph.nodes)):
            raise InputError(
                "The ExportedProgram was made in training mode, so its dropout is random. "
                "Call eval() before torch.export.export, or give the module itself."
            )
        if any(tensor.device.type != "cpu" for tensor in state):  # a GPU may compute in TF32
            self._model = copy.deepcopy(self._model).cpu()
        self._float = next((tensor.dtype for tensor in state if tensor.is_floating_point()), None)
        self._exact: WeakKeyDictionary[ModelRun, RunRecord | None] = WeakKeyDictionary()
        if not self._program and any(module.training for module in model.modules()):
            warnings.warn("The module is in training mode. It is compared in eval mode.", stacklevel=4)

    @property
    def arguments(self) -> list[str]:
        """The names of the model's arguments."""
        if self._program:
            return [node.name for node in self._model.graph.nodes if node.op == "placeholder"]
        parameters = inspect.signature(self._model.forward).parameters.values()
        return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]

    def run(self, feeds: Mapping[str, Value]) -> ModelRun:
        try:
            record = self._record(feeds, {})
        except Error:
            raise
        except Exception as error:  # the user's own code
            given = ", ".join(f"{name} {describe(feeds[name])}" for name in self._inputs)
            how = "by name" if set(self._inputs) <= set(self.arguments) else "in this order"
            raise InputError(
                f"The PyTorch model fails on the export's inputs ({given}), passed {how}: {type(error).__name__}: "
                f"{error}\nIf it takes them in another form, wrap it in a module that takes one tensor for each."
            ) from error
        if not record.graph.outputs:
            raise InputError("The PyTorch model returns no tensor, nor a tuple, mapping or dataclass of tensors.")
        return ModelRun(record)

    def outputs_with(self, run: ModelRun, replaced: Mapping[str, Value]) -> Mapping[str, Value]:
        try:
            record = self._record(run.record.feeds, replaced)
        except Exception as error:
            raise Unsupported(str(error)) from error
        return dict(zip(run.record.graph.outputs, map(record.value, record.graph.outputs), strict=False))

    def in_float64(self, run: ModelRun, steps: Sequence[NodeRecord], names: Collection[str]) -> Mapping[str, Value]:
        if run not in self._exact:
            try:
                self._exact[run] = self._record(run.record.feeds, {}, is_wide=True)
            except Exception:
                self._exact[run] = None
        if (exact := self._exact[run]) is None or not all(map(exact.has, names)):
            raise Unsupported("the PyTorch model does not run in float64")
        return {name: exact.value(name) for name in names}

    def _record(self, feeds: Mapping[str, Value], replaced: Mapping[str, Value], is_wide: bool = False) -> RunRecord:
        inputs = {name: self._tensor(name, feeds[name], is_wide) for name in self._inputs}
        recording, is_named = Recording(inputs, replaced), set(inputs) <= set(self.arguments)
        with self._inference(recording), InFloat64() if is_wide else recording.flow:
            if self._program:
                outputs = ProgramRun(self._model, recording).outputs(self._flat_arguments(inputs, is_named))
            else:
                args, kwargs = ((), inputs) if is_named else (tuple(inputs.values()), {})
                outputs = ModuleRun(recording).outputs(self._model, args, kwargs)
        return recording.record(outputs)

    def _tensor(self, name: str, value: Value, is_wide: bool) -> Any:
        if not hasattr(value, "dtype") or value.dtype.hasobject:
            raise InputError(f"The input {name!r} is {describe(value)}, which a PyTorch model cannot take.")
        tensor = to_torch(value)
        dtype = torch.float64 if is_wide else self._float or tensor.dtype
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def _flat_arguments(self, inputs: Mapping[str, Any], is_named: bool) -> list[Any]:
        """A program also takes the numbers and flags that it was exported with."""
        assert self._program is not None
        specs = [spec.arg for spec in self._program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
        tensors = [spec.name for spec in specs if not hasattr(spec, "value")]
        if len(tensors) != len(inputs):
            raise InputError(
                f"The program takes the tensors {listing(tensors)}, but the export {listing(list(inputs))}."
            )
        given = inputs if is_named else dict(zip(tensors, inputs.values(), strict=True))
        return [spec.value if hasattr(spec, "value") else given[spec.name] for spec in specs]

    @contextmanager
    def _inference(self, recording: Recording) -> Iterator[None]:
        """Run as the exporters do, and leave the model and the random generator as they were."""
        training = [module for module in self._model.modules() if module.training]
        has_fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # it skips submodules, and zeroes padded positions
        for module in training:
            module.training = False
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), state_restored(self._model), ExitStack() as stack:
                stack.callback(recording.undo)
                yield
        finally:
            torch.backends.mha.set_fastpath_enabled(has_fast_path)
            for module in training:
                module.training = True


def _drops_at_random(node: Any) -> bool:
    """Every form of dropout takes a tensor, a probability and whether it is training."""
    return node.op == "call_function" and "dropout" in str(node.target) and len(node.args) == 3 and all(node.args[1:])
