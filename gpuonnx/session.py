"""The Python front door."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from gpuonnx.analysis.diff.driver import DiffDriver, DiffOptions, new_prober
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.errors import InputError, SpillError
from gpuonnx.graph.inputs.generate import generate_feeds
from gpuonnx.graph.inputs.samples import are_samples, named_samples
from gpuonnx.graph.inputs.validate import checked_feeds
from gpuonnx.graph.io.background import loading
from gpuonnx.graph.io.load import ModelSource
from gpuonnx.graph.values import Value
from gpuonnx.providers.registry import find_provider, library_paths, open_provider, open_reference, require_accepted
from gpuonnx.results.branch_samples import add_branch_samples
from gpuonnx.results.diff import Diff
from gpuonnx.results.float16 import Float16Report
from gpuonnx.results.memory import Growth
from gpuonnx.results.multi_sample import SampledDiff
from gpuonnx.results.plain_runs import PlainRuns
from gpuonnx.results.profile import Profile
from gpuonnx.results.stepper import Stepper
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.capture import Choice
from gpuonnx.runtime.lock import SessionLock
from gpuonnx.runtime.patch import Patch, check_patch
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.provider.base import ProviderOptions
from gpuonnx.runtime.provider.kernel import Kernel, KernelRegistry
from gpuonnx.runtime.record import RunRecord, require_visited
from gpuonnx.runtime.run_setup import RunSetup
from gpuonnx.runtime.tensor_store.config import SpillConfig
from gpuonnx.text import count, suggestion

Dims = Mapping[str, int]
Shapes = Mapping[str, Sequence[int]]


class Session:
    """A model on a provider, run one node at a time.

    Args:
        model: A path, the bytes of a model, or an `onnx.ModelProto`.
        provider: "wgpu" for our own kernels, "cpu" for the reference alone, one of ONNX Runtime's, as
            "ort:dml" or "DmlExecutionProvider", or one that another package adds.
        adapter: An index, or part of a name, vendor, type or backend, among the provider's own devices.
        kernels: Your own kernels for `wgpu`, which take the place of built-in ones.
        on_cpu: Names of nodes or op types to keep on the CPU.
        progress: Whether long runs show a progress bar. By default they do in a notebook or a terminal.
        pool_limit: The most bytes of idle GPU buffers that `wgpu` keeps for reuse; by default 1 GiB.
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
        adapter: object = None,
        kernels: Iterable[Kernel] = (),
        on_cpu: Iterable[str] = (),
        progress: bool | None = None,
        pool_limit: int | None = None,
        memory_budget: float | str | None = None,
        spill_folder: str | os.PathLike[str] | None = None,
        provider_options: Mapping[str, Any] | None = None,
        optimization: str = "all",
        custom_op_libraries: Iterable[str | os.PathLike[str]] = (),
        timeout: float | None = 300,
    ) -> None:
        provider_class, libraries = find_provider(provider), library_paths(custom_op_libraries)
        if pool_limit is not None and (not isinstance(pool_limit, int) or pool_limit < 0):
            raise InputError(f"pool_limit is {pool_limit!r}, but must be a whole number of bytes, 0 or more.")
        spill, self._lock = SpillConfig(memory_budget, spill_folder), SessionLock()
        self._kernels = KernelRegistry(kernels if isinstance(kernels, Iterable) else [kernels])
        if list(self._kernels):
            require_accepted(provider_class, provider, "kernels")
        options = ProviderOptions(
            provider,
            model,
            adapter,
            self._kernels,
            provider_options or {},
            optimization,
            libraries,
            timeout,
            pool_limit,
        )
        with loading(model) as loaded, self._lock:
            self._provider = open_provider(options)
            self._cpu = open_reference(self._kernels, libraries)
        self._graph = graph = loaded()
        self._provider.attach(graph)
        for library in libraries:
            graph.files.add(library, "a custom-op library")
        self.adapter = self._provider.adapter
        """The adapter of a `wgpu` Session; None for any other."""
        path = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        self._setup = RunSetup(graph, plan_nodes(graph, on_cpu), self._provider, self._cpu, spill, path, progress)
        self._lock.provider = self._provider
        self._prober, self._plain = new_prober(self._setup), PlainRuns(self._setup)

    def register(self, kernel: Kernel) -> None:
        """Use this kernel from now on, in place of any other for its domain, op type and opset."""
        require_accepted(type(self._provider), self._provider.name, "kernels")
        with self._lock:
            self._kernels.add(kernel)
            self._prober = new_prober(self._setup)

    def close(self) -> None:
        """End the provider's process now, if it has one, and not with the Session. Another call starts it again."""
        with self._lock:
            self._provider.close()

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
            self._setup.begin("run")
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
            self._setup.begin("trace")
            values = self._feeds(feeds, seed, dims, shapes)
            run, record = self._setup.start(values, seed if feeds is None else None, capture, is_diff=False)
            self._plain.trace(run, record, until)
            record.probed = self._prober.results if self._prober else {}
            if self._prober and self._provider.may_lower_float32:  # `compare` judges a trace without the provider
                self._prober.cover_run(record)
            record.environment = self._setup.environment()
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
        check = partial(self._step, self._diff_options(patch, rtol, atol, sanitize, capture))
        is_single = samples is None and not are_samples(self._graph, feeds)
        named = {f"seed {seed}": (feeds, seed)} if is_single else named_samples(self._graph, feeds, samples, seed)
        diffs: dict[int | str, Diff] = {}

        def diff_of_branch(name: str, values: Feeds, parent: RunRecord) -> Diff:
            return check(values, parent.seed, f"sample {name!r}")._finished()

        # The stepper's finalizers would swallow an interrupt outside the lock.
        with self._lock, self._setup.spill.one_budget():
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
        options = self._diff_options(patch, rtol, atol, sanitize, capture)
        return self._step(options, self._feeds(feeds, seed, dims, shapes), seed if feeds is None else None, "")

    def _diff_options(
        self, patch: Patch | None, rtol: float | None, atol: float | None, sanitize: bool, capture: Choice
    ) -> DiffOptions:
        check_patch(self._graph, patch or {})
        if sanitize:
            require_accepted(type(self._provider), self._provider.name, "sanitize")
        return DiffOptions(patch or {}, Tolerance(rtol, atol), sanitize, capture)

    def _step(self, options: DiffOptions, values: Feeds, seed: int | None, label: str) -> Stepper:
        with self._lock:
            driver = DiffDriver(self._setup, self._prober, options, values, seed, label)
        return Stepper(driver, self._lock, partial(self._setup.progress, label="diff"))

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
            _, record = self._setup.start(values, seed if feeds is None else None, capture=None, is_diff=True)
            record.probed = self._prober.results if self._prober else {}
        return Float16Report(record, tolerance, partial(self._diff_of_other, record))

    def _diff_of_other(self, record: RunRecord, model: ModelSource, feeds: Any) -> Diff:
        arguments: dict[str, Any] = self._provider.session_arguments(record.settings) | {"on_cpu": self._setup.on_cpu}
        with Session(
            model, record.provider, kernels=record.kernels or (), progress=self._setup.shows_progress, **arguments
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
            return self._provider.trim()

    def _measure(self, series: Sequence[Feeds]) -> list[Measurement]:
        with self._lock:
            return self._plain.profile(series, self.diff)

    def _feeds(self, feeds: Any, seed: int, dims: Dims | None, shapes: Shapes | None) -> Mapping[str, Value]:
        if feeds is not None and (dims or shapes):
            raise InputError("dims and shapes are for generated inputs, and cannot be given together with feeds.")
        return generate_feeds(self._graph, seed, dims, shapes) if feeds is None else checked_feeds(self._graph, feeds)

    def __repr__(self) -> str:
        return f"Session of {count(len(self._setup.plan), 'node')}: {self._provider.name} on {self._provider.device}"
