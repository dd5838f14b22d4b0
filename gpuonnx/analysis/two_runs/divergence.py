"""Finds where two runs diverge.

Two right runs differ in most float tensors, so a difference alone shows nothing. Where a tensor differs, each run is
compared with the CPU reference on its own earlier tensors. The runs part where one of them fails that check.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from gpuonnx.analysis.diff.verdict import CULPRITS, NodeVerdict
from gpuonnx.analysis.numerics.bounds import unit
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.analysis.numerics.metrics import is_numeric, relative_error
from gpuonnx.analysis.numerics.output_error import FAR, error_of
from gpuonnx.analysis.numerics.replay import downstream
from gpuonnx.analysis.two_runs.compared_run import ComparedRun
from gpuonnx.analysis.two_runs.tensor_check import Subgraph, TensorCheck, gap_text
from gpuonnx.graph.node import Node
from gpuonnx.graph.values import Value, describe, is_float, same
from gpuonnx.runtime.messages import failure_message
from gpuonnx.runtime.provider.reference import Reference
from gpuonnx.runtime.record import NodeRecord
from gpuonnx.text import count, listing, printable

# Without a CPU check, two results agree within this many roundings, or this many times their inputs' difference.
_ROUNDINGS = 8
AMPLIFIED = 0.05  # an error that a user would not take for rounding
_FAULTY = ("wrong", "overflow")


@dataclass(frozen=True, repr=False)
class Parting:
    """A place where two runs diverge."""

    tensor: str
    """The first tensor that shows it."""
    nodes: list[str]
    """The nodes among which the cause lies. Empty for an input or a weight."""
    wrong: Literal["a", "b", "both"] | None
    """The run that is at fault; None where neither is, or that is unknown."""
    message: str

    @property
    def node(self) -> str | None:
        """The node's name; the last one's, if there are several."""
        return self.nodes[-1] if self.nodes else None

    def __repr__(self) -> str:
        return printable(self.message)


@dataclass
class TensorRow:
    """A tensor that both runs hold."""

    tensor: str
    node: Node | None
    verdict: Literal["same", "rounding", "inherited", "parts", "random", "unchecked"] = "same"
    error: float = 0.0
    reason: str = ""
    checks: Sequence[TensorCheck] = ()  # in runs a and b, where it differs


@dataclass
class DivergenceReport:
    rows: dict[str, TensorRow] = field(default_factory=dict)
    partings: list[Parting] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)  # the nodes that are wrong in both runs alike


class DivergenceFinder:
    """Goes once through the tensors that both runs hold, in running order."""

    def __init__(self, a: ComparedRun, b: ComparedRun, reference: Reference, tolerance: Tolerance) -> None:
        self._a, self._b = self._runs = a, b
        self._reference, self._tolerance = reference, tolerance
        self._common = {name: None for name in b.record.tensors if b.holds(name) and a.holds(name)}
        self._origins: dict[str, str] = {}  # for each tensor that differs by more than rounding, where that began
        self._reported: set[str] = set()  # the nodes that have their parting
        self._shared: dict[str, None] = {}  # the nodes that are wrong in both runs alike
        self._report = DivergenceReport()

    def run(self) -> DivergenceReport:
        a, b = self._a, self._b
        weights = [] if a.record.graph is b.record.graph else b.record.graph.weights
        with np.errstate(all="ignore"):
            for name in dict.fromkeys([*self._common, *filter(a.record.has, weights)]):
                if name not in b.producers:
                    self._compare_source(name)
            steps = [{step.node.name: step for step in run.record.steps} for run in (a, b)]
            for node in {**steps[1], **steps[0]}:
                first, second = (each.get(node) for each in steps)
                self._compare_failures(first, second)
                for name in second.node.outputs if second else ():
                    if name in self._common:
                        self._compare_output(name)
            for name in b.record.graph.outputs:
                self._check_far_output(name)
        self._report.shared = list(self._shared)
        return self._report

    def _row(self, name: str) -> tuple[TensorRow, Value, Value]:
        step, first, second = self._b.step_of(name), self._a.record.value(name), self._b.record.value(name)
        row = TensorRow(name, step.node if step else None)
        if not same(first, second):
            row.verdict, row.error = "unchecked", relative_error(second, first)
        if name in self._common or row.verdict != "same":  # the weights that agree would swamp the table
            self._report.rows[name] = row
        return row, first, second

    def _compare_source(self, name: str) -> None:
        """An input or a weight; or without a model, any tensor."""
        row, first, second = self._row(name)
        if row.verdict == "same":
            return
        graph = self._b.record.graph
        is_input = any(declared.name == name for declared in graph.inputs) and name in self._common
        kind = "input" if is_input else "weight" if name in graph.weights else "tensor"
        if kind == "tensor" and self._is_close(first, second, row.error):
            row.verdict = "rounding"
        elif kind == "tensor" and not self._tolerance and np.isfinite(row.error):
            row.reason = "there is no model from which to derive a bound. Give model=, or rtol="
        else:
            self._part(row, [], None, f"The {kind} {name!r} differs. {self._contrast(name)}")

    def _compare_failures(self, first: NodeRecord | None, second: NodeRecord | None) -> None:
        """The faults that leave no wrong tensor: a node that fails, a fused group, and what the sanitizer finds."""
        runs = (self._a, first), (self._b, second)
        faults = [_hidden_fault(run, step) if step else None for run, step in runs]
        for fault, (run, step), (other, counterpart) in zip(faults, runs, runs[::-1], strict=True):
            if fault is None or step is None:
                continue
            node = step.node
            if all(faults) or (counterpart and other.has_verdict(node, CULPRITS)):
                self._shared[node.name] = None
            elif not _would_show(fault, other, counterpart):
                note = f"Run {run.name} has a fault at {node.name!r}, which run {other.name} was not tested for."
                self._report.notes.append(note)
            else:
                row = TensorRow(next(filter(None, node.outputs), ""), node)
                message = f"Only run {run.name} fails. {fault.message}"
                self._part(row, fault.group or [node.name], "a" if run is self._a else "b", message)

    def _compare_output(self, name: str) -> None:
        """A node's output."""
        row, first, second = self._row(name)
        assert row.node is not None
        node = row.node.name
        if failed := [run.name for run in self._runs if (step := run.step_of(name)) and step.failed]:
            row.error, row.reason = math.nan, f"run {' and '.join(failed)} gave no result, and holds the CPU's"
        if node in self._reported and (row.verdict != "same" or name == self._report.partings[-1].tensor):
            row.verdict, self._origins[name] = "parts", name
        elif row.verdict == "same":
            self._origins.pop(name, None)
            verdicts = [run.judgements.get(node) for run in self._runs if run.judgements]
            if verdicts and all(done and (done.mismatches or done.verdict == "overflow") for done in verdicts):
                self._shared[node] = None
        elif replaced := [run.name for run in self._runs if name in run.replaced]:
            self._part(row, [], None, f"{name!r} was replaced in the stepper, in run {' and '.join(replaced)}.")
        else:
            self._explain_difference(row, node, first, second)

    def _explain_difference(self, row: TensorRow, node: str, first: Value, second: Value) -> None:
        """Check the tensor in each run against the CPU, and give its row a verdict."""
        name = row.tensor
        subgraphs = [run.subgraph(name, self._common) if name in run.producers else None for run in self._runs]
        origin, incoming = self._upstream_difference(subgraphs)
        is_close = self._is_close(first, second, row.error, incoming)
        checks = [self._worst_check(run, subgraph, name) for run, subgraph in zip(self._runs, subgraphs, strict=True)]
        row.checks = checks = _with_narrow_one_blamed(*checks)
        nodes = [each.name for each in checks[1].nodes] or [node]

        wrong = [(run, found) for run, found in zip(self._runs, checks, strict=True) if found.state in _FAULTY]
        doubt = next((found for found in checks if found.state in ("random", "unknown")), None)
        if len(wrong) == 2 and (origin or is_close or all(found.state == "overflow" for found in checks)):
            self._shared[nodes[-1]] = None
        elif wrong:
            return self._blame(row, wrong, doubt)

        if doubt and doubt.state == "random":
            row.verdict, row.reason, self._origins[name] = "random", doubt.text, name
        elif origin:
            row.verdict, row.reason, self._origins[name] = "inherited", f"from {origin!r}", origin
        elif is_close:
            row.verdict = "rounding"
        else:
            self._without_culprit(row, nodes, subgraphs, doubt, incoming)

    def _upstream_difference(self, subgraphs: Sequence[Subgraph | None]) -> tuple[str | None, float]:
        """The tensor at which the subgraphs' inputs began to differ by more than rounding, and their largest error."""
        sources = [source for subgraph in subgraphs if subgraph for source in subgraph.sources]
        errors = (self._report.rows[each].error for each in sources if each in self._report.rows)
        origin = next((self._origins[source] for source in sources if source in self._origins), None)
        return origin, max((error for error in errors if not math.isnan(error)), default=0)

    def _without_culprit(
        self,
        row: TensorRow,
        nodes: list[str],
        subgraphs: list[Subgraph | None],
        doubt: TensorCheck | None,
        incoming: float,
    ) -> None:
        """A new and large difference, for which neither run can be blamed."""
        name, contrast = row.tensor, self._contrast(row.tensor)
        if not self._is_same_model(subgraphs):
            self._part(row, nodes, None, f"The two models compute {name!r} in different ways. {contrast}")
        elif not doubt:
            row.verdict = "rounding"
        elif not incoming and len(nodes) == 1 and not (self._a.assumed or self._b.assumed):
            message = f"{name!r} differs on the same inputs. {contrast}\nWhich is right is unknown: {doubt.text}."
            self._part(row, nodes, None, message)
        else:
            row.reason, self._origins[name] = doubt.text, name

    def _contrast(self, name: str) -> str:
        first, second = (run.record.value(name) for run in self._runs)
        kind = "" if describe(first) == describe(second) and is_numeric(first) else f"it is {describe(second)}, and "
        return f"In run b {kind}{gap_text(second, first, 'run a')}"

    def _check_far_output(self, name: str) -> None:
        """Report an output whose rounding the model magnifies until it is far from a float64 run."""
        row = self._report.rows.get(name)
        if row is None or row.verdict != "rounding" or not all(name in run.producers for run in self._runs):
            return
        first, second = (run.record.value(name) for run in self._runs)
        if max(error_of(first, second), error_of(second, first)) <= FAR or self._is_close(first, second, row.error):
            return
        found = {run.name: run.instability(name, self._reference, self._tolerance) for run in self._runs}
        far = {run: instability for run, instability in found.items() if instability}
        if far:
            tensor, nodes, message = far.get("b") or far["a"]
            wrong: Literal["a", "b", "both"] = "both" if len(far) == 2 else "b" if "b" in far else "a"
            row.verdict, row.reason = "inherited", f"from {tensor!r}"
            subject = "Both runs are" if wrong == "both" else f"Run {wrong} is"
            if nodes[-1] not in self._reported:
                self._part(self._report.rows.get(tensor, row), nodes, wrong, f"{subject} unstable. {message}")

    def _worst_check(self, run: ComparedRun, subgraph: Subgraph | None, name: str) -> TensorCheck:
        """The worst check within the subgraph, where one run may hold many more tensors than the other."""
        if subgraph is None:
            return TensorCheck("unknown", f"no node of run {run.name} makes it")
        inner = [made for step in subgraph.steps[:-1] for made in step.node.outputs if made not in self._common]
        found = [run.check(each, self._reference, self._tolerance) for each in [*filter(run.holds, inner), name]]
        by_severity = (each for states in (_FAULTY, ["unknown"], ["wider"]) for each in found if each.state in states)
        worst = next(by_severity, found[-1])
        random = next((each for each in found[:-1] if each.state == "random"), None)
        return TensorCheck("unknown", random.text, subgraph.suspects) if random and worst.state == "right" else worst

    def _blame(
        self, row: TensorRow, wrong: Sequence[tuple[ComparedRun, TensorCheck]], doubt: TensorCheck | None
    ) -> None:
        run, found = min(wrong, key=lambda each: len(each[1].nodes))
        nodes = [node.name for node in found.nodes]
        if len(nodes) == 1 and nodes[0] in self._reported:  # one fault that reaches two of a dump's tensors
            row.verdict, row.reason, self._origins[row.tensor] = "inherited", f"from {nodes[0]!r}", row.tensor
            return
        lines = list(_blame_lines(wrong, doubt))
        if len(wrong) == 2:
            lines.append(self._contrast(row.tensor))
        self._part(row, nodes, "both" if len(wrong) == 2 else "a" if run is self._a else "b", "\n".join(lines))

    def _part(
        self, row: TensorRow, nodes: Sequence[str], wrong: Literal["a", "b", "both"] | None, message: str
    ) -> None:
        row.verdict, self._origins[row.tensor] = "parts", row.tensor
        if len(nodes) == 1 or row.tensor not in self._report.rows:
            self._reported.update(nodes[-1:])
        self._report.partings.append(Parting(row.tensor, list(nodes), wrong, message))

    def _is_close(self, first: Value, second: Value, error: float, incoming: float = 0.0) -> bool:
        if not (is_float(first) and describe(first) == describe(second)):
            return False
        if self._tolerance:
            return self._tolerance.ratio(second, first) <= 1
        return error <= min(_ROUNDINGS * max(unit(first.dtype), incoming), AMPLIFIED)

    def _is_same_model(self, subgraphs: Sequence[Subgraph | None]) -> bool:
        first, second = subgraphs
        if self._a.record.graph is self._b.record.graph:
            return True
        if first is None or second is None:
            return False
        # Two runs of one model may have gone different ways through its bodies.
        nodes = [{step.node.name: step.node for step in subgraph.steps} for subgraph in (first, second)]
        pairs = [(nodes[0][name], nodes[1][name]) for name in nodes[0].keys() & nodes[1].keys()]
        return all(_definition(x) == _definition(y) for x, y in [*pairs, (first.steps[-1].node, second.steps[-1].node)])


def _with_narrow_one_blamed(first: TensorCheck, second: TensorCheck) -> list[TensorCheck]:
    """If only a wider type gets it right, blame the run that keeps to the model's type, as an overflow."""
    if {first.state, second.state} != {"right", "wider"}:
        return [first, second]
    wider = first if first.state == "wider" else second
    text = f"{wider.text}. The other run computes it in a wider type. The model's range is at fault, not a kernel."
    return [each if each is wider else replace(wider, state="overflow", text=text) for each in (first, second)]


def _definition(node: Node) -> object:
    whole = node.exit.whole if node.exit else node
    return whole.signature, whole.reads


def _hidden_fault(run: ComparedRun, step: NodeRecord) -> NodeVerdict | None:
    if run.judgements is None:
        return NodeVerdict(step, "error", message=failure_message(step)) if step.failed else None
    done = run.judgements[step.node.name]
    return done if done.verdict in ("error", "mismatch") and not done.mismatches else None


def _would_show(fault: NodeVerdict, other: ComparedRun, step: NodeRecord | None) -> bool:
    """Whether the other run would have met this fault, if it had it."""
    if step is None or not step.reached:
        return False
    if fault.group:
        return other.judgements is not None
    if fault.verdict == "mismatch":
        return step.kernel_log.sanitize
    if not other.is_dump:
        return not step.failed
    return any(map(other.holds, downstream(other.record.steps, [step.node])))


def _blame_lines(wrong: Sequence[tuple[ComparedRun, TensorCheck]], doubt: TensorCheck | None) -> Iterator[str]:
    for run, found in wrong:
        yield f"Run {run.name} {'overflows' if found.state == 'overflow' else 'is wrong'}. {found.text}"
        if assumed := [name for name in found.sources if name in run.assumed]:
            yield (
                f"Run {run.name} holds no copy of {count(len(assumed), 'input')}, {listing(assumed)}, so the other "
                "run's stood in. If it was fed other values, that explains this too."
            )
    if doubt:
        yield f"Whether the other run is right is unknown: {doubt.text}."
