"""Records the tensors that pass between the modules of a PyTorch model, as a run with a step for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from gpuonnx.analysis.pytorch.tensors import WeakTensorKeys, is_dense, tensors_in, to_numpy, to_torch, torch
from gpuonnx.graph.graph import Graph
from gpuonnx.graph.io.from_ir import unused_name
from gpuonnx.graph.node import Imports, Node, Origin
from gpuonnx.graph.values import Declared, Value, Weights, same
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.runtime.tensor_store.store import SpillConfig, Store

TOP = "(top)"
_IMPORTS = Imports({}, {})


class _DataFlow(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Follows which recorded tensors each tensor was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.sources = WeakTensorKeys()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if read := {name: None for tensor in tensors_in((args, kwargs)) for name in self.sources.get(tensor, ())}:
            for tensor in tensors_in(args[0] if function is torch.Tensor.__setitem__ else result):
                self.sources[tensor] = read
        return result


class Recording:
    """Each tensor is named after the module that made it. One whose name is in `replaced` is overwritten."""

    def __init__(self, inputs: Mapping[str, Any], replaced: Mapping[str, Value]) -> None:
        self._replaced, self._inputs = replaced, list(inputs)
        self._steps: list[NodeRecord] = []
        self._tensors = Store(SpillConfig(None, None).budget(is_diff=True))
        self._names = WeakTensorKeys()  # of the recorded tensors
        self._overwritten: list[tuple[Any, Any]] = []
        self.flow = _DataFlow()
        for name, tensor in inputs.items():
            self._keep(name, tensor)

    def add(self, tensor: Any, name: str, module: str, kind: str) -> str:
        """Returns the tensor's name, which is an earlier one if nothing has changed it since."""
        if (earlier := self._names.get(tensor)) and same(to_numpy(tensor), self._tensors[earlier]):
            return str(earlier)
        name, reads = unused_name(name, self._tensors), tuple(self.flow.sources.get(tensor, ()))
        if name in self._replaced:
            before = tensor.clone()
            tensor.copy_(to_torch(self._replaced[name]))  # in place, for the code that holds it under another name
            self._overwritten.append((tensor, before))
        node = Node(name, kind, "torch", reads, (name,), {}, _IMPORTS, origin=Origin(module))
        self._steps.append(NodeRecord(node, "cpu"))
        self._keep(name, tensor)
        return name

    def undo(self) -> None:
        """Restore the overwritten tensors. One may be a view of the model's weights, as a slice of a table is."""
        with torch.no_grad():
            for tensor, before in reversed(self._overwritten):
                tensor.detach().copy_(before)

    def _keep(self, name: str, tensor: Any) -> None:
        self._tensors[name], self._names[tensor] = to_numpy(tensor), name
        self.flow.sources[tensor] = {name: None}

    def record(self, outputs: Sequence[str]) -> RunRecord:
        distinct: list[str] = []
        for name in outputs:  # an export has an output for each time that a tensor is returned
            distinct.append(unused_name(name, self._tensors) if name in distinct else name)
            if (again := distinct[-1]) != name:
                self._steps.append(NodeRecord(Node(again, "alias", "torch", (name,), (again,), {}, _IMPORTS), "cpu"))
                self._tensors[again] = self._tensors[name]
        ends = ([Declared(name, None, None) for name in names] for names in (self._inputs, distinct))
        graph = Graph("", [step.node for step in self._steps], next(ends), next(ends), Weights({}), {})
        return RunRecord(graph, "torch", "", steps=self._steps, tensors=self._tensors, budget=self._tensors.budget)


@dataclass
class _Call:
    path: str
    label: str
    kind: str


class ModuleRun:
    """Runs a module with a hook on each submodule."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._calls: list[_Call] = []
        self._counts: Counter[str] = Counter()
        self._results: list[str] = []

    def outputs(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        with ExitStack() as hooks:
            for path, module in model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks, and counts as its caller's code
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, path), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            model(*args, **kwargs)
        return self._results

    def _enter(self, path: str, module: Any, args: Any, kwargs: Any) -> None:
        self._counts[path] += 1
        label = f"{path or TOP}#{self._counts[path]}".removesuffix("#1")
        call = _Call(path, label, type(module).__name__)
        caller = self._calls[-1] if self._calls else call
        child = label.removeprefix(f"{caller.path}.")
        self._add((args, kwargs), caller, f"{caller.label} (before {child})")
        self._calls.append(call)

    def _leave(self, module: Any, args: Any, result: Any) -> None:
        call = self._calls.pop()
        self._results = self._add(result, call, call.label)

    def _add(self, values: Any, maker: _Call, name: str) -> list[str]:
        tensors = [each for each in tensors_in(values) if is_dense(each) and not isinstance(each, torch.nn.Parameter)]
        return [
            self._recording.add(tensor, f"{name}[{at}]".removesuffix("[0]"), maker.path, maker.kind)
            for at, tensor in enumerate(tensors)
        ]


class ProgramRun(torch.fx.Interpreter):  # type: ignore[misc]
    """Runs an ExportedProgram's graph. Its nodes say which module they were traced in."""

    def __init__(self, module: Any, recording: Recording) -> None:
        super().__init__(module)
        self._recording = recording
        calls = {node: _call_of(node) for node in module.graph.nodes}
        leaving = [node for node, call in calls.items() if any(calls[user] != call for user in node.users)]
        last = {calls[node]: node for node in leaving}
        counts: Counter[str] = Counter()
        labels = {}
        for call in last:
            counts[call[1]] += 1
            labels[call] = f"{call[1] or TOP}#{counts[call[1]]}".removesuffix("#1")
        self._labels = {n: labels[calls[n]] + ("" if last[calls[n]] is n else f" ({n.name})") for n in leaving}

    def outputs(self, args: Sequence[Any]) -> list[str]:
        results = tensors_in(self.run(*args, enable_io_processing=False))
        return [self._recording.add(tensor, TOP, "", "Module") for tensor in results]

    def run_node(self, node: Any) -> Any:
        value = super().run_node(node)
        if node in self._labels and node.op == "call_function" and isinstance(value, torch.Tensor) and is_dense(value):
            self._recording.add(value, self._labels[node], *_call_of(node)[1:])
        return value


def _call_of(node: Any) -> tuple[str, str, str]:
    """A key for the call of the innermost module, that module's path, and its class."""
    if node.op != "call_function" or not (stack := node.meta.get("nn_module_stack")):
        return node.op, "" if node.op == "call_function" else f"({node.op})", "Module"
    key, (path, kind) = list(stack.items())[-1]
    return key, path, str(getattr(kind, "__name__", kind)).rpartition(".")[2]
