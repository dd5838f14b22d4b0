"""Checks again the nodes that are wrong or fail alone, since how they were run may be the cause."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.precision.probing import allowed
from gpuonnx.analysis.numerics.recompute import check_node
from gpuonnx.errors import Cause, Error, Failure, ProviderError
from gpuonnx.graph.values import same
from gpuonnx.runtime.provider.abilities import Feeds, RunsStretches, RunsWholeModels
from gpuonnx.runtime.provider.base import compute_on
from gpuonnx.runtime.record import NodeRecord, RunRecord
from gpuonnx.text import count, listing


def excuse_lone_failures(provider: RunsWholeModels, judgements: Sequence[NodeVerdict], feeds: Feeds) -> None:
    """Alone, a node has fixed shapes and is fed what a body holds as constants. A provider may refuse just that."""
    refused = [done for done in judgements if done.cause == Cause.PROVIDER_ERROR and not done.step.replaced_reads]
    refused = [done for done in refused if done.failure and done.failure.while_loading]
    if refused:
        with suppress(ProviderError):
            provider.run_original(feeds, "none")
            for done in refused:
                done.excuse(f"the unoptimized model runs with it, but alone {done.failure}")


def unconfirmed(provider: RunsStretches, judge: Judge) -> list[NodeVerdict]:
    """The nodes that are wrong whenever their stretch runs, but give another result alone: they may be fused."""
    found = []
    for done in (done for done in judge.judgements if done.mismatches and done.step.stretch):
        node, record = done.step.node, judge.record.with_values(done.evidence)
        with suppress(Error), provider.in_new_sessions():
            alone = compute_on(provider, record.is_constant, node, [record.value(name) for name in node.reads])
            if all(map(same, alone, map(record.value, node.outputs))):
                continue
            if _changes_in_new_session(provider, done.step, record):
                done.step.stretch = ()  # a race or an earlier run's fault, which `repeat_in_new_session` reports
                continue
        found.append(done)
    return found


def _changes_in_new_session(provider: RunsStretches, step: NodeRecord, record: RunRecord) -> bool:
    made = {"", *(name for node in step.stretch for name in node.outputs)}
    names = [name for node in step.stretch for name in node.reads if name not in made]
    if not all(map(record.has, names)):
        return False
    given = {name: record.value(name) for name in names}
    again = provider.run_stretch(step.stretch, given, set(filter(record.is_constant, given)), 0)[0]
    has_same_inputs = all(same(again[name], record.value(name)) for name in step.node.reads if name in again)
    return has_same_inputs and not all(same(again[name], record.value(name)) for name in step.node.outputs if name)


def stretch_notes(judge: Judge, alone: Collection[str], failures: Sequence[Failure]) -> list[str]:
    """What went wrong in stretches, and no finding accounts for. `alone` holds the `unconfirmed` nodes."""
    notes, blamed = [], {name for done in judge.culprits for name in (done.step.node.name, *done.group)}
    if names := [name for name in judge.by_name if name in alone and name not in blamed]:
        notes.append(
            f"{count(len(names), 'node')} gave another result alone than among other unoptimized nodes, "
            f"and the verdict is on the one alone: {listing(names, most=3)}."
        )
    explained = {failure.cause for done in judge.judgements for failure in (done.failure, done.step.failure) if failure}
    grave = (
        failure for failure in failures if failure.cause in {Cause.CRASH, Cause.HANG, Cause.DEVICE_LOST} - explained
    )
    if failure := next(grave, None):
        notes.append(f"A stretch of unoptimized nodes failed, but none of them does alone: {failure}")
    return notes


def repeat_in_new_session(provider: RunsWholeModels, judgement: NodeVerdict, judge: Judge) -> None:
    """Run a wrong node again in a new session, to find a race or a fault left by an earlier run."""
    node, record = judgement.step.node, judge.record.with_values(judgement.evidence)
    first_user = provider.first_users.get(node.name)  # the run and the node that used its session before
    inputs = [record.value(name) for name in node.reads]
    try:
        with provider.in_new_sessions():
            again = compute_on(provider, record.is_constant, node, inputs)
    except Error as error:
        judgement.message += f"\nA repeat on the same inputs fails: {error}"
        return
    gap = max(relative_error(value, record.value(name)) for name, value in zip(node.outputs, again, strict=True))
    if not gap:
        return
    lowerings = allowed(node, inputs, record.probed)
    check = check_node(node, inputs, again, judge.reference, judge.tolerance, False, lowerings)
    if first_user and check.comparison and not check.comparison.mismatches:
        label, other = first_user
        judgement.cause = Cause.EARLIER_RUN
        judgement.earlier_feeds = [past.feeds for past in provider.history.runs if past.label == label]
        judgement.message += (
            "\nA new session gets it right, so an earlier run left this fault in the session that was kept. "
            f"That was first used by {other!r} in {label}."
        )
    else:
        judgement.message += f"\nA repeat on the same inputs disagrees with this result, by up to {gap:.2g}."
