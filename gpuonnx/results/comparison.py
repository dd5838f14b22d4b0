"""The result of comparing two runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.two_runs.compared_run import ComparedRun
from gpuonnx.analysis.two_runs.divergence import AMPLIFIED, DivergenceReport, Parting, TensorRow
from gpuonnx.files_in_use import FilesInUse
from gpuonnx.results.base import Explorable, frame, json_row
from gpuonnx.results.summary import listed, reason_lines
from gpuonnx.runtime.environment.snapshot import Difference, differences
from gpuonnx.text import count, listing, printable
from gpuonnx.viz.views.two_runs import two_runs

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.views.view_model import ViewModel

_COLUMNS = "tensor node op_type verdict error reason"
_MAX_DIFFERENCES = 12


class Comparison(Explorable):
    """Where two runs, a and b, diverge, and what differs between their environments.

    Its explorer shows run b: a parting appears as a `mismatch`, and the total error is against run a.
    """

    def __init__(self, a: ComparedRun, b: ComparedRun, outcome: DivergenceReport, files: FilesInUse) -> None:
        self._files = files
        self._a, self._b, self._outcome = a, b, outcome
        self._rows = list(outcome.rows.values())

    @property
    def partings(self) -> list[Parting]:
        """A Parting for each place where the runs diverge: inputs and weights first, then nodes in running order."""
        return list(self._outcome.partings)

    @property
    def ok(self) -> bool:
        """Whether the runs agree: no parting, nothing `unchecked`, and at least one computed tensor compared."""
        return not self.partings and bool(self._results) and not self._unexplained

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each tensor that both runs hold: `tensor`, `node`, `op_type`, `verdict`, `error` and `reason`.

        The verdict is "same", "rounding", "parts" (the runs diverge here), "inherited" (from a difference upstream),
        "random" (a random node's draw) or "unchecked" (it differs, and `reason` says why the CPU cannot check it).
        """
        return frame(map(_cells, self._rows), _COLUMNS)

    @cached_property
    def environment(self) -> pd.DataFrame:
        """What differs in device, driver, system, packages, libraries, settings or fallbacks: `what`, `a` and `b`."""
        return frame(self._differences, "what a b")

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. An infinite error is "inf"."""
        return {
            "ok": self.ok,
            "a": _described(self._a),
            "b": _described(self._b),
            "notes": self._notes(),
            "partings": [{"node": parting.node, **asdict(parting)} for parting in self.partings],
            "environment": [{"what": what, "a": a, "b": b} for what, a, b in self._differences],
            "tensors": [json_row(dict(zip(_COLUMNS.split(), _cells(row), strict=True))) for row in self._rows],
        }

    @property
    def _results(self) -> list[TensorRow]:
        """The rows of computed tensors. Equal inputs and constants prove nothing."""
        record = self._b.record
        if not record.steps:
            return self._rows
        steps = (self._b.step_of(row.tensor) for row in self._rows)
        pairs = zip(self._rows, steps, strict=True)
        return [row for row, step in pairs if step and (step.placement != "host" or step.node.exit)]

    @property
    def _unexplained(self) -> list[TensorRow]:
        return [row for row in self._rows if row.verdict == "unchecked"]

    @cached_property
    def _differences(self) -> list[Difference]:
        a, b = self._a, self._b
        if a.is_dump or b.is_dump:
            return []
        facts = [{"provider": r.provider, "device": r.device, **r.settings} for r in (a.record, b.record)]
        places = [{step.node.name: step.placement for step in run.record.steps} for run in (a, b)]
        for own, mine, theirs in zip(facts, places, places[::-1], strict=True):
            moved = [name for name, place in mine.items() if place == "cpu" and theirs.get(name) == "gpu"]
            own["on the CPU in this run only"] = listing(moved, most=3) if moved else None
        if a.record.environment and b.record.environment:
            facts = [own | run.record.environment for own, run in zip(facts, (a, b), strict=True)]
        return differences(*facts)

    def _headline(self) -> str:
        compared = f"Compared {count(len(self._results), 'computed tensor')}."
        if shared := self._outcome.shared:
            compared = f"Both runs have a fault at {listing(shared, most=3)}. {compared}"
        if partings := self.partings:
            first = partings[0]
            place = repr(first.node if len(first.nodes) == 1 else first.tensor)
            place = f"before {place}" if len(first.nodes) > 1 else f"at {place}"
            more = f", and in {count(len(partings) - 1, 'more place')}" if len(partings) > 1 else ""
            return f"The runs part {place}{more}. {compared}"
        if not self._results:
            return "Nothing was compared: the runs have no computed tensor in common. This is not a pass."
        if self._unexplained:
            return f"Cannot tell whether the runs part: {count(len(self._unexplained), 'tensor')} unchecked. {compared}"
        verdicts = {row.verdict for row in self._rows}
        how = "but for their random draws" if "random" in verdicts else "to rounding" if len(verdicts) > 1 else ""
        return f"The runs agree {how or ('exactly' if 'same' in verdicts else 'to rounding')}. {compared}"

    def _notes(self) -> list[str]:
        lines = reason_lines("Not judged", (row.reason for row in self._unexplained), noun="tensor")
        outputs = self._b.record.graph.outputs
        compared = [row for row in self._rows if row.tensor in outputs]
        if failing := [run for run in (self._a, self._b) if _first_failure(run)]:
            lines += [
                f"Run {run.name} fails at {_first_failure(run)!r}, and so has no outputs of its own. "
                "From there on it is compared with the CPU's result in that node's place."
                for run in failing
            ]
        elif worst := max((row for row in compared if row.verdict != "same"), key=lambda row: row.error, default=None):
            lines.append(f"The output {worst.tensor!r} differs by {worst.error:.2g}.")
        if missing := [name for name in outputs if name not in self._outcome.rows]:
            lines.append(f"Not held by both runs, and so not compared: the output {listing(missing)}.")
        return lines + self._rounding_notes() + self._outcome.notes

    def _rounding_notes(self) -> list[str]:
        lines = []
        if grown := next((row for row in self._rows if row.verdict == "rounding" and row.error > AMPLIFIED), None):
            lines.append(
                f"The model amplifies rounding: {grown.tensor!r} differs by {grown.error:.2g}, though each run's "
                "follows from its own inputs."
            )
        coarse = max(self._rows, key=_accepted_error, default=None)
        if coarse and (hidden := _accepted_error(coarse)) > AMPLIFIED:
            lines.append(
                f"A small fault could hide before {coarse.tensor!r}: over so many nodes, rounding may explain "
                f"an error of about {hidden:.2g}. Capture more tensors between them."
            )
        return lines

    def _context(self) -> list[str]:
        tally = Counter(row.verdict for row in self._rows)
        verdicts = ", ".join(f"{number:,} {verdict}" for verdict, number in tally.items())
        runs = [f"Run {run.name}: {_described(run)}." for run in (self._a, self._b)]
        return [*runs, *([f"Tensors: {verdicts}."] if tally else []), *self._notes()]

    def _environment_lines(self) -> list[str]:
        if self._a.is_dump or self._b.is_dump:
            return ["Tensor dumps hold no environment. `gpuonnx doctor --app` compares a program's libraries."]
        if not self._differences:
            return ["The two environments are the same."]
        lines = [f"  {what}: {a or 'none'} -> {b or 'none'}" for what, a, b in self._differences[:_MAX_DIFFERENCES]]
        if len(self._differences) > _MAX_DIFFERENCES:
            lines.append(f"  ... and {len(self._differences) - _MAX_DIFFERENCES:,} more, given in `environment`.")
        return ["From a to b, the environment changes:", *lines]

    @cached_property
    def _view_model(self) -> ViewModel:
        first, second, *rest = self._context()
        notes = [f"{first} {second}", *rest, *self._environment_lines()]
        return two_runs(self._a, self._b, self._outcome, printable(self._headline()), notes)

    def _ipython_display_(self) -> None:
        if self._b.record.steps:
            super()._ipython_display_()
        else:
            print(self)

    def __repr__(self) -> str:
        partings = listed([parting.message for parting in self.partings])
        return printable("\n".join([self._headline(), *self._context(), *partings, "", *self._environment_lines()]))


def _first_failure(run: ComparedRun) -> str:
    return next((step.node.name for step in run.record.steps if step.failed), "")


def _accepted_error(row: TensorRow) -> float:
    """The largest error that a check across several nodes would have accepted."""
    passed = [each for each in row.checks if each.state == "right" and len(each.nodes) > 1 and each.bound_ratio > 0]
    return max((each.error / each.bound_ratio for each in passed), default=0.0)


def _cells(row: TensorRow) -> tuple[Any, ...]:
    node = row.node
    return row.tensor, node and node.name, node and node.op_type, row.verdict, row.error, row.reason


def _described(run: ComparedRun) -> str:
    record = run.record
    held = count(len(record.tensors) - len(run.assumed), "tensor")
    what = f"{held} of another program" if run.is_dump else f"{record.provider} on {record.device}"
    return f"{what}, from {run.source}" if run.source else what
