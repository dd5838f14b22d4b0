"""The Python front door."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.review import Review
from gpuonnx.analysis.fusion import review as ort_session
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.numerics.precision.probing import Prober, is_weight
from gpuonnx.errors import InputError, ProviderError, SpillError
from gpuonnx.fixes.settings import check_settings, provider_settings, settings_of
from gpuonnx.graph.inputs.generate import generate_feeds
from gpuonnx.graph.inputs.samples import are_samples, named_samples
from gpuonnx.graph.inputs.validate import checked_feeds
from gpuonnx.graph.io.background import loading
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.values import Value
from gpuonnx.providers.cpu.provider import CpuProvider
from gpuonnx.providers.ort import profile as ort_profile
from gpuonnx.providers.ort.device_selection import is_ort_name
from gpuonnx.providers.wgpu.builtin_kernels import KernelRegistry
from gpuonnx.providers.wgpu.device.adapters import Adapter, choose_adapter
from gpuonnx.providers.wgpu.device.pool import IDLE_LIMIT
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.results.branch_samples import add_branch_samples
from gpuonnx.results.diff import Diff
from gpuonnx.results.float16 import Float16Report
from gpuonnx.results.memory import Growth
from gpuonnx.results.multi_sample import SampledDiff
from gpuonnx.results.profile import Profile
from gpuonnx.results.stepper import Stepper
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.capture import Capture, Choice
from gpuonnx.runtime.environment.libraries import loaded_libraries
from gpuonnx.runtime.environment.snapshot import snapshot
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.lock import SessionLock
from gpuonnx.runtime.patch import Patch, check_patch
from gpuonnx.runtime.plain_runs import Feeds, PlainRuns
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.profiling.profiler import Profiler
from gpuonnx.runtime.progress import with_progress
from gpuonnx.runtime.provider.base import Provider, compute_on
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.runtime.record import RunRecord, require_visited
from gpuonnx.runtime.tensor_store.config import SpillConfig
from gpuonnx.runtime.unused_arguments import idle_arguments
from gpuonnx.text import count, suggestion

Dims = Mapping[str, int]
Shapes = Mapping[str, Sequence[int]]


class Session:
    """A model on a provider, run one node at a time.

    Args:
        model: A path, the bytes of a model, or an `onnx.ModelProto`.
        provider: "wgpu" for our own kernels, "cpu" for the reference alone, or one of ONNX Runtime's, as
            "ort:dml" or "DmlExecutionProvider".
        adapter: An index, or part of a name, vendor, type or backend, among the provider's own devices.
        kernels: Your own kernels for `wgpu`, which take the place of built-in ones.
        on_cpu: Names of nodes or op types to keep on the CPU.
        progress: Whether long runs show a progress bar. By default they do in a notebook or a terminal.
        pool_limit: The most bytes of idle GPU buffers that `wgpu` keeps for reuse.
        memory_budget: The bytes of tensors that one trace or diff may hold in memory, as a number or as "2GiB". The
            rest go to disk. By default 512 MiB for a diff, and a quarter of the free memory for a trace.
        spill_folder: Where they go; by default the system's folder for temporary files.
        provider_options: Passed to the ONNX Runtime provider, as are the next two.
        optimization: "all", "extended", "basic" or "none".
        custom_op_libraries: Paths of shared libraries.
        timeout: The seconds that ONNX Runtime may take to load or run a model, before it counts as hung.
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
        pool_limit: int = IDLE_LIMIT,
        memory_budget: float | str | None = None,
        spill_folder: str | os.PathLike[str] | None = None,
        provider_options: Mapping[str, Any] | None = None,
        optimization: str = "all",
        custom_op_libraries: Iterable[str | os.PathLike[str]] = (),
        timeout: float | None = 300,
    ) -> None:
        is_ort, libraries = is_ort_name(provider), ort_session.library_paths(custom_op_libraries)
        if not is_ort and provider not in ("wgpu", "cpu"):
            raise InputError(
                f"There is no provider {provider!r}. The providers are 'wgpu', 'cpu' and ONNX Runtime's, "
                "such as 'ort:dml', 'ort:cuda' and 'ort:webgpu'."
            )
        if not is_ort and (provider_options or libraries):
            raise InputError(f"provider_options and custom_op_libraries are for ONNX Runtime, not {provider!r}.")
        if not isinstance(pool_limit, int) or pool_limit < 0:
            raise InputError(f"pool_limit is {pool_limit!r}, but must be a whole number of bytes, 0 or more.")
        self._storage = SpillConfig(memory_budget, spill_folder)
        self._path = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        self._progress = progress
        self._lock = SessionLock()
        self._is_ort, self._kernels = is_ort, KernelRegistry()
        self._prober: Prober | None = None
        self._calls = 0
        for kernel in kernels if isinstance(kernels, Iterable) else [kernels]:
            self.register(kernel)

        self._ort = None
        with loading(model) as loaded, self._lock:
            if is_ort:
                options = provider_options or {}
                self._ort = ort_session.open_provider(
                    model, provider, adapter, options, optimization, libraries, timeout
                )
                self._lock.on_interrupt = self._ort.runtime.close
            self._cpu = CpuProvider(self._kernels, libraries)
            self.adapter = choose_adapter(adapter) if provider == "wgpu" else None
            """The adapter of a `wgpu` Session; None for any other."""
            self._provider: Provider = self._ort or self._cpu
            if self.adapter:
                self._provider = WgpuProvider(self.adapter, self._kernels)
                self._provider.stream.pool.idle_limit = pool_limit
        self._graph = loaded()
        for library in libraries:
            self._graph.files.add(library, "a custom-op library")
        if self._ort:
            self._ort.data_files = self._graph.data_files
        self._prober = self._new_prober()
        self._tasks = plan_nodes(self._graph, on_cpu)
        self._lock.provider = self._provider
        self._steps = partial(with_progress, total=len(self._tasks), shown=progress)
        self._plain = PlainRuns(self._graph, self._tasks, self._provider, self._cpu, self._kernels, self._steps)

    def register(self, kernel: Kernel) -> None:
        """Use this kernel from now on, in place of any other for its domain, op type and opset."""
        if self._is_ort:
            raise InputError(
                "Kernels run only on the 'wgpu' provider. Give ONNX Runtime its operators with custom_op_libraries=."
            )
        with self._lock:
            self._kernels.add(kernel)
            self._prober = self._prober and self._new_prober()

    def close(self) -> None:
        """End an ONNX Runtime provider's process now, and not with the Session. Another call starts it again."""
        if self._ort:
            with self._lock:
                self._ort.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, output_names: Sequence[str] | None, feeds: Any) -> list[Value]:
        """The named tensors, or with None the model's outputs. Raises a NodeError if a node fails."""
        names = [output_names] if isinstance(output_names, str) else list(output_names or self._graph.outputs)
        for name in names:
            if name not in self._graph.outputs and name not in self._graph.producers:
                raise InputError(f"The model has no output {name!r}.{suggestion(name, self._graph.outputs)}")
        values = checked_feeds(self._graph, feeds)
        with self._lock:
            self._begin("run")
            return self._plain.outputs(names, values, self.diff)

    def trace(
        self,
        feeds: Any = None,
        *,
        until: str | None = None,
        capture: Choice = None,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Trace:
        """Run and capture every tensor, up to and including the node or tensor `until`.

        `capture` limits it to the feeds, the outputs, and these op types, nodes or tensors; `*` matches any text.
        A node that fails gives a warning and an entry in `Trace.errors`, and the run goes on. Without
        `feeds`, inputs are generated from `seed`, with named dimensions from `dims` and whole shapes from
        `shapes`.
        """
        with self._lock:
            self._begin("trace")
            values = self._feeds(feeds, seed, dims, shapes)
            run, record = self._start(values, seed if feeds is None else None, capture, is_diff=False)
            self._plain.trace(run, record, until)
            if self._ort and self._prober:  # `compare` judges a trace when the provider is long gone
                self._prober.cover_run(record)
            record.environment = self._environment()
            del run  # its finalizers would swallow an interrupt outside the lock
        trace = Trace(record)
        if errors := trace.errors:
            warnings.warn(f"The trace went on past a failure; see its `errors`. {errors[0]}", stacklevel=2)
        return trace

    def diff(
        self,
        feeds: Any = None,
        *,
        samples: Any = None,
        patch: Patch | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        sanitize: bool = False,
        capture: Choice = None,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Diff:
        """Run, and judge each node against the CPU reference on the inputs that it really received.

        `samples`, in place of `feeds`, is a list of feeds, a mapping of names to feeds, or how many to generate.
        `patch` maps tensor names to functions, whose results are judged as if the nodes had produced them.
        `rtol` and `atol` replace the automatic bounds of float tensors. `sanitize` also looks for unwritten
        elements, stray writes and results that differ between repeats. Every node is judged whatever `capture`
        says, and the culprits' tensors are kept. Generated inputs get more samples for the branches that they miss.
        The rest is as for `trace`.
        """
        check = partial(self._step, patch=patch, rtol=rtol, atol=atol, sanitize=sanitize, capture=capture)
        is_single = samples is None and not are_samples(self._graph, feeds)
        named = {f"seed {seed}": (feeds, seed)} if is_single else named_samples(self._graph, feeds, samples, seed)
        diffs: dict[int | str, Diff] = {}

        def diff_of_branch(name: str, values: Feeds, parent: RunRecord) -> Diff:
            return check(values, parent.seed, f"sample {name!r}")._finished()

        # The stepper's finalizers would swallow an interrupt outside the lock.
        with self._lock, self._storage.one_budget():
            try:
                for name, (given, own) in named.items():
                    values, label = self._feeds(given, own, dims, shapes), "" if is_single else f"sample {name!r}"
                    diffs[name] = check(values, own if given is None else None, label)._finished()
                if all(given is None for given, _ in named.values()):
                    add_branch_samples(diffs, self._cpu, diff_of_branch)
            except SpillError as error:
                error.samples = {} if is_single else diffs
                raise
        require_visited([diff._record for diff in diffs.values()], patch or ())
        return next(iter(diffs.values())) if is_single and len(diffs) == 1 else SampledDiff(diffs)

    def step(
        self,
        feeds: Any = None,
        *,
        patch: Patch | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        sanitize: bool = False,
        capture: Choice = None,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Stepper:
        """The same run as `diff`, paused before its first node."""
        values = self._feeds(feeds, seed, dims, shapes)
        return self._step(values, seed if feeds is None else None, "", patch, rtol, atol, sanitize, capture)

    def _step(
        self,
        values: Feeds,
        seed: int | None,
        label: str,
        patch: Patch | None,
        rtol: float | None,
        atol: float | None,
        sanitize: bool,
        capture: Choice,
    ) -> Stepper:
        """`seed` is that of generated values, and `label` what later runs call this one."""
        check_patch(self._graph, patch or {})
        if sanitize and self._ort:
            raise InputError("sanitize looks inside our own kernels' buffers, and needs the 'wgpu' provider.")
        tolerance = Tolerance(rtol, atol)
        with self._lock:
            self._begin("diff", label)
            run, record = self._start(values, seed, capture, is_diff=True)
        run.sanitize, run.holds_all = sanitize, True
        record.settings |= check_settings(tolerance, sanitize)
        progress = partial(self._steps, label="diff")
        # The search for a failing fusion may need any tensor.
        judge = Judge(record, self._cpu, tolerance, capture is not None and not self._ort, self._prober)
        ort = self._ort if self._provider.placement == "gpu" else None
        new_run = partial(Executor, self._graph, self._tasks, self._provider, self._cpu, values)

        def plain_diff(feeds: Feeds) -> Diff:
            return self._step(feeds, seed, label, None, rtol, atol, sanitize, capture)._finished()

        review = Review(record, judge, self._cpu, tolerance, self._prober, ort, new_run, plain_diff)
        return Stepper(run, record, judge, patch or {}, self._lock, progress, partial(self._review, review))

    def profile(
        self, feeds: Any = None, *, seed: int = 0, dims: Dims | None = None, shapes: Shapes | None = None
    ) -> Profile:
        """Measure a plain run, after one that warms up: partitions, memory and time. Arguments are as for `trace`."""
        return Profile(self._measure([self._feeds(feeds, seed, dims, shapes)])[0], self._graph.files)

    def float16(
        self,
        feeds: Any = None,
        *,
        tolerance: float = 0.02,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Float16Report:
        """Whether this float32 model survives float16, and which nodes must stay in float32 if it does not.

        It survives if the outputs' relative error stays within `tolerance`. The rest is as for `trace`.
        """
        with self._lock:
            values = self._feeds(feeds, seed, dims, shapes)
            _, record = self._start(values, seed if feeds is None else None, capture=None, is_diff=True)
        return Float16Report(record, tolerance, partial(self._diff_of_other, record))

    def _diff_of_other(self, record: RunRecord, model: ModelSource, feeds: Any) -> Diff:
        arguments = settings_of(record).session_arguments
        with Session(
            model, record.provider, kernels=record.kernels or (), progress=self._progress, **arguments
        ) as like:
            like._graph.files.include(self._graph.files)
            return like.diff(feeds)

    def growth(self, series: Iterable[Any]) -> Growth:
        """Measure GPU memory over runs on each of these feeds in turn."""
        if isinstance(series, Mapping) or not isinstance(series, Iterable) or not (listed := list(series)):
            raise InputError("growth takes a list with the feeds of each run, and at least one.")
        return Growth(self._measure([checked_feeds(self._graph, feeds) for feeds in listed]))

    def trim(self) -> int:
        """Give the pool's idle GPU buffers back to the device, and return their bytes. Weights stay."""
        with self._lock:
            return self._provider.stream.pool.trim() if isinstance(self._provider, WgpuProvider) else 0

    def _measure(self, series: Sequence[Mapping[str, Value]]) -> list[Measurement]:
        with self._lock:
            if self._ort:
                try:
                    return ort_profile.measure(self._ort, self._graph, self._tasks, series)
                except ProviderError:
                    for feeds in series:  # a plain run's error names the node
                        self._plain.untouched(self._ort, [], feeds, self.diff)
                    raise
            progress = partial(self._steps, label="profile")
            return Profiler(self._graph, self._tasks, self._provider, self._cpu, progress).series(series)

    def _review(self, review: Review) -> list[OutputError]:
        review.record.environment = self._environment()
        review.record.notes += idle_arguments(review.record, self._tasks, self._kernels)
        return review.run()

    def _begin(self, kind: str, label: str = "") -> None:
        self._calls += 1
        if self._ort:
            self._ort.begin(label or f"this Session's call number {self._calls}, a {kind}")

    def _new_prober(self) -> Prober | None:
        """WGSL has no float32 of lower precision, so on `wgpu` any such loss is a kernel's fault."""
        compute = partial(compute_on, self._provider, is_weight if self._ort else lambda name: False)
        return Prober(compute, self._cpu, may_lower_float32=self._is_ort) if self._provider.placement == "gpu" else None

    def _environment(self) -> dict[str, Any]:
        environment = snapshot()
        adapter = self._ort.runtime.choice.wgpu_adapter if self._ort else self.adapter
        if self._ort and (pid := self._ort.runtime.pid):
            environment["libraries"] = loaded_libraries(pid) or environment["libraries"]
        return environment | {"driver": adapter and adapter.driver}

    def _feeds(self, feeds: Any, seed: int, dims: Dims | None, shapes: Shapes | None) -> Mapping[str, Value]:
        if feeds is not None and (dims or shapes):
            raise InputError("dims and shapes are for generated inputs, and cannot be given together with feeds.")
        return generate_feeds(self._graph, seed, dims, shapes) if feeds is None else checked_feeds(self._graph, feeds)

    def _start(self, values: Feeds, seed: int | None, capture: Choice, is_diff: bool) -> tuple[Executor, RunRecord]:
        graph, provider = self._graph, self._provider
        record = RunRecord(
            graph, provider.name, provider.device, seed, probed=self._prober.results if self._prober else {}
        )
        record.capture = None if capture is None else Capture(graph, capture)
        record.budget = self._storage.budget(is_diff)
        record.tensors = record.new_store()
        pinned = sorted(name for task in self._tasks[:1] for name in task.pinned)
        record.kernels = tuple(self._kernels)
        own = {"on_cpu": pinned, "kernels": [kernel.op_type for kernel in record.kernels], "model": self._path}
        record.settings = provider_settings(self._ort, self.adapter) | own
        return Executor(graph, self._tasks, provider, self._cpu, values, record), record

    def __repr__(self) -> str:
        return f"Session of {count(len(self._tasks), 'node')}: {self._provider.name} on {self._provider.device}"
