"""Drives one diff: runs each node, has it judged, and checks the whole model and the outputs at the end."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, filterfalse, takewhile
from typing import NamedTuple

import numpy as np

from gpuonnx.analysis.diff.cross_check import add_second_opinions
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.precision_note import precision_note
from gpuonnx.analysis.fusion.findings import adopt_group_findings
from gpuonnx.analysis.fusion.lone_nodes import stretch_notes, unconfirmed
from gpuonnx.analysis.fusion.whole_model import check_whole_model, start_whole_model
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.output_error import OutputError
from gpuonnx.analysis.numerics.precision.probing import Prober, is_weight
from gpuonnx.analysis.outputs.check import OutputCheck
from gpuonnx.analysis.variation.search import add_variations
from gpuonnx.errors import Cause, DeviceLost, Failure, LateFailure
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, same
from gpuonnx.runtime.executor import Executor
from gpuonnx.runtime.patch import Patch, apply_patch
from gpuonnx.runtime.provider.abilities import Feeds, OffersSecondOpinion, RunBlock, RunsWholeModels
from gpuonnx.runtime.provider.base import compute_on
from gpuonnx.runtime.record import Choice, NodeRecord, RunRecord
from gpuonnx.runtime.run_setup import RunSetup
from gpuonnx.runtime.stretches.runner import StretchRunner


@dataclass(frozen=True)
class DiffOptions:
    patch: Patch
    tolerance: Tolerance
    sanitize: bool
    capture: Choice
    varies: bool = True  # whether to look for the change that makes a failing node run
    in_stretches: bool = True  # whether the provider may run many nodes at once


class _RunStep(NamedTuple):
    step: NodeRecord
    last_uses: Sequence[str]
    missing: Sequence[str]  # its outputs that were not computed


class DiffDriver:
    """Iterate over `steps`, then call `conclude`, which may replace `record` and `judge`. Hold the Session's lock."""

    def __init__(
        self, setup: RunSetup, prober: Prober | None, options: DiffOptions, feeds: Feeds, seed: int | None, label: str
    ) -> None:
        """`seed` is that of generated feeds, and `label` what later runs call this one."""
        self._setup, self._prober, self.options, self._label = setup, prober, options, label
        provider = setup.provider
        self._fusing = provider if isinstance(provider, RunsWholeModels) and provider.placement == "gpu" else None
        self._alone: set[str] = set()  # the nodes that were wrong in a stretch, and not in the same way alone
        self._stretch_failures: Sequence[Failure] = ()
        self.late_failure: Failure | None = None  # why a run ahead was given up
        self.outputs: Sequence[OutputError] = ()
        setup.begin("diff", label)
        self._start(feeds, seed, options.in_stretches)

    def _start(self, feeds: Feeds, seed: int | None, in_stretches: bool) -> None:
        setup, options, alone = self._setup, self.options, self._alone
        self.executor, self.record = setup.start(feeds, seed, options.capture, is_diff=True)
        self.executor.sanitize, self.executor.holds_all = options.sanitize, True
        bounds = {name: None if bound is None else float(bound) for name, bound in vars(options.tolerance).items()}
        self.record.settings |= {**bounds, "sanitize": bool(options.sanitize)}
        self.record.probed = self._prober.results if self._prober else {}
        # The search for a failing fusion may need any tensor.
        forgets = options.capture is not None and not isinstance(setup.provider, RunsWholeModels)
        self.judge = Judge(self.record, setup.reference, options.tolerance, forgets, self._prober)
        self._unrun, self._unjudged = _run_steps(self.executor, options.patch), list[_RunStep]()
        self.steps = _judged_steps(chain(self._unjudged, self._unrun), self.executor, self.judge)
        if in_stretches and self._fusing and setup.stretches:
            when_idle = partial(start_whole_model, self._fusing, self.record)
            is_alone = partial(_is_alone, alone, options.patch)
            runner = StretchRunner(setup.stretches, self.record.budget.limit, is_alone, when_idle)
            self.executor.known_results, self._stretch_failures = runner, runner.failures
            self.steps = _followed_by(self.steps, when_idle)

    def run_ahead(self, block: RunBlock | None) -> bool:
        """Run the provider, and judge nothing yet. Returns whether every node gave its results.

        It stops at a node that fails, and `steps` goes on from there. In a `block`, all is downloaded at the end.
        """
        provider, losses = self._setup.provider, self._setup.provider.device_loss_count
        try:
            with ExitStack() as stack:
                for context in (block, self.executor.reading_at_end) if block else ():
                    stack.enter_context(context())
                for ran in self._unrun:
                    self._unjudged.append(ran)
                    if ran.step.failed or ran.missing:
                        return False
        except (DeviceLost, LateFailure) as error:
            self._start_again(getattr(error, "node", ""))
            self.late_failure = error.failure
            if provider.recover() != losses:
                self.late_failure = Failure(Cause.DEVICE_LOST, str(error))
                self.record.notes.append("The GPU device was lost in this run, which was started again on a new one.")
            return False
        return not self._stretch_failures

    def _start_again(self, refusing: str) -> None:
        """The nodes before the one that refused its input keep their results, since one of them may be the cause."""
        first = self.record
        earlier = takewhile(lambda step: step.node.name != refusing, first.steps if refusing else ())
        steps = {step.node.name: step for step in earlier if step.placement == "gpu" and not step.patched}
        self.executor.close()
        self._start(first.feeds, first.seed, self.options.in_stretches)

        def known_results(executor: Executor, step: NodeRecord, *place: object) -> list[Value] | None:
            if not (known := steps.get(step.node.name)):
                return None
            step.kernel_log = known.kernel_log
            return [first.value(name) for name in step.node.outputs]

        if steps:
            self.executor.known_results = known_results

    def _run_to_end(self) -> None:
        with self.judge.overlapped():
            for _ in self._setup.progress(self.steps, label="diff"):
                pass

    def _confirm_culprits(self) -> None:
        """If a stretch may have caused a fault, run again: with those nodes alone, and if need be with all alone."""
        while self._setup.stretches and (doubtful := unconfirmed(self._setup.stretches.provider, self.judge)):
            if self.judge.replaced:  # another run would lose the replacements
                for done in doubtful:
                    done.excuse("it is wrong among other nodes, but gives another result alone")
                return
            in_stretches = not self._alone
            self._alone.update(done.step.node.name for done in doubtful)
            self._start(self.record.feeds, self.record.seed, in_stretches)
            self._run_to_end()

    def replace(self, name: str, value: Value) -> None:
        """Put a value into both runs, unless both have it already."""
        runs = self.record, self.judge.cpu_run
        if not all(run.has(name) and same(value, run.value(name)) for run in runs):
            self.judge.replace(name, value)
            self.executor.replace(name, value)

    def conclude(self, is_finished: bool) -> None:
        """Add the verdicts that depend on later nodes, and for a finished run all that depends on the outputs."""
        if is_finished:
            self._confirm_culprits()
        self.judge.conclude()
        if is_finished:
            self.record.environment = self._setup.environment()
            self.record.notes += self._setup.unused_arguments(self.record)
            self._review()
            self.record.notes += stretch_notes(self.judge, self._alone, self._stretch_failures)
            self._forget_unwanted()

    def _review(self) -> None:
        record, judge, provider = self.record, self.judge, self._setup.provider
        judge.add_impacts()
        if self.options.varies:
            add_variations(judge.culprits, record, provider, judge.reference)
        is_altered = self._check_unaltered_run()
        adopted = {id(done) for done in judge.culprits if done.group}  # these already have a second opinion
        whole_outputs = check_whole_model(self._fusing, judge, is_altered, self.probe) if self._fusing else {}
        if isinstance(provider, OffersSecondOpinion) and provider.placement == "gpu":
            due = [done for done in judge.culprits if not done.step.patched and id(done) not in adopted]
            add_second_opinions(due, judge, provider)
        if self._fusing:
            judge.add_impacts()
        with np.errstate(all="ignore"):
            self.outputs = OutputCheck(judge, whole_outputs, self._with_all_tensors).run()
            right = {name: judge.cpu_run.value(name) for name in record.graph.outputs if judge.cpu_run.has(name)}
            switch = provider.full_precision_switch
            record.notes[:0] = precision_note(judge.judgements, record, right | judge.with_faults, switch)
        if provider.may_lower_float32 and judge.culprits:
            self.probe()  # a reproducer or a workaround judges other runs by the probes in the record

    def _check_unaltered_run(self) -> bool:
        """Check the fusions that a patch or a replacement has cut. Returns whether there was one."""
        record = self.record
        is_replaced = any(step.originals for step in record.steps) or bool(self.judge.replaced - record.feeds.keys())
        is_patched = any(step.patched for step in record.steps)
        # A patch is a planted fault, and one that was found needs no second run to fail the diff.
        if self._fusing and (is_replaced or (is_patched and not self.judge.culprits)):
            options = replace(self.options, patch={}, varies=False)
            plain = DiffDriver(self._setup, self._prober, options, record.original_feeds, record.seed, self._label)
            plain._run_to_end()
            plain.conclude(is_finished=True)
            adopt_group_findings(self.judge, plain.judge)
        return is_replaced or is_patched

    def probe(self) -> None:
        """Run every probe that a node of the run may need."""
        if self._prober and not self.options.tolerance:
            self._prober.cover_run(self.record)

    def _with_all_tensors(self) -> RunRecord:
        """The record with every tensor. The provider recomputes those that `capture` dropped."""
        record = self.record
        if not record.uncaptured:
            return record
        again = replace(record, steps=[], tensors=record.new_store(), capture=None, notes=[])
        executor = self._setup.executor(self.executor.feeds, again)
        for step in executor:
            for name in (name for name in (*step.node.outputs, *step.node.reads) if name in record.tensors):
                executor.replace(name, record.tensors[name])
        return replace(again, steps=record.steps)

    def _forget_unwanted(self) -> None:
        """Drop the tensors that `capture` leaves out, except the culprits' inputs and outputs."""
        blamed = {name for done in self.judge.culprits for name in (done.step.node.name, *done.group, *done.path)}
        nodes = (step.node for step in self.record.steps if step.node.name in blamed)
        unwanted = self.record.unwanted - {name for node in nodes for name in node.reads + node.outputs}
        unwanted -= {name for done in self.judge.culprits for name in done.together}
        for record in (self.record, self.judge.cpu_run):
            record.forget(unwanted)


def new_prober(setup: RunSetup) -> Prober | None:
    provider = setup.provider
    compute = partial(compute_on, provider, is_weight if provider.probes_with_constants else lambda name: False)
    if provider.placement != "gpu":
        return None
    return Prober(compute, setup.reference, provider.may_lower_float32, bool(provider.full_precision_switch))


def _is_alone(names: Collection[str], patch: Patch, node: Node) -> bool:
    return node.name in names or any(name in patch for name in node.outputs)


def _followed_by(steps: Iterator[NodeRecord], action: Callable[[], None]) -> Iterator[NodeRecord]:
    yield from steps
    action()


def _run_steps(executor: Executor, patch: Patch) -> Iterator[_RunStep]:
    for step in executor:
        apply_patch(executor, step, patch)
        yield _RunStep(step, executor.last_uses, list(filterfalse(executor.has, step.node.outputs)))


def _judged_steps(steps: Iterable[_RunStep], executor: Executor, judge: Judge) -> Iterator[NodeRecord]:
    for step, last_uses, missing in steps:
        judge.observe(step, last_uses)
        for name in missing:  # so that the nodes after a failure are still checked
            judge.settle()
            if judge.cpu_run.has(name):
                executor.replace(name, judge.cpu_run.value(name))
        yield step
