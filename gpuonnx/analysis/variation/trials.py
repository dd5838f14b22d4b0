"""Runs variants of one node: on the CPU to see that they are valid, and then on the provider."""

from collections.abc import Iterable
from dataclasses import replace
from enum import Enum, auto
from itertools import count

from gpuonnx.analysis.variation.variant import Variant
from gpuonnx.errors import Cause, Error, Unsupported
from gpuonnx.graph.schema import require_valid_shapes
from gpuonnx.runtime.interrupts import checkpoint
from gpuonnx.runtime.messages import failure_of
from gpuonnx.runtime.provider.base import Provider, compute_on
from gpuonnx.runtime.provider.reference import Reference

MAX_TRIALS = 24
# A provider may call a node invalid that the CPU accepts. Hangs, lost devices and a lack of memory are not provoked.
REFUSALS = (Cause.PROVIDER_ERROR, Cause.CRASH, Cause.INVALID_MODEL)

_serials = count()


class TrialOutcome(Enum):
    RUNS = auto()
    FAILS = auto()
    DECLINED = auto()  # the provider leaves it to the CPU
    INVALID = auto()  # the CPU rejects it, so the provider was not asked
    UNKNOWN = auto()  # the trials had ended, or this one ended them


class Trials:
    def __init__(self, provider: Provider, reference: Reference, original: Variant) -> None:
        self._provider, self._reference, self.original = provider, reference, original
        self._serial = next(_serials)
        self._is_empty = any(value.size == 0 for value in original.data.values())
        self.left = MAX_TRIALS
        self.tried: list[str] = []  # the kinds of change that reached the provider
        self.is_halted = False  # by something worse than a refusal

    def run(self, variant: Variant, kind: str) -> TrialOutcome:
        if self.left <= 0 or self.is_halted:
            return TrialOutcome.UNKNOWN
        if not self.is_valid(variant):
            return TrialOutcome.INVALID
        self.left -= 1
        self.tried += [kind] * (kind not in self.tried)
        return self.on_provider(variant)

    def runs(self, variant: Variant, kind: str) -> bool:
        return self.run(variant, kind) is TrialOutcome.RUNS

    def first_valid(self, variants: Iterable[Variant]) -> Variant | None:
        return next(filter(self.is_valid, variants), None)

    def is_valid(self, variant: Variant) -> bool:
        """A change that empties the result is no evidence: a provider may skip such a node."""
        checkpoint()
        try:
            require_valid_shapes(variant.node, variant.inputs)
            outputs = self._reference.execute(variant.node, variant.inputs)
        except (Error, MemoryError):
            return False
        return self._is_empty or any(getattr(value, "size", 1) for value in outputs if value is not None)

    def on_provider(self, variant: Variant) -> TrialOutcome:
        """Run it, whatever is left of the trials."""
        names = tuple(name and f"{name}#{self._tag(variant, at)}" for at, name in enumerate(variant.node.inputs))
        constants = {name for at, name in enumerate(names) if at in variant.constants}
        losses = self._provider.device_loss_count
        try:
            compute_on(self._provider, constants.__contains__, replace(variant.node, inputs=names), variant.inputs)
        except Unsupported:
            return TrialOutcome.DECLINED
        except Exception as error:  # as in the executor, a provider may raise anything
            self.is_halted |= failure_of(error).cause not in REFUSALS or self._provider.recover() != losses
            return TrialOutcome.UNKNOWN if self.is_halted else TrialOutcome.FAILS
        return TrialOutcome.RUNS

    def _tag(self, variant: Variant, at: int) -> str:
        """A provider may cache constants by name, so only an unchanged constant has the same name in two trials."""
        is_unchanged = at in variant.constants and variant.inputs[at] is self.original.inputs[at]
        return f"{at}.{self._serial if is_unchanged else next(_serials)}"
