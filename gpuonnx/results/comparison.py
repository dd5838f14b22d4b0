"""Two runs side by side."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpuonnx.analysis.two_runs.compared_run import ComparedRun
from gpuonnx.analysis.two_runs.divergence import AMPLIFIED, DivergenceReport, Parting, TensorRow
from gpuonnx.files_in_use import HTML_PAGE, FilesInUse
from gpuonnx.results.diff import plain
from gpuonnx.results.summary import listed, reason_lines
from gpuonnx.runtime.environment.differences import Difference, differences
from gpuonnx.text import count, listing, printable
from gpuonnx.viz.views.two_runs import two_runs

if TYPE_CHECKING:
    import pandas as pd

    from gpuonnx.viz.views.view_model import ViewModel
    from gpuonnx.viz.widgets.explorer import Explorer

_COLUMNS = ["tensor", "node", "op_type", "verdict", "error", "reason"]
_MAX_DIFFERENCES = 12


class Comparison:
    """Where two runs, a and b, part, and what differs between their environments."""

    def __init__(self, a: ComparedRun, b: ComparedRun, outcome: DivergenceReport, files: FilesInUse) -> None:
        self._files = files
        self._a, self._b, self._outcome = a, b, outcome
        self._rows = list(outcome.rows.values())

    @property
    def partings(self) -> list[Parting]:
        """The places where the runs part: inputs and weights first, then nodes in running order."""
        return list(self._outcome.partings)

    @property
    def ok(self) -> bool:
        """Whether the runs agree: no parting, at least one result compared, and every difference explained."""
        return not self.partings and bool(self._results) and not self._unexplained

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each tensor that both runs hold: tensor, node, op_type, verdict, error and reason."""
        import pandas as pd

        return pd.DataFrame(map(_cells, self._rows), columns=_COLUMNS)

    @cached_property
    def environment(self) -> pd.DataFrame:
        """A row for each fact that differs between the two machines and Sessions: what, a and b."""
        import pandas as pd

        return pd.DataFrame(self._differences, columns=["what", "a", "b"])

    def explore(self) -> Explorer:
        """The explorer on run b, with run a beside it. A Comparison on the last line of a cell shows one by itself."""
        from gpuonnx.viz.widgets.explorer import Explorer

        return Explorer(self._view_model)

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Write the explorer as one file that opens offline."""
        from gpuonnx.viz.report import write_report

        self._files.claim(path, HTML_PAGE)
        write_report(self._view_model, repr(self), path)

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON types. An infinite error is "inf"."""
        return {
            "ok": self.ok,
            "a": _described(self._a),
            "b": _described(self._b),
            "notes": self._notes(),
            "partings": [{"node": parting.node, **asdict(parting)} for parting in self.partings],
            "environment": [{"what": what, "a": a, "b": b} for what, a, b in self._differences],
            "tensors": [dict(zip(_COLUMNS, map(plain, _cells(row)), strict=True)) for row in self._rows],
        }

    @property
    def _results(self) -> list[TensorRow]:
        """Equal inputs and constants prove nothing."""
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
        places = [{step.node.name: step.placement for step in side.record.steps} for side in (a, b)]
        for own, mine, theirs in zip(facts, places, places[::-1], strict=True):
            moved = [name for name, place in mine.items() if place == "cpu" and theirs.get(name) == "gpu"]
            own["on the CPU in this run only"] = listing(moved, most=3) if moved else None
        if a.record.environment and b.record.environment:
            facts = [own | side.record.environment for own, side in zip(facts, (a, b), strict=True)]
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
            return f"Cannot tell whether the runs part: {count(len(self._unexplained), 'tensor')} unjudged. {compared}"
        verdicts = {row.verdict for row in self._rows}
        how = "but for their random draws" if "random" in verdicts else "to rounding" if len(verdicts) > 1 else ""
        return f"The runs agree {how or ('exactly' if 'same' in verdicts else 'to rounding')}. {compared}"

    def _notes(self) -> list[str]:
        lines = reason_lines("Not judged", (row.reason for row in self._unexplained), noun="tensor")
        outputs = self._b.record.graph.outputs
        held = [row for row in self._rows if row.tensor in outputs]
        if failing := [side for side in (self._a, self._b) if _first_failure(side)]:
            lines += [
                f"Run {side.name} fails at {_first_failure(side)!r}, and so has no outputs of its own. "
                "From there on it is compared with the CPU's result in that node's place."
                for side in failing
            ]
        elif worst := max((row for row in held if row.verdict != "same"), key=lambda row: row.error, default=None):
            lines.append(f"The output {worst.tensor!r} differs by {worst.error:.2g}.")
        if missing := [name for name in outputs if name not in self._outcome.rows]:
            lines.append(f"Not held by both runs, and so not compared: the output {listing(missing)}.")
        if grown := next((row for row in self._rows if row.verdict == "rounding" and row.error > AMPLIFIED), None):
            lines.append(
                f"The model amplifies rounding: {grown.tensor!r} differs by {grown.error:.2g}, though each run's "
                "follows from its own inputs."
            )
        coarse = max(self._rows, key=_allowance, default=None)
        if coarse and (conditioning_term := _allowance(coarse)) > AMPLIFIED:
            lines.append(
                f"A small fault could hide before {coarse.tensor!r}: over so many nodes, rounding may explain "
                f"an error of about {conditioning_term:.2g}. Capture more tensors between them."
            )
        return lines + self._outcome.notes

    def _context(self) -> list[str]:
        tally = Counter(row.verdict for row in self._rows)
        verdicts = ", ".join(f"{number:,} {verdict}" for verdict, number in tally.items())
        runs = [f"Run {side.name}: {_described(side)}." for side in (self._a, self._b)]
        return [*runs, *([f"Tensors: {verdicts}."] if tally else []), *self._notes()]

    def _environment_lines(self) -> list[str]:
        if self._a.is_dump or self._b.is_dump:
            return ["Bare tensors tell no environment. `gpuonnx doctor --app` compares a program's libraries."]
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
        from gpuonnx.viz.widgets.display import display_result
        from gpuonnx.viz.widgets.explorer import Explorer

        if self._b.record.steps:
            display_result(repr(self), lambda: Explorer(self._view_model, weak_when_hidden=True))
        else:
            print(self)

    def __repr__(self) -> str:
        partings = listed([parting.message for parting in self.partings])
        return printable("\n".join([self._headline(), *self._context(), *partings, "", *self._environment_lines()]))


def _first_failure(side: ComparedRun) -> str:
    return next((step.node.name for step in side.record.steps if step.failed), "")


def _allowance(row: TensorRow) -> float:
    """The error that a check of several nodes at once would have let pass."""
    passed = [each for each in row.standings if each.state == "right" and len(each.nodes) > 1 and each.bound_ratio > 0]
    return max((each.error / each.bound_ratio for each in passed), default=0.0)


def _cells(row: TensorRow) -> tuple[Any, ...]:
    node = row.node
    return row.tensor, node and node.name, node and node.op_type, row.verdict, row.error, row.reason


def _described(side: ComparedRun) -> str:
    record = side.record
    held = count(len(record.tensors) - len(side.assumed), "tensor")
    what = f"{held} of another program" if side.is_dump else f"{record.provider} on {record.device}"
    return f"{what}, from {side.source}" if side.source else what
