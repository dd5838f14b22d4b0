"""The decoding loop. The provider chooses the tokens, the CPU follows it with a cache of its own."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from gpuonnx.analysis.decoding.cache import misshapen, written_error
from gpuonnx.analysis.decoding.divergence import JumpDetector
from gpuonnx.analysis.decoding.evidence import StepEvidence
from gpuonnx.analysis.decoding.log import DecodeLog, StepLog, compare_logits, with_step_error
from gpuonnx.analysis.decoding.repeat import RepeatCheck, random_tensors
from gpuonnx.analysis.diff.driver import DiffOptions
from gpuonnx.analysis.diff.threads import one_blas_thread, start
from gpuonnx.analysis.diff.verdict import CULPRITS
from gpuonnx.analysis.numerics.output_error import FAR
from gpuonnx.analysis.numerics.unspecified import with_recorded_choices
from gpuonnx.errors import InputError, SpillError
from gpuonnx.graph.decoding.feeds import Cache, StepFeeds
from gpuonnx.graph.decoding.prompt import find_tokenizer, prompt_rows
from gpuonnx.graph.decoding.wiring import wire
from gpuonnx.graph.inputs.validate import feeds_by_name
from gpuonnx.graph.values import Value, describe, same
from gpuonnx.results.decoding.diff import DecodeDiff
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.messages import node_title
from gpuonnx.runtime.patch import Patch, apply_patch
from gpuonnx.runtime.progress import with_progress
from gpuonnx.runtime.provider.abilities import Feeds, RunsAhead
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.record import NodeRecord, RunRecord, require_visited
from gpuonnx.runtime.run_setup import RunSetup

Outputs = Mapping[str, Value]  # empty if any is missing


@dataclass
class _UnjudgedRun:
    outputs: Outputs = field(default_factory=dict)
    declined: set[str] = field(default_factory=set)  # the nodes that the provider passed to the CPU
    failed: NodeRecord | None = None


class DecodeLoop:
    """Checks its arguments when it is made. Hold the Session's lock for `run`."""

    def __init__(
        self,
        setup: RunSetup,
        diff: Callable[[DiffOptions, Feeds, str], Diff],
        options: DiffOptions,
        prompt: Any,
        tokens: int,
        feeds: Any,
        cache: Mapping[str, str] | None,
        tokenizer: Any,
        quick: bool,
    ) -> None:
        if isinstance(tokens, bool) or not isinstance(tokens, int | np.integer) or tokens < 1:
            raise InputError(f"tokens is {tokens!r}, but must be the number of steps, 1 or more.")
        self._setup, self._diff, self._options, self._count = setup, diff, options, int(tokens)
        graph, provider = setup.graph, setup.provider
        given = feeds_by_name(graph, feeds)
        wiring = wire(graph, setup.model_path, given, cache)
        self._wiring = wiring
        self._tokenizer = find_tokenizer(tokenizer, setup.model_path, graph.files)
        self._prompts = prompt_rows(prompt, self._tokenizer, wiring.has_encoder)
        self._feeds = StepFeeds(wiring, self._prompts, given, self._count)
        self._cache: Cache = self._feeds.first_cache
        self._cpu_cache: Cache = self._cache
        self._rows: list[list[int]] = [row.tolist() for row in self._prompts]
        # The whole model would ignore a patch, and on_cpu.
        is_as_shipped = provider.placement == "gpu" and not options.patch and not setup.on_cpu
        self._whole = provider if isinstance(provider, RunsAhead) and is_as_shipped else None
        dtype = next((x.dtype.name for x in self._cache.values() if hasattr(x, "dtype")), "")
        self._log = DecodeLog(wiring.logits, cache_dtype=dtype, is_whole=self._whole is not None)
        self._jumps = JumpDetector() if quick else None
        self._evidence = StepEvidence(wiring.cache, setup.spill.budget(is_diff=True))
        self._diffs: dict[int | str, Diff] = {}
        self._patched: set[str] = set()
        self._declined: set[str] = set()  # the nodes that a diff has shown to run on the CPU
        self._has_fault = False  # whether a step so far had a culprit or a doubt
        self._is_damaged = False  # whether a fault has left the cache far from the CPU's

    def run(self) -> DecodeDiff:
        setup, log = self._setup, self._log
        steps = with_progress(range(self._count), self._count, "decode", setup.shows_progress, unit="step")
        with one_blas_thread, ThreadPoolExecutor(1, "gpuonnx-decode") as pool:
            try:
                for step in steps:
                    self._step(step, pool if setup.reference.is_thread_safe else None)
                    if log.stop_reason:
                        break
            except SpillError as error:
                error.samples = self._diffs
                raise
        self._evidence.share(self._cache)
        require_visited([diff._record for diff in self._diffs.values()], self._options.patch.keys() - self._patched)
        if tokenizer := self._tokenizer:
            pairs = [
                (row[: len(prompt)], row[len(prompt) :]) for row, prompt in zip(self._rows, self._prompts, strict=True)
            ]
            log.prompts = [tokenizer.decode(prompt) for prompt, _ in pairs]
            log.texts = [tokenizer.decode(generated, after=prompt) for prompt, generated in pairs]
        return DecodeDiff(self._diffs, log)

    def _step(self, step: int, pool: ThreadPoolExecutor | None) -> None:
        setup, shared, label = self._setup, self._feeds.feeds(), f"step {step}"
        feeds, cpu_feeds = shared | self._cache, shared | self._cpu_cache
        options = replace(self._options, patch=self._patch_once(), varies=not self._evidence.blamed)
        # At first the diff's own reference run has the same cache.
        cpu_run = start(pool, self._run, setup.reference, cpu_feeds, {}) if step and self._wiring.cache else None
        with self._whole_outputs(feeds, label) as outputs:
            run = _UnjudgedRun(outputs)
            if self._jumps and not self._jumps.needs_baseline:
                run = run if self._whole else self._run(setup.provider, feeds, options.patch)
                cpu_outputs = (cpu_run.result() if cpu_run else self._run(setup.reference, cpu_feeds, {})).outputs
                entry = self._compare(run.outputs, cpu_outputs)
                is_due = self._jumps.is_due(entry) or not run.declined <= self._declined
                if not (is_due or self._obstacle(run.outputs, cpu_outputs)):
                    self._advance(entry, run.outputs, cpu_outputs, is_kept=False)
                    return
            diff = self._diffs[step] = self._diff(options, feeds, label)
        self._excuse_damage(diff, cpu_feeds, label)
        self._conclude(step, diff, feeds, run, cpu_run.result().outputs if cpu_run else {})

    def _conclude(self, step: int, diff: Diff, feeds: Feeds, run: _UnjudgedRun, cpu_outputs: Outputs) -> None:
        """Choose the step's tokens, and decide what to keep of its diff."""
        outputs, on_same_cache = run.outputs, self._recorded(diff._cpu_run)
        cpu_outputs = cpu_outputs or on_same_cache  # only a diff gets past a node with no reference
        if self._obstacle(outputs, cpu_outputs):
            outputs = self._recorded(diff._record)
            if self._whole:
                diff._record.notes.append("The whole model gave no usable outputs, so this step's are node by node.")
        self._log.stop_reason = self._obstacle(outputs, cpu_outputs)
        entry = with_step_error(self._compare(outputs, cpu_outputs), self._logits(outputs), self._logits(on_same_cache))
        random = random_tensors(diff._record, diff._judgements).intersection(self._wiring.outputs)
        entry = replace(entry, doubt=self._doubt(diff, run, entry, random))
        self._log.is_random |= bool(random)
        self._declined.update(each.node.name for each in diff._record.steps if each.declined)
        is_first_doubt = bool(entry.doubt) and self._log.first_doubt is None
        is_first_divergence = entry.differs and not any(earlier.differs for earlier in self._log.steps)
        # The step that a clean result opens on.
        is_last = step in (self._count - 1, *[1] * bool(self._jumps)) or bool(self._log.stop_reason)
        is_kept = self._evidence.wants_in_full(diff._judgements) or is_first_doubt or is_first_divergence or is_last
        self._has_fault |= bool(self._evidence.blamed or entry.doubt)
        if is_kept:
            self._evidence.keep_in_full(diff._record, diff._cpu_run)
        else:
            self._evidence.keep_outline(diff._record, diff._cpu_run, diff._judgements, feeds, outputs)
        if self._jumps:
            self._jumps.add_diff(entry)
        if self._log.stop_reason:
            self._log.steps.append(entry)
        else:
            self._advance(entry, outputs, cpu_outputs, is_kept)

    def _doubt(self, diff: Diff, run: _UnjudgedRun, entry: StepLog, random: set[str]) -> str:
        """What went wrong in this step although its diff does not show it, as a clause."""
        record, failed = diff._record, run.failed
        if failed and failed.failure and not any(s.failure for s in record.steps if s.node.name == failed.node.name):
            return f"the {node_title(failed.node)} failed once, and not when it was run again: {failed.failure}"
        if self._is_damaged or any(done.verdict in CULPRITS for done in diff._judgements):
            return ""
        runs = with_recorded_choices(run.outputs, record), self._recorded(record), self._recorded(diff._cpu_run)
        used, recorded, on_cpu = map(self._taken, runs)
        if used and recorded and on_cpu:
            before = {present: self._cache[past] for past, present in self._wiring.cache.items()}
            check = RepeatCheck(before, recorded, on_cpu, random)
            if doubt := (
                check.of_whole_model(used, diff._output_errors, diff._judgements)
                if self._whole
                else check.of_quick_run(used, record)
            ):
                return doubt
        rows = (row for row in diff._output_errors if row.output == self._wiring.logits)
        is_right = any(row.is_against_float64 and not row.is_far for row in rows)  # it is the CPU that overflows
        is_lost = math.isinf(entry.error) and not (is_right or self._has_fault)
        return "the error of the logits is not finite" if is_lost else ""

    def _taken(self, outputs: Outputs) -> Outputs:
        """What decoding takes from each output."""
        if not outputs:
            return {}
        cache = self._feeds.next_cache(self._cache, outputs)
        presents = {present: cache[past] for past, present in self._wiring.cache.items()}
        return {self._wiring.logits: self._logits(outputs), **presents}

    def _advance(self, entry: StepLog, outputs: Outputs, cpu_outputs: Outputs, is_kept: bool) -> None:
        choices = list(entry.choices)
        for at, (row, choice) in enumerate(zip(self._rows, entry.choices, strict=True)):
            if self._tokenizer:
                text, other = (self._tokenizer.decode([token], row) for token in (choice.token, choice.reference_token))
                choices[at] = replace(choice, text=text, reference_text=other)
            row.append(choice.token)
        self._log.steps.append(replace(entry, choices=choices))
        cache = self._feeds.next_cache(self._cache, outputs)
        self._evidence.advance(self._cache, cache, is_kept)
        self._cache, self._cpu_cache = cache, self._feeds.next_cache(self._cpu_cache, cpu_outputs)
        self._is_damaged |= self._has_fault and entry.cache_error > FAR
        self._feeds.advance(np.array([choice.token for choice in choices]))

    def _compare(self, outputs: Outputs, cpu_outputs: Outputs) -> StepLog:
        entry = compare_logits(self._logits(outputs), self._logits(cpu_outputs))
        if not entry.choices:
            return entry
        cache, cpu_cache = self._next_caches(outputs, cpu_outputs)
        return replace(entry, cache_error=written_error((self._cache, cache), (self._cpu_cache, cpu_cache)))

    def _obstacle(self, outputs: Outputs, cpu_outputs: Outputs) -> str:
        """Why decoding cannot go on from these outputs; empty if it can."""
        if not (outputs and cpu_outputs):
            return "its outputs were not computed"
        name = self._wiring.logits
        if self._logits(cpu_outputs) is None:
            raise InputError(f"The output {name!r}, {describe(cpu_outputs[name])}, holds no logits for the next token.")
        cache, cpu_cache = self._next_caches(outputs, cpu_outputs)
        got, want = {name: outputs[name]}, {name: cpu_outputs[name]}
        for past, present in self._wiring.cache.items():
            got[present], want[present] = cache[past], cpu_cache[past]
        wrong = misshapen(got, want)
        return f"{wrong!r} is {describe(got[wrong])}, and not {describe(want[wrong])}" if wrong else ""

    def _next_caches(self, outputs: Outputs, cpu_outputs: Outputs) -> tuple[Cache, Cache]:
        return self._feeds.next_cache(self._cache, outputs), self._feeds.next_cache(self._cpu_cache, cpu_outputs)

    def _logits(self, outputs: Outputs) -> Value:
        return self._feeds.last_logits(outputs.get(self._wiring.logits))

    def _excuse_damage(self, diff: Diff, cpu_feeds: Feeds, label: str) -> None:
        """A cache of garbage or NaN can make a healthy node fail. So a new culprit must fail on the CPU's cache too."""
        culprits = (done for done in diff._judgements if done.verdict in CULPRITS and not done.step.patched)
        new = [done for done in culprits if done.step.node.name not in self._evidence.blamed]
        if new and self._is_damaged:
            again = self._diff(replace(self._options, patch={}, varies=False), cpu_feeds, label)
            confirmed = {name for finding in again.culprits for name in finding.nodes}
            for done in (done for done in new if done.step.node.name not in confirmed):
                done.excuse("it fails only on the cache that an earlier fault has damaged")
                done.group, done.together, done.wrong_together, done.impacts = (), {}, {}, {}

    @contextmanager
    def _whole_outputs(self, feeds: Feeds, label: str) -> Iterator[Outputs]:
        self._setup.begin("decode", label)
        with ExitStack() as stack:
            results = stack.enter_context(self._whole.running_ahead(feeds)) if self._whole else None
            yield {} if results is None else dict(zip(self._setup.graph.outputs, results, strict=True))

    def _run(self, provider: Provider, feeds: Feeds, patch: Patch) -> _UnjudgedRun:
        """Run node by node, and judge nothing."""
        setup, names = self._setup, self._wiring.outputs
        executor = Executor(setup.graph, setup.plan, provider, setup.reference, feeds)
        executor.kept.update(names)
        declined = set()
        for step in executor:
            if step.failed:
                return _UnjudgedRun(failed=step)
            if step.declined:
                declined.add(step.node.name)
            apply_patch(executor, step, patch)
        return _UnjudgedRun({name: executor.value(name) for name in names}, declined)

    def _recorded(self, record: RunRecord) -> Outputs:
        names = self._wiring.outputs
        return {name: record.value(name) for name in names} if all(map(record.has, names)) else {}

    def _patch_once(self) -> Patch:
        """A quick decoding may run a step twice. A patch that counts its calls must still count steps."""
        results: dict[str, tuple[Value, Value]] = {}

        def call(name: str, value: Value) -> Value:
            self._patched.add(name)
            if not (name in results and same(results[name][0], value)):
                results[name] = value, self._options.patch[name](value.copy() if hasattr(value, "copy") else value)
            return results[name][1]

        return {name: partial(call, name) for name in self._options.patch}
