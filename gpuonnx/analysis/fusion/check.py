"""What a diff adds for a provider that runs whole models: repeats of wrong nodes, and the whole-model check."""

from collections.abc import Callable, Mapping

import numpy as np

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.fusion.whole_model import WholeModelCheck
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.metrics import relative_error
from gpuonnx.analysis.numerics.precision.allowed import allowed
from gpuonnx.analysis.numerics.recompute import check_node
from gpuonnx.errors import Cause, Error
from gpuonnx.graph.values import Value
from gpuonnx.runtime.provider.abilities import RunsWholeModels
from gpuonnx.runtime.provider.base import compute_on
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord


def check_whole_model(
    provider: RunsWholeModels,
    record: RunRecord,
    judge: Judge,
    reference: Reference,
    tolerance: Tolerance,
    is_altered: bool,
    probe: Callable[[], None],
) -> Mapping[str, Value]:
    """Complete a finished node-by-node run: repeats, and the whole model.

    Returns the whole model's outputs, if they stand for the run's.
    """
    # A patched node's own result was never at fault.
    own = [done for done in judge.judgements if not done.step.patched]
    shipped: Mapping[str, Value] = {}
    with np.errstate(all="ignore"):
        for judgement in (done for done in own if done.mismatches):
            _repeat(
                provider, judgement, record, reference, tolerance, provider.first_users.get(judgement.step.node.name)
            )
        if any(step.cause == Cause.LIMIT for step in record.steps):
            record.notes.append("The whole model was not run, since a node of it is beyond a limit.")
        elif any(done.cause == Cause.HOST_MEMORY for done in judge.judgements):
            record.notes.append("The whole model was not run, since this machine is out of memory.")
        else:
            shipped = WholeModelCheck(record, judge, reference, tolerance, provider, is_altered, probe).run()
    incidents = list(provider.incidents)
    provider.incidents.clear()
    explained = {done.failure for done in own}
    record.notes += [
        f"onnxruntime failed once, but not again in a new process: {cause}"
        for cause in incidents
        if cause not in explained
    ]
    return shipped


def _repeat(
    provider: RunsWholeModels,
    judgement: NodeVerdict,
    record: RunRecord,
    reference: Reference,
    tolerance: Tolerance,
    first_user: tuple[str, str] | None,
) -> None:
    """Run a wrong node again, in a new session. `first_user` is the run and the node that had its session before."""
    node, record = judgement.step.node, record.with_values(judgement.evidence)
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
    check = check_node(node, inputs, again, reference, tolerance, False, allowed(node, inputs, record.probed))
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
