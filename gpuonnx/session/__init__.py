"""The Session, which loads a model, opens a provider, and starts each kind of run."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from gpuonnx.analysis.diff.driver import DiffDriver, DiffOptions, new_prober
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.outputs.metrics import Metric
from gpuonnx.errors import InputError, SpillError
from gpuonnx.fixes.float16.mixed_precision import criteria
from gpuonnx.graph.inputs.generate import generate_feeds
from gpuonnx.graph.inputs.validate import are_samples, checked_feeds, named_samples
from gpuonnx.graph.io.load import ModelSource, loading
from gpuonnx.graph.values import Value
from gpuonnx.providers.registry import find_provider, library_paths, open_provider, open_reference, require_accepted
from gpuonnx.results.decoding.diff import DecodeDiff
from gpuonnx.results.diff import Diff
from gpuonnx.results.float16 import Float16Report
from gpuonnx.results.memory import Growth
from gpuonnx.results.multi_sample import SampledDiff
from gpuonnx.results.profile import Profile
from gpuonnx.results.stepper import Stepper
from gpuonnx.results.trace import Trace
from gpuonnx.runtime.child_process import find_interpreter
from gpuonnx.runtime.lock import SessionLock
from gpuonnx.runtime.patch import Patch, check_patch
from gpuonnx.runtime.plan import plan_nodes
from gpuonnx.runtime.profiling.data import Measurement
from gpuonnx.runtime.provider.abilities import Feeds
from gpuonnx.runtime.provider.base import ProviderOptions
from gpuonnx.runtime.provider.kernel import Kernel, KernelRegistry
from gpuonnx.runtime.record import Choice, RunRecord, require_visited
from gpuonnx.runtime.run_setup import RunSetup
from gpuonnx.runtime.tensor_store.store import SpillConfig
from gpuonnx.session.branch_samples import add_branch_samples
from gpuonnx.session.decoding.loop import DecodeLoop
from gpuonnx.session.generated_sizes import with_modest_sizes
from gpuonnx.session.plain_runs import PlainRuns
from gpuonnx.text import count, suggestion

Dims = Mapping[str, int]
Shapes = Mapping[str, Sequence[int]]


class Session:
    """A model on a provider, run one node at a time.

    Args:
        model: A path, the bytes of a model, or an `onnx.ModelProto`.
        provider: "wgpu" for gpuonnx's kernels, "cpu" for the reference alone, one of ONNX Runtime's, as
            "ort:dml" or "DmlExecutionProvider", or one that another package adds.
        adapter: An index, or part of a name, vendor, type or backend: "nvidia", "integrated", "vulkan". For an `ort`
            provider, a `device_id` or part of a device's name; for a plugin, a number counts its devices.
        kernels: Your own kernels for `wgpu`, which replace built-in ones.
        on_cpu: Names of nodes or op types to keep on the CPU.
        progress: Whether runs longer than 1.5 s show a progress bar. By default they do in a notebook or a terminal.
        pool_limit: The most bytes of idle GPU buffers that `wgpu` keeps for reuse; by default 1 GiB.
        memory_budget: The bytes of tensors that one trace or diff may hold in memory: a number, "500MB", "2GiB" or
            infinity. By default a quarter of the free memory, and for a diff at most 512 MiB.
        spill_folder: Where the other tensors go, oldest first; by default the system's temporary folder.
        provider_options: Passed to the provider.
        optimization: ONNX Runtime's level for the whole model: "all", "extended", "basic" or "none".
        custom_op_libraries: Paths of shared libraries, registered with an `ort` provider and with the CPU reference.
        timeout: The seconds that ONNX Runtime may take for one load or run before it counts as hung; None for no limit.
        session_config: ONNX Runtime's session config entries, such as {"ep.dml.disable_graph_fusion": "1"}.
        python: The path of another Python interpreter, whose onnxruntime runs the provider. It needs no gpuonnx.
        io_binding: Run the whole model on an `ort` provider from buffers that stay on the device. Graph capture
            turns this on.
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
        session_config: Mapping[str, Any] | None = None,
        python: str | os.PathLike[str] | None = None,
        io_binding: bool = False,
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
            adapter=adapter,
            kernels=self._kernels,
            provider_options=provider_options or {},
            optimization=optimization,
            custom_op_libraries=libraries,
            timeout=timeout,
            pool_limit=pool_limit,
            session_config=session_config or {},
            python=None if python is None else find_interpreter(python),
            io_binding=bool(io_binding),
        )
        with loading(model) as loaded, self._lock:
            self._provider = open_provider(options)
            reference = open_reference(self._kernels, libraries)
        self._graph = graph = loaded()
        self._provider.attach(graph)
        for library in libraries:
            graph.files.add(library, "a custom-op library")
        self.adapter = self._provider.adapter
        """The adapter of a `wgpu` Session; None for any other."""
        path = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
        self._setup = RunSetup(graph, plan_nodes(graph, on_cpu), self._provider, reference, spill, path, progress)
        self._lock.provider = self._provider
        self._prober, self._plain = new_prober(self._setup), PlainRuns(self._setup)

    def register(self, kernel: Kernel) -> None:
        """Use this kernel from now on, in place of any other for its domain, op type and opset."""
        require_accepted(type(self._provider), self._provider.name, "kernels")
        with self._lock:
            self._kernels.add(kernel)
            self._prober = new_prober(self._setup)

    def close(self) -> None:
        """End the provider's worker process, if it has one, as leaving a `with` block does. A later run restarts it."""
        with self._lock:
            self._provider.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, output_names: Sequence[str] | None, feeds: Any) -> list[Value]:
        """Return the named tensors; with None, the outputs. Raises NodeError, and warns once of a CPU fallback."""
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
        """Run the model and capture every tensor. A node that fails gives a warning and an entry in `Trace.errors`.

        Args:
            feeds: The inputs: arrays by name, a lone array, or the path of a file or folder. By default generated.
            until: The node or tensor to stop after.
            capture: Keep only the feeds, the outputs, and these op types, nodes or tensors; `*` matches any text.
            seed: The seed of generated inputs.
            dims: The sizes of named dimensions in generated inputs, as {"batch": 4}.
            shapes: The whole shapes of generated inputs, by input name.
        """
        with self._lock:
            self._setup.begin("trace")
            values = self._feeds(feeds, seed, dims, shapes)
            record = self._plain.trace(values, seed if feeds is None else None, capture, until)
            record.probed = self._prober.results if self._prober else {}
            if self._prober and self._provider.may_lower_float32:  # `compare` judges a trace without the provider
                self._prober.cover_run(record)
            record.environment = self._setup.environment()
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

        Args:
            feeds: The inputs, as for `trace`. Generated ones get more samples for the If branches that they miss.
            samples: In place of `feeds`: a mapping of names to feeds; a list of feeds, named 0, 1, ...; or how many to
                generate, named "seed 0", "seed 1", ...
            patch: Maps tensor names to functions, whose results are judged as if the nodes had produced them.
            rtol: A relative tolerance that replaces the automatic bounds of float tensors.
            atol: An absolute tolerance that does the same.
            sanitize: Also look for unwritten elements, stray writes and results that differ between repeats.
            capture: As for `trace`. Every node is still judged, and the culprits' tensors are kept.
            seed: The seed of generated inputs; of the first, if there are several samples.
            dims: The sizes of named dimensions in generated inputs.
            shapes: The whole shapes of generated inputs, by input name.
        """
        new_stepper = partial(self._step, self._diff_options(patch, rtol, atol, sanitize, capture))
        is_single = samples is None and not are_samples(self._graph, feeds)
        named = {f"seed {seed}": (feeds, seed)} if is_single else named_samples(self._graph, feeds, samples, seed)
        diffs: dict[int | str, Diff] = {}
        # The stepper's finalizers would swallow an interrupt outside the lock.
        with self._lock, self._setup.spill.one_budget():
            try:
                for name, (given, own) in named.items():
                    values, label = self._feeds(given, own, dims, shapes), "" if is_single else f"sample {name!r}"
                    diffs[name] = new_stepper(values, own if given is None else None, label)._finished()
                if all(given is None for given, _ in named.values()):
                    add_branch_samples(diffs, self._setup.reference, new_stepper)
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
        """Start the same run as `diff`, with the same arguments, paused before its first node."""
        options = replace(self._diff_options(patch, rtol, atol, sanitize, capture), in_stretches=False)
        return self._step(options, self._feeds(feeds, seed, dims, shapes), seed if feeds is None else None, "")

    def decode(
        self,
        input_ids: Any,
        tokens: int = 32,
        feeds: Any = None,
        patch: Patch | None = None,
        *,
        tokenizer: Any = None,
        cache: Mapping[str, str] | None = None,
        quick: bool = False,
        workers: int | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        sanitize: bool = False,
    ) -> DecodeDiff:
        """Generate tokens greedily with a language model, and diff each step. The CPU follows the provider's tokens.

        Args:
            input_ids: The prompt, as token ids or as text; or a batch of prompts, which may differ in length.
            tokens: The number of steps. Step 0 runs the prompt. An end-of-text token does not stop them.
            feeds: Other inputs by name, or the path of a file of them. An array stays the same, except that a mask,
                positions or a cache are those of step 0. A function is called with each step and its input_ids.
            patch: As for `diff`, at every step.
            tokenizer: The path of a tokenizer.json, or a tokenizer of `tokenizers` or `transformers`. By default the
                tokenizer.json beside the model.
            cache: Maps cache inputs of unusual names to the outputs that update them.
            quick: Compare only the logits and the cache at most steps, and diff those where they part.
            workers: How many processes judge steps side by side; 0 for none. By default up to 8, where they help.
            rtol: As for `diff`.
            atol: As for `diff`.
            sanitize: As for `diff`.
        """

        def finish(driver: DiffDriver) -> Diff:
            return Stepper(driver, self._lock, iter)._finished()

        options = self._diff_options(patch, rtol, atol, sanitize, None)
        with self._lock:
            arguments = options, input_ids, tokens, feeds, cache, tokenizer, quick, workers
            return DecodeLoop(self._setup, self._prober, finish, *arguments).run()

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
        """Measure partitions, memory and time, after one warm-up run. Arguments are as for `trace`."""
        return Profile(self._measure([self._feeds(feeds, seed, dims, shapes)])[0], self._graph.files)

    def float16(
        self,
        feeds: Any = None,
        *,
        samples: Any = None,
        tolerance: float | None = None,
        metric: Metric | None = None,
        at_least: float | None = None,
        seed: int = 0,
        dims: Dims | None = None,
        shapes: Shapes | None = None,
    ) -> Float16Report:
        """Whether this float32 model survives float16, and which nodes must stay in float32 if it does not.

        It must pass on the provider and on the CPU. The arguments that are not listed are as for `diff`.

        Args:
            tolerance: The relative error that the worst row of any output may have; 0.04 unless a metric is given.
                Integers wider than a byte must be equal.
            metric: "cosine", the lowest of any output and sample; "top1", the share of the first output's rows whose
                largest element stays in place; or a function `(outputs, expected)` of two dicts by output name,
                which is averaged over the samples. Higher is better.
            at_least: The score that the metric must reach; by default 0.999 for "cosine" and 0.99 for "top1".
        """
        wanted, is_single = (
            criteria(tolerance, metric, at_least),
            samples is None and not are_samples(self._graph, feeds),
        )
        named: dict[int | str, tuple[Any, int]] = {f"seed {seed}" if feeds is None else 0: (feeds, seed)}
        named = named if is_single else named_samples(self._graph, feeds, samples, seed)
        with self._lock:
            values = {name: self._feeds(given, own, dims, shapes) for name, (given, own) in named.items()}
            are_generated = all(given is None for given, _ in named.values())
            _, record = self._setup.start({}, seed if are_generated else None, capture=None, is_diff=True)
            record.probed = self._prober.results if self._prober else {}
        return Float16Report(record, values, wanted, partial(self._diff_of_other, record))

    def _diff_of_other(self, record: RunRecord, model: ModelSource, on_cpu: Sequence[str], **inputs: Any) -> Diff:
        arguments: dict[str, Any] = self._provider.session_arguments(record.settings) | {"on_cpu": on_cpu}
        with Session(
            model, record.provider, kernels=record.kernels or (), progress=self._setup.shows_progress, **arguments
        ) as other:
            other._graph.files.include(self._graph.files)
            return other.diff(**inputs)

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
        if feeds is not None:
            return checked_feeds(self._graph, feeds)
        with self._lock:
            return with_modest_sizes(
                self._graph, generate_feeds(self._graph, seed, dims, shapes), self._setup.reference
            )

    def __repr__(self) -> str:
        return f"Session of {count(len(self._setup.plan), 'node')}: {self._provider.name} on {self._provider.device}"
