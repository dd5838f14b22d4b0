"""Reruns a culprit on another provider, to separate a provider's bug from the hardware's or the model's."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.analysis.numerics.overflow import find_overflows
from gpuonnx.analysis.numerics.recompute import compare_node
from gpuonnx.analysis.numerics.replay import Compute
from gpuonnx.errors import ANY_CPU_NODE, Cause, Error, Unsupported
from gpuonnx.runtime.provider.abilities import OffersSecondOpinion
from gpuonnx.runtime.provider.base import compute_on


def add_second_opinions(culprits: Sequence[NodeVerdict], judge: Judge, provider: OffersSecondOpinion) -> None:
    name = provider.second_opinion_name
    for judgement in culprits:
        is_fallback = judgement.failure and judgement.failure.node == ANY_CPU_NODE
        if not (judgement.cpu_rejects or is_fallback) and judgement.cause != Cause.EARLIER_RUN:
            try:
                other, is_same_device = provider.open_second_opinion()
                compute = partial(compute_on, other, lambda name: False)
                where = (
                    f"the same device, {other.device},"
                    if is_same_device
                    else f"what may be another device, {other.device},"
                )
                with np.errstate(all="ignore"):
                    opinion = f"{name} on {where} {_opinion(judgement, judge, compute, is_same_device)}"
            except Error as error:
                opinion = f"none, because {name} cannot run it: {error}"
            judgement.message += f"\nSecond opinion: {opinion}"


def _opinion(judgement: NodeVerdict, judge: Judge, compute: Compute, is_same_device: bool) -> str:
    members = [judge.by_name[name].step.node for name in judgement.group] or [judgement.step.node]
    record, reference, tolerance = judge.record.with_values(judgement.evidence), judge.reference, judge.tolerance
    for node in members:
        if node.exit:
            raise Unsupported(f"{node.name!r} has a body")
        inputs = [record.value(name) for name in node.reads]
        got = compute(node, inputs)
        if compare_node(node, inputs, got, reference, tolerance).mismatches:
            return "gets it wrong too, which points to the hardware, its driver or the bound."
        if judgement.verdict == "overflow" and find_overflows(node, inputs, got, reference):
            return "overflows too, which points to the model."
    suspect = "the provider" if is_same_device else "the provider, its hardware or its driver"
    return f"gets {'these nodes' if len(members) > 1 else 'it'} right on the same inputs, which points to {suspect}."
