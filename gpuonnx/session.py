"""The Python front door."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from gpuonnx.analysis.compare import Tolerance
from gpuonnx.analysis.judge import Judge
from gpuonnx.errors import InputError
from gpuonnx.gpu.adapters import Adapter, choose_adapter
from gpuonnx.graph.feeds import checked_feeds
from gpuonnx.graph.generate import generate_feeds
from gpuonnx.graph.load import ModelSource, load_graph
from gpuonnx.graph.values import Value
from gpuonnx.kernels.kernel import Kernel
from gpuonnx.kernels.registry import Registry
from gpuonnx.providers.cpu.provider import CpuProvider
from gpuonnx.providers.protocol import Provider
from gpuonnx.providers.wgpu import WgpuProvider
from gpuonnx.results.diff import Diff
from gpuonnx.results.stepper import Stepper
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.loop import Run
from gpuonnx.runtime.messages import node_error
from gpuonnx.runtime.patch import Patch, check_patch
from gpuonnx.runtime.plan import plan_tasks
from gpuonnx.runtime.progress import with_progress
from gpuonnx.runtime.record import Record, Step, require_visited
from gpuonnx.text import count, suggestion

Dims = Mapping[str, int]
Shapes = Mapping[str, Sequence[int]]


class Session:
    """A model on a provider, run one node at a time.

    Args:
        model: A path, the bytes of a model, or an `onnx.ModelProto`.
        provider: "wgpu" for the GPU, or "cpu" for the reference alone.
        adapter: An index into `gpuonnx.adapters()`, or part of an adapter's name, vendor, type or backend.
        kernels: Your own kernels, which take the place of built-in ones.
        on_cpu: Names of nodes or op types to keep on the CPU.
        progress: Whether long runs show a progress bar. By default they do in a notebook or a terminal.
    """

    def __init__(
        self,
        model: ModelSource,
        provider: str = "wgpu",
        *,
        adapter: int | str | Adapter | None = None,
        kernels: Iterable[Kernel] = (),
        on_cpu: Iterable[str] = (),
        progress: bool | None = None,
    ) -> None:
        if provider not in ("wgpu", "cpu"):
            raise InputError(f"There is no provider {provider!r}. The providers are 'wgpu' and 'cpu'.")
        self._graph = load_graph(model)
        self._tasks = plan_tasks(self._graph, on_cpu)
        self._kernels = Registry(kernels if isinstance(kernels, Iterable) else [kernels])
        self._cpu = CpuProvider(self._kernels)
        self.adapter = choose_adapter(adapter) if provider == "wgpu" else None
        """The adapter in use; None on the CPU."""
        self._provider: Provider = WgpuProvider(self.adapter, self._kernels) if self.adapter else self._cpu
        self._progress = progress
        self._lock = threading.RLock()
        self._announced: set[str] = set()

    def register(self, kernel: Kernel) -> None:
        """Use this kernel from now on, in place of any other for its domain, op type and opset."""
        with self._lock:
            self._kernels.add(kernel)

    def run(self, output_names: Sequence[str] | None, feeds: Any) -> list[Value]:
        """The named tensors, or with None the model's outputs. Raises a NodeError if a node fails."""
        names = [output_names] if isinstance(output_names, str) else list(output_names or self._graph.outputs)
        for name in names:
            if name not in self._graph.outputs and name not in self._graph.producers:
                raise InputError(f"The model has no output {name!r}.{suggestion(name, self._graph.outputs)}")
        with self._lock:
            run = Run(self._graph, self._tasks, self._provider, self._cpu, checked_feeds(self._graph, feeds))
            run.kept.update(names)
            fallbacks = []
            for step in self._steps(run, "run"):
                if step.failed:
                    raise node_error(step)
                if step.placement == "cpu":
                    fallbacks.append(step)
            self._announce(fallbacks)
            return [run.take(name) for name in names]

    def trace(
        self,
        feeds: Any = None,
        *,
        until: str | None = None,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Trace:
        """Run and capture every tensor, up to and including the node or tensor `until`.

        A node that fails gives a warning and an entry in `Trace.errors`, and the run goes on. Without
        `feeds`, inputs are generated from `seed`, with named dimensions from `dims` and whole shapes from
        `shapes`.
        """
        last = until if until is None or self._graph.is_inner(until) else self._graph.find_node(until).name
        with self._lock:
            run, record = self._start(feeds, seed, dims, shapes)
            for step in self._steps(run, "trace"):
                if last == step.node.name or (last == until and until in step.node.outputs):
                    break
            else:
                require_visited(record, [] if until is None else [until])
        trace = Trace(record)
        if errors := trace.errors:
            warnings.warn(f"The trace went on past a failure; see its `errors`. {errors[0]}", stacklevel=2)
        return trace

    def diff(
        self,
        feeds: Any = None,
        *,
        patch: Patch | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        sanitize: bool = False,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Diff:
        """Run, and judge each node against the CPU reference on the inputs that it really received.

        `patch` maps tensor names to functions, whose results are judged as if the nodes had produced them.
        `rtol` and `atol` replace the automatic bounds of float tensors. `sanitize` also looks for unwritten
        elements, stray writes and results that differ between repeats. The rest is as for `trace`.
        """
        return self.step(
            feeds, patch=patch, rtol=rtol, atol=atol, sanitize=sanitize, seed=seed, dims=dims, shapes=shapes
        ).finish()

    def step(
        self,
        feeds: Any = None,
        *,
        patch: Patch | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        sanitize: bool = False,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Stepper:
        """The same run as `diff`, paused before its first node."""
        check_patch(self._graph, patch or {})
        tolerance = Tolerance(rtol, atol)
        with self._lock:
            run, record = self._start(feeds, seed, dims, shapes)
        run.sanitize = sanitize
        progress = partial(self._steps, label="diff")
        return Stepper(run, record, Judge(record, self._cpu, tolerance), patch or {}, self._lock, progress)

    def _start(self, feeds: Any, seed: int, dims: Dims | None, shapes: Shapes | None) -> tuple[Run, Record]:
        if feeds is not None and (dims or shapes):
            raise InputError("dims and shapes are for generated inputs, and cannot be given together with feeds.")
        graph, provider = self._graph, self._provider
        values = generate_feeds(graph, seed, dims, shapes) if feeds is None else checked_feeds(graph, feeds)
        record = Record(graph, provider.name, provider.device, seed if feeds is None else None)
        return Run(graph, self._tasks, provider, self._cpu, values, record), record

    def _steps(self, steps: Iterable[Step], label: str) -> Iterator[Step]:
        return with_progress(steps, len(self._tasks), label, self._progress)

    def _announce(self, fallbacks: Sequence[Step]) -> None:
        """`run` returns bare arrays, so a fallback that the user did not ask for is told once, as a warning."""
        new = [step for step in fallbacks if step.declined and step.node.name not in self._announced]
        if new:
            self._announced.update(step.node.name for step in new)
            first = f"{new[0].node.name!r}: {new[0].reason}"
            warnings.warn(f"{count(len(new), 'node')} fell back to the CPU, first {first}.", stacklevel=3)

    def __repr__(self) -> str:
        return f"Session of {count(len(self._tasks), 'node')}: {self._provider.name} on {self._provider.device}"
