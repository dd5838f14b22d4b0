"""Gives each node its verdict, keeping a pure CPU run in step with the provider's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import numpy as np

from gpuonnx.analysis.compare import Mismatch, Tolerance, compare, in_providers_order
from gpuonnx.analysis.measures import relative_error
from gpuonnx.analysis.overflow import Overflow, at_limit, find_overflows, harmful
from gpuonnx.analysis.reference import Reference
from gpuonnx.analysis.replay import replay
from gpuonnx.analysis.wording import mismatch_message, overflow_message, sanitizer_message
from gpuonnx.errors import InvalidNode, Unsupported
from gpuonnx.graph.node import Node
from gpuonnx.graph.roles import is_random
from gpuonnx.graph.values import Value, describe, is_float, same
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.record import Record, Step

Verdict = Literal["ok", "inherited", "mismatch", "overflow", "error", "unchecked"]
CULPRITS = ("mismatch", "overflow", "error")


@dataclass
class Judgement:
    step: Step
    verdict: Verdict = "unchecked"
    reason: str = ""  # why it did not run on the GPU, or was not checked
    message: str = ""  # a culprit's
    own_error: float = float("nan")
    total_error: float = float("nan")
    bound_ratio: float = float("nan")
    mismatches: Sequence[Mismatch] = ()
    cpu_rejects: bool = False  # an error that the CPU shares, so that the provider cannot be judged on it
    group: tuple[str, ...] = ()  # the nodes that fail only together, of which this is the last
    together: Mapping[str, Value] = field(default_factory=dict)  # the wrong tensor of that group, run as one
    is_adopted: bool = False  # whether the pure run had to take the provider's result

    @property
    def is_repeatable(self) -> bool:
        """Whether running the node again, beside others, should give the recorded result."""
        step = self.step
        return step.reached and not (step.failed or step.is_pinned or self.is_adopted or self.verdict in CULPRITS)


class Judge:
    def __init__(self, record: Record, reference: Reference, tolerance: Tolerance) -> None:
        """`record` holds only the feeds so far. The run goes on to fill it."""
        self._record = record
        self._reference = reference
        self._tolerance = tolerance
        self._overflows: list[Overflow] = []
        self._suspects: dict[str, str] = {}  # for each tensor downstream of a mismatch, that node's name
        self._unverified: dict[str, str] = {}  # the same for a kernel with no reference
        self._replaced: dict[str, Value] = {}
        self.pure = Record(record.graph, "cpu", reference.device, record.seed, tensors=dict(record.tensors))
        self.judgements: list[Judgement] = []

    def observe(self, step: Step, patched: bool = False) -> Judgement:
        """Judge the step that the record has just gained. `conclude` may revise what depends on later ones."""
        judgement = Judgement(step, reason=step.reason)
        self.judgements.append(judgement)
        node, made = step.node, [name for name in step.node.outputs if name]
        with np.errstate(all="ignore"):
            expected, checked = self._check(judgement, patched) if step.reached else (None, step)
            judgement.is_adopted = not self._advance_pure_run(step, expected)
            suspect = _origin(self._suspects, step.steering + node.reads)
            if checked.failed and suspect and self._is_victim(judgement, checked):
                judgement.reason = f"its inputs were made invalid by the fault at {suspect!r}"
            elif checked.failed:
                judgement.cpu_rejects = bool(checked.cpu_rejection) or not checked.failure
                doubts = self._doubts(node) if checked.cpu_rejection else []
                judgement.verdict, judgement.message = "error", "\n".join([failure_message(checked), *doubts])
            elif step.activity.faults:
                judgement.verdict, judgement.message = "mismatch", sanitizer_message(step, judgement.message)
            if spots := " ".join(step.activity.blind_spots):
                judgement.reason = ". ".join(filter(None, [judgement.reason, spots]))
            if suspect or judgement.mismatches:
                self._suspects.update(dict.fromkeys(made, suspect or node.name))
            if source := _origin(self._unverified, node.reads):
                self._unverified.update(dict.fromkeys(made, source))
            both = [name for name in made if name in self._record.tensors and name in self.pure.tensors]
            errors = [relative_error(self._record.tensors[name], self.pure.tensors[name]) for name in both]
            judgement.total_error = max(errors, default=float("nan"))
        return judgement

    def _is_victim(self, judgement: Judgement, checked: Step) -> bool:
        """Whether a node downstream of a culprit fails only because of it."""
        step, pure = judgement.step, self.pure
        steering = [name for name in step.steering if name in self._suspects and pure.has(name)]
        if any(not same(self._record.value(name), pure.value(name)) for name in steering):
            return True  # a healthy run would not have come here
        if judgement.is_adopted:
            return False  # it cannot be computed from healthy inputs either
        reads = filter(pure.has, step.node.reads)
        is_misshapen = any(describe(self._record.value(name)) != describe(pure.value(name)) for name in reads)
        return bool(checked.cpu_rejection) or is_misshapen

    def _doubts(self, node: Node) -> list[str]:
        """What else could have made a node's inputs invalid."""
        lines = []
        if source := _origin(self._unverified, node.reads):
            lines.append(f"Or else {source!r} is: its kernel's result leads here, and has no reference to check it.")
        if self._record.seed is not None:
            lines.append("The inputs were generated, and may not suit the model. Try real ones.")
        return lines

    def replace(self, name: str, value: Value) -> None:
        """Give the pure run a tensor that the user has put into the provider's. No fault passes through it."""
        self.pure.tensors[name] = self._replaced[name] = value
        self._suspects.pop(name, None)

    def _check(self, judgement: Judgement, patched: bool) -> tuple[Sequence[Value] | None, Step]:
        """The reference's result on the node's real inputs, and the step with any rejection added."""
        step, node = judgement.step, judgement.step.node
        if not all(map(self._record.has, node.reads + node.outputs)):
            return None, step
        inputs, got = self._values(node.reads), self._values(node.outputs)
        if is_random(node, inputs):
            judgement.reason = "; ".join(filter(None, [step.reason, "random, so the reference adopts its draws"]))
            return None, step
        expected = got
        is_providers = step.placement == "gpu" and not step.failure
        if is_providers or patched:
            declared = [getattr(self._record.graph.declared.get(name), "dtype", None) for name in node.outputs]
            own = [getattr(value, "dtype", None) for value in got]
            self._reference.expect(node, [b if a is None else a for a, b in zip(declared, own, strict=True)])
            try:
                expected = list(in_providers_order(node, got, self._reference.execute(node, inputs)))
            except Unsupported as lack:
                self._unverified.update(dict.fromkeys(filter(None, node.outputs), node.name))
                judgement.reason = f"no reference: {lack}. Give the kernel one with reference="
                return None, step
            except InvalidNode as rejection:
                return None, replace(step, cpu_rejection=str(rejection), inputs=tuple(map(describe, inputs)))
            comparison = compare(node, inputs, got, expected, self._reference, self._tolerance)
            judgement.mismatches = comparison.mismatches
            if comparison.mismatches or is_providers:
                judgement.verdict = "mismatch" if comparison.mismatches else "ok"
                judgement.own_error, judgement.bound_ratio = comparison.error, comparison.bound_ratio
        if judgement.mismatches:
            judgement.message = mismatch_message(node, inputs, judgement.mismatches)
        elif node.reads and not node.exit:
            self._overflows += find_overflows(node, inputs, got, self._reference)
        return expected, step

    def _advance_pure_run(self, step: Step, expected: Sequence[Value] | None) -> bool:
        """Returns whether the CPU computed the node from the pure run's own tensors."""
        node, pure, record = step.node, self.pure, self._record
        pure_step = Step(node, "host" if step.placement == "host" else "cpu", reached=all(map(pure.has, node.reads)))
        pure.steps.append(pure_step)
        results = None
        if step.cpu_rejection and step.placement == "host" and node.bodies:
            return True  # a loop that would not end is not tried again, and gets the benefit of the doubt
        if pure_step.reached and not is_random(node, inputs := [pure.value(name) for name in node.reads]):
            try:
                is_repeat = expected is not None and all(map(same, inputs, self._values(node.reads)))
                results = expected if is_repeat else self._reference.execute(node, inputs)
            except (InvalidNode, Unsupported) as error:
                pure_step.reason = str(error)
        if results is None:  # adopting the provider's result keeps the nodes after it comparable
            pure.tensors.update({name: record.tensors[name] for name in node.outputs if name in record.tensors})
            return False
        pure.tensors.update({name: value for name, value in zip(node.outputs, results, strict=True) if name})
        return True

    def conclude(self) -> list[Judgement]:
        """Add the verdicts that depend on what came later in the run."""
        with np.errstate(all="ignore"):
            affected = self._mark_inherited()
            # What overflows only because a culprit fed it too much is not the model's fault.
            own = [found for found in self._overflows if found.tensor not in affected or self._pure_overflows(found)]
            judgements = {judgement.step.node: judgement for judgement in self.judgements}
            rejected = [node for node, done in judgements.items() if done.verdict == "error" and done.cpu_rejects]
            for harm in harmful(own, self._record, self._reference, rejected):
                node = harm.overflow.node
                if judgements[node].verdict not in CULPRITS:
                    judgements[node].verdict = "overflow"
                    judgements[node].message = overflow_message(harm, self._values(node.inputs))
                for victim in (judgements[broken] for broken in harm.broken):
                    victim.verdict, victim.message, victim.cpu_rejects = "unchecked", "", False
                    victim.reason = f"its inputs were made invalid by the overflow at {node.name!r}"
        return self.judgements

    def _mark_inherited(self) -> set[str]:
        """Plant the wrong elements in the pure run. A threshold could not tell their effect from rounding."""
        edits = {wrong.tensor: partial(_planted, wrong) for done in self.judgements for wrong in done.mismatches}
        edits |= {name: partial(_fixed, value) for name, value in self._replaced.items()}
        affected = set(replay(self.pure, self._reference.execute, edits))
        for judgement in self.judgements:
            is_off = judgement.total_error > 0 and not affected.isdisjoint(judgement.step.node.outputs)
            if judgement.verdict == "ok" and is_off:
                judgement.verdict = "inherited"
        return affected

    def _pure_overflows(self, overflow: Overflow) -> bool:
        value: Value = self.pure.tensors.get(overflow.tensor)
        return is_float(value) and value.shape == overflow.where.shape and bool(at_limit(value)[overflow.where].any())

    def _values(self, names: Sequence[str]) -> list[Value]:
        return [self._record.value(name) for name in names]


def _origin(origins: Mapping[str, str], names: Sequence[str]) -> str | None:
    return next((origins[name] for name in names if name in origins), None)


def _planted(mismatch: Mismatch, value: Value) -> Value:
    if mismatch.wrong is None or describe(value) != describe(mismatch.got):
        return mismatch.got
    return np.where(mismatch.wrong, mismatch.got, value)


def _fixed(replacement: Value, value: Value) -> Value:
    return replacement
