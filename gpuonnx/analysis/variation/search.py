"""Chooses the failures to vary, tries each kind of change in turn, and words the result."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress

import numpy as np

from gpuonnx.analysis.diff.verdict import NodeVerdict, ranked
from gpuonnx.analysis.variation import attributes, inputs, ranks, sizes
from gpuonnx.analysis.variation.trials import REFUSALS, TrialOutcome, Trials
from gpuonnx.analysis.variation.variant import RunningVariant, Variant
from gpuonnx.errors import Error
from gpuonnx.runtime.provider.abilities import RunsWholeModels
from gpuonnx.runtime.provider.base import Provider
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import RunRecord

_MAX_NODES = 3

Search = Callable[[Trials, Variant], RunningVariant | None]

# Smallest change first. What also makes tensors smaller comes after the search for a limit on size.
_SEARCHES: Sequence[Search] = (
    inputs.constant_or_fed,
    sizes.filled_axes,
    inputs.common_dtype,
    attributes.plainer_attributes,
    inputs.without_optional_input,
    sizes.without_broadcasting,
    sizes.long_axes,
    ranks.merged_axes,
    ranks.added_axis,
    sizes.fewer_inputs,
    sizes.short_axes,
    ranks.fewer_spatial_axes,
    inputs.other_dtype,
)
# Without a schema nothing checks a variant's shapes before the CPU kernel does, and that runs in this process.
_SEARCHES_WITHOUT_SCHEMA: Sequence[Search] = (inputs.constant_or_fed, inputs.common_dtype, inputs.other_dtype)


def add_variations(
    culprits: Sequence[NodeVerdict], record: RunRecord, provider: Provider, reference: Reference
) -> None:
    """Add a line to the message of each refusal or crash. Of like ones, only the first in the summary is varied."""
    groups = ranked(done for done in culprits if _can_vary(done, record, provider))
    for first, *others in groups[:_MAX_NODES]:
        node, seen = first.step.node, record.with_values(first.evidence)
        constants = frozenset(at for at, name in enumerate(node.inputs) if name and record.is_constant(name))
        original = Variant(node, tuple(map(seen.value, node.inputs)), constants)
        # The finding stands if the provider cannot be opened again, or the host has no memory for a variant.
        with suppress(Error, MemoryError), _another(provider, record) as scratch, np.errstate(all="ignore"):
            line = _vary(Trials(scratch, reference, original))
            first.message += f"\n{line}"
            for other in others:
                other.message += f"\nOnly {node.name!r}, which fails like it, was varied. See its finding."


def _can_vary(done: NodeVerdict, record: RunRecord, provider: Provider) -> bool:
    step, node, seen = done.step, done.step.node, record.with_values(done.evidence)
    if not step.failure or step.cpu_failure or done.cause not in REFUSALS or done.group or node.bodies or node.exit:
        return False
    if provider.options.kernels.find(node.domain, node.op_type, node.opset):
        return False
    return all(seen.has(name) and isinstance(seen.value(name), np.ndarray) for name in node.inputs if name)


@contextmanager
def _another(provider: Provider, record: RunRecord) -> Iterator[Provider]:
    """A second instance, so that trials leave nothing in the Session's own, and crash none of its sessions."""
    try:
        scratch = type(provider)(provider.options)
    except Exception as error:  # an outside provider may raise anything
        raise Error(str(error)) from error
    try:
        scratch.attach(record.graph)
        scratch.begin("variants of a failing node")
        with scratch.in_new_sessions() if isinstance(scratch, RunsWholeModels) else nullcontext():
            yield scratch
    finally:
        scratch.close()


def _vary(trials: Trials) -> str:
    original = trials.original
    if (repeat := trials.on_provider(original)) is not TrialOutcome.FAILS:
        return _unexplained(repeat)
    searches = _SEARCHES if original.schema else _SEARCHES_WITHOUT_SCHEMA
    change = next(filter(None, (search(trials, original) for search in searches)), None)
    if change is None:
        if not trials.tried:
            return "No valid change to it was found to try."
        end = " The last trial hung, or lost the device or its memory, which ended the search." * trials.is_halted
        return f"No change that was tried makes it run: {', '.join(trials.tried)}.{end}"
    if not trials.is_halted:
        # Among many trials, a failure that comes and goes would sooner or later seem cured.
        if trials.on_provider(change.variant) is not TrialOutcome.RUNS:
            return "A changed node ran once and not again, so no change is named as the cure."
        if (repeat := trials.on_provider(original)) is not TrialOutcome.FAILS:
            return _unexplained(repeat)
    return f"It runs {change.words}."


def _unexplained(repeat: TrialOutcome) -> str:
    what = "runs" if repeat is TrialOutcome.RUNS else "does not fail in the same way"
    return f"A repeat on the same inputs {what}, so no change to the node can explain the failure."
