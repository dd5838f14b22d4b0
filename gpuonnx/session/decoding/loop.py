"""The decoding loop. The provider chooses the tokens, the CPU follows it with a cache of its own."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpuonnx.analysis.decoding.log import DecodeLog, StepLog
from gpuonnx.analysis.diff.driver import DiffDriver, DiffOptions
from gpuonnx.analysis.diff.playback import CleanVerdicts, can_play_back, capture
from gpuonnx.analysis.diff.threads import one_blas_thread, start
from gpuonnx.analysis.diff.verdict import CULPRITS
from gpuonnx.analysis.fusion.whole_model import WHOLE_RUNS, start_whole_model
from gpuonnx.analysis.numerics.precision.probing import Prober
from gpuonnx.errors import InputError, LateFailure, SpillError
from gpuonnx.graph.decoding.feeds import Cache, StepFeeds
from gpuonnx.graph.decoding.prompt import find_tokenizer, prompt_rows
from gpuonnx.graph.decoding.wiring import wire
from gpuonnx.graph.inputs.validate import feeds_by_name
from gpuonnx.graph.values import Value, same
from gpuonnx.results.decoding.diff import DecodeDiff
from gpuonnx.results.diff import Diff
from gpuonnx.runtime.patch import Patch
from gpuonnx.runtime.progress import with_progress
from gpuonnx.runtime.provider.abilities import Feeds, Replays, RunsAhead
from gpuonnx.runtime.record import RunRecord, require_visited
from gpuonnx.runtime.run_setup import RunSetup
from gpuonnx.session.decoding.conclusions import Conclusions
from gpuonnx.session.decoding.step import DecodeStep, Outputs, run_unjudged
from gpuonnx.session.decoding.workers import DecodeWorkers, worker_count

_MAX_SMALL_STEP = 128 << 20  # bytes of tensors; up to this, a step may wait for its verdicts, and stay on the GPU


class DecodeLoop:
    """Checks its arguments when it is made. Hold the Session's lock for `run`."""

    def __init__(
        self,
        setup: RunSetup,
        prober: Prober | None,
        finish: Callable[[DiffDriver], Diff],
        options: DiffOptions,
        prompt: Any,
        tokens: int,
        feeds: Any,
        cache: Mapping[str, str] | None,
        tokenizer: Any,
        quick: bool,
        workers: int | None,
    ) -> None:
        if isinstance(tokens, bool) or not isinstance(tokens, int | np.integer) or tokens < 1:
            raise InputError(f"tokens is {tokens!r}, but must be the number of steps, 1 or more.")
        self._setup, self._prober, self._finish = setup, prober, finish
        self._options, self._count = options, int(tokens)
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
        self._past = Conclusions(wiring, self._log, self._count, setup.spill.budget(is_diff=True), quick)
        self._diffs: dict[int | str, Diff] = {}
        self._patched: set[str] = set()
        self._is_small = False  # whether the last diff was
        self._replay = provider.node_replay() if isinstance(provider, Replays) and not options.sanitize else None
        self._worker_count = worker_count(workers, graph, self._count)
        if quick or not (wiring.cache and prober and can_play_back(provider, options, has_kept_runs=bool(self._whole))):
            self._worker_count = 0
        self._workers: DecodeWorkers | None = None
        self._was_refused = False  # whether a step has needed more than a worker can do
        self._pending: deque[tuple[DecodeStep, DiffDriver, Future[CleanVerdicts | None]]] = deque()

    def run(self) -> DecodeDiff:
        setup, log = self._setup, self._log
        steps = with_progress(range(self._count), self._count, "decode", setup.shows_progress, unit="step")
        with one_blas_thread, ThreadPoolExecutor(1, "gpuonnx-decode") as pool, ExitStack() as stack:
            if self._worker_count:
                with suppress(OSError):  # the system has no process to spare
                    self._workers = stack.enter_context(closing(DecodeWorkers(setup, self._worker_count)))
            try:
                for _ in steps:
                    self._step(pool if setup.reference.is_thread_safe else None)
                    if log.stop_reason:
                        break
                self._settle()
            except SpillError as error:
                error.samples = self._diffs
                raise
        self._past.evidence.share(self._cache)
        require_visited([diff._record for diff in self._diffs.values()], self._options.patch.keys() - self._patched)
        if tokenizer := self._tokenizer:
            pairs = [
                (row[: len(prompt)], row[len(prompt) :]) for row, prompt in zip(self._rows, self._prompts, strict=True)
            ]
            log.prompts = [tokenizer.decode(prompt) for prompt, _ in pairs]
            log.texts = [tokenizer.decode(generated, after=prompt) for prompt, generated in pairs]
        return DecodeDiff(self._diffs, log)

    def _step(self, pool: ThreadPoolExecutor | None) -> None:
        if self._workers and not (self._hands_over or self._pending):
            self._workers.close()
            self._workers = None
        step = DecodeStep(self._wiring, self._feeds, self._cache, self._cpu_cache)
        options, cpu_run = replace(self._options, patch=self._patch_once()), self._start_cpu_run(step, pool)
        is_quick = bool(self._past.jumps and not self._past.jumps.needs_baseline)
        if is_quick and self._passes_quickly(step, options.patch, cpu_run):
            return
        driver = self._driver(options, step.feeds, step.label)
        may_wait = not is_quick and self._runs_ahead(step, driver) and self._hands_over
        if may_wait:
            if self._whole:  # it runs while earlier steps are concluded
                start_whole_model(self._whole, driver.record)
            self._settle(max(self._worker_count - 2, 0))  # which leaves one for this step, and one for the CPU's run
        if self._whole and not is_quick:
            step.run_whole_model(self._whole, list(self._setup.graph.outputs), WHOLE_RUNS if may_wait else 1)
        if not (may_wait and self._hand_over(step, driver, cpu_run)):
            self._settle()
            diff = self._judged_here(step, driver)
            self._choose_outputs(step, diff, cpu_run())
            self._past.conclude(step, diff)

    @property
    def _hands_over(self) -> bool:
        """A fault mostly returns, and no worker can look into it."""
        return bool(self._workers) and not (self._was_refused or self._past.evidence.blamed)

    def _driver(self, options: DiffOptions, feeds: Feeds, label: str) -> DiffDriver:
        return DiffDriver(self._setup, self._prober, options, feeds, None, label)

    def _runs_ahead(self, step: DecodeStep, driver: DiffDriver) -> bool:
        """Run the provider to the step's end, where that helps. Returns whether it got there."""
        is_complete = self._is_small and bool(self._replay or self._workers) and driver.run_ahead(self._replay)
        if driver.late_failure:
            step.late_failure, self._replay = driver.late_failure, None
        return is_complete

    def _start_cpu_run(self, step: DecodeStep, pool: ThreadPoolExecutor | None) -> Callable[[], Outputs]:
        """Returns a function that waits for the CPU's outputs on its own cache."""
        setup, names = self._setup, list(self._wiring.outputs)
        run = partial(run_unjudged, setup, setup.reference, step.cpu_feeds, names, {})
        if step.number and self._workers:
            elsewhere = self._workers.run_on_cpu(step.cpu_feeds, names)
            return lambda: (elsewhere.result() or start(None, run).result()).outputs
        if step.number and (self._wiring.cache or (self._past.jumps and not self._past.jumps.needs_baseline)):
            here = start(pool, run)
            return lambda: here.result().outputs
        return dict  # the diff's own reference run has the same cache

    def _passes_quickly(self, step: DecodeStep, patch: Patch, cpu_run: Callable[[], Outputs]) -> bool:
        """Compare only the outputs, and go on from them unless a diff is due."""
        setup = self._setup
        setup.begin("decode", step.label)
        if self._whole:
            step.run_whole_model(self._whole, list(setup.graph.outputs), 1)
        else:
            losses = setup.provider.device_loss_count
            try:
                with self._replay() if self._replay and self._is_small else nullcontext():
                    run = run_unjudged(setup, setup.provider, step.feeds, list(self._wiring.outputs), patch)
                step.run = run
            except LateFailure as error:  # the diff then names the node
                step.late_failure, self._replay = error.failure if setup.provider.recover() == losses else None, None
        step.outputs, step.cpu_outputs = step.run.outputs, cpu_run()
        entry = step.compare()
        assert self._past.jumps
        if self._past.jumps.is_due(entry) or not step.run.declined <= self._past.declined or step.obstacle():
            return False
        with step.recalled(self._whole):  # which leaves what went wrong before for the next diff to tell
            self._past.log_step(step, self._advance(step, entry), is_kept=False)
        return True

    def _hand_over(self, step: DecodeStep, driver: DiffDriver, cpu_run: Callable[[], Outputs]) -> bool:
        """Have a worker judge the step, and go on without its verdicts. They change no token and no cache."""
        if not self._hands_over or (step.kept and step.kept.has_failed):
            return False
        step.outputs, step.cpu_outputs = step.run.outputs or step.recorded(driver.record), cpu_run()
        if step.obstacle():
            return False
        assert self._workers and self._prober
        if self._whole and not self._pending:  # the check of the whole model may need any probe
            driver.probe()
        captured = capture(driver, self._setup.provider, self._prober, step.kept)
        self._pending.append((step, driver, self._workers.judge(captured)))
        self._measure(driver.record)
        step.entry = self._advance(step, step.compare())
        return True

    def _settle(self, most: int = 0) -> None:
        """Conclude the steps that were handed over, in order: those that are ready, and more until `most` are left."""
        while self._pending and (len(self._pending) > most or self._pending[0][2].done() or self._is_crowded()):
            step, driver, future = self._pending.popleft()
            if verdicts := future.result():
                environment = self._diffs[step.number - 1]._record.environment
                diff = Diff(*verdicts.applied(driver, environment), outputs=verdicts.outputs)
                self._diffs[step.number] = diff
            else:  # the same run is judged, so that a fault which comes and goes is not lost
                self._was_refused, diff = True, self._judged_here(step, driver)
            self._past.conclude(step, diff)

    def _is_crowded(self) -> bool:
        """Whether the steps that wait leave too little of the memory budget for the next."""
        budgets = [driver.record.budget for _, driver, _ in self._pending]
        return sum(budget.held for budget in budgets) > budgets[0].limit / 2

    def _judged_here(self, step: DecodeStep, driver: DiffDriver) -> Diff:
        driver.options = replace(driver.options, varies=not self._past.evidence.blamed)
        with step.recalled(self._whole):
            diff = self._diffs[step.number] = self._finish(driver)
        self._excuse_damage(diff, step)
        self._measure(diff._record)
        return diff

    def _measure(self, record: RunRecord) -> None:
        budget = record.budget
        self._is_small = budget.held + budget.spilled <= min(_MAX_SMALL_STEP, budget.limit / 2)

    def _choose_outputs(self, step: DecodeStep, diff: Diff, cpu_outputs: Outputs) -> None:
        """Only a diff gets past a failure, or a node with no reference."""
        step.outputs, step.cpu_outputs = step.run.outputs, cpu_outputs or step.recorded(diff._cpu_run)
        if step.obstacle():
            step.outputs = step.recorded(diff._record)
            if self._whole:
                diff._record.notes.append("The whole model gave no usable outputs, so this step's are node by node.")
            self._log.stop_reason = step.obstacle()
        step.entry = step.compare() if self._log.stop_reason else self._advance(step, step.compare())

    def _advance(self, step: DecodeStep, entry: StepLog) -> StepLog:
        """Go on from the step's outputs. Returns the entry with its tokens as text."""
        choices = list(entry.choices)
        for at, (row, choice) in enumerate(zip(self._rows, entry.choices, strict=True)):
            if self._tokenizer:
                text, other = (self._tokenizer.decode([token], row) for token in (choice.token, choice.reference_token))
                choices[at] = replace(choice, text=text, reference_text=other)
            row.append(choice.token)
        self._cache, self._cpu_cache = step.next_caches()
        self._feeds.advance(np.array([choice.token for choice in choices]))
        return replace(entry, choices=choices)

    def _excuse_damage(self, diff: Diff, step: DecodeStep) -> None:
        """A cache of garbage or NaN can make a healthy node fail. So a new culprit must fail on the CPU's cache too."""
        culprits = (done for done in diff._judgements if done.verdict in CULPRITS and not done.step.patched)
        new = [done for done in culprits if done.step.node.name not in self._past.evidence.blamed]
        if new and self._past.is_damaged:
            options = replace(self._options, patch={}, varies=False)
            again = self._finish(self._driver(options, step.cpu_feeds, step.label))
            confirmed = {name for finding in again.culprits for name in finding.nodes}
            for done in (done for done in new if done.step.node.name not in confirmed):
                done.excuse("it fails only on the cache that an earlier fault has damaged")
                done.group, done.together, done.wrong_together, done.impacts = (), {}, {}, {}

    def _patch_once(self) -> Patch:
        """A quick decoding may run a step twice. A patch that counts its calls must still count steps."""
        results: dict[str, tuple[Value, Value]] = {}

        def call(name: str, value: Value) -> Value:
            self._patched.add(name)
            if not (name in results and same(results[name][0], value)):
                results[name] = value, self._options.patch[name](value.copy() if hasattr(value, "copy") else value)
            return results[name][1]

        return {name: partial(call, name) for name in self._options.patch}
