"""Writes the smallest model that shows a culprit's fault, and runs it before handing it over."""

import os
import re
import runpy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.errors import InputError
from gpuonnx.fixes.repro.bug_report import bug_report
from gpuonnx.fixes.repro.case import cases
from gpuonnx.fixes.repro.folder import checked_folder, move_into, writing
from gpuonnx.fixes.repro.oracle import Oracle, is_same_failure
from gpuonnx.fixes.repro.reduce import ReducedCase, reduce_case
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.fixes.scripts import ScriptResult, ScriptStatus, kernel_imports, render, run_script, write_values
from gpuonnx.graph.values import Array, Value
from gpuonnx.runtime.provider.kernel import Kernel
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count, listing, printable


@dataclass(frozen=True, repr=False)
class Reproducer:
    """A folder that shows a fault to someone who has neither your model nor your program."""

    folder: Path
    """Holds `model.onnx`, its test data, the script and the report."""
    reproduced: bool
    """Whether the script was run, and showed the same kind of fault. A different error does not count."""
    anonymous: bool
    """Whether the model's names and all of its weights and inputs were replaced. If not, `message` says what stayed."""
    output: str
    """What the script printed."""
    message: str
    """A summary of what was done and seen."""

    @property
    def script(self) -> Path:
        """The Python script. It exits 0 if the outputs are right, 1 if the fault shows, and 2 if it cannot run."""
        return self.folder / "repro.py"

    @property
    def report(self) -> Path:
        """The bug report, in Markdown."""
        return self.folder / "report.md"

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return printable(f"{self.message}\nWritten to {self.folder}: run repro.py, and read report.md.")


def write_reproducer(
    record: RunRecord, judgement: NodeVerdict, folder: str | os.PathLike[str], shrink: bool, anonymize: bool
) -> Reproducer:
    record = record.with_values(judgement.evidence)
    target = checked_folder(folder, record.graph.files)
    with (
        Rerunner(record) as rerunner,
        np.errstate(all="ignore"),
        writing(target),
        tempfile.TemporaryDirectory() as scratch,
    ):
        drafts = []
        for at, choice in enumerate(_choices(record, judgement, rerunner, shrink, anonymize)):
            drafts.append(_Draft(record, judgement, rerunner, choice, Path(scratch, str(at))).write())
            if drafts[-1].reproduced:
                break
        best = drafts[-1] if drafts[-1].reproduced else drafts[0]
        move_into(best.folder, target, record.graph.files)
    return replace(best, folder=target)


def _choices(
    record: RunRecord, judgement: NodeVerdict, rerunner: Rerunner, shrink: bool, anonymize: bool
) -> list[ReducedCase]:
    step, candidates = judgement.step, list(cases(record, judgement, rerunner))
    got = {name: record.tensors[name] for name in step.node.outputs if name in record.tensors}
    if (shrink or anonymize) and judgement.earlier_feeds:
        raise InputError(
            "A fault that an earlier run sets up needs the whole model, and cannot be shrunk or anonymized."
        )
    if shrink or anonymize:
        if record.kernels is None and (not rerunner.may_run or step.node.op_type in rerunner.settings.kernels):
            raise InputError("To shrink or anonymize, diff the model again: a saved run holds no code to run.")
        if choice := reduce_case(candidates, record, rerunner, shrink, anonymize):
            return [choice]
    return [ReducedCase(case, {} if step.failed else got) for case in candidates]


@dataclass(frozen=True)
class _Draft:
    record: RunRecord
    judgement: NodeVerdict
    rerunner: Rerunner
    choice: ReducedCase
    folder: Path

    def write(self) -> Reproducer:
        """Write the files, run the script, and write the bug report."""
        case, private = self.choice.case, self.choice.private
        oracle = Oracle(case, self.record, self.rerunner.reference, self.rerunner.settings.tolerance)
        has_bounds = self._write_files(oracle)
        reproduced, verdict, finished = self._run()
        remarks = list(self._remarks())
        report = bug_report(
            *(self.record, self.judgement, self.rerunner, case, oracle.results),
            lines=[verdict, *remarks],
            output=finished.output,
            has_bounds=has_bounds,
            is_anonymized=private is not None,
            is_patch=bool(self.judgement.step.patched) and not reproduced,
        )
        (self.folder / "report.md").write_text(report, encoding="utf-8")
        seen = f"it fails: {finished.failure}" if finished.failure else finished.status.detail
        message = "\n".join([verdict, *(f"  {line[:300]}" for line in seen.splitlines()[:1]), *remarks])
        return Reproducer(self.folder, reproduced, private == [], finished.output, message)

    def _write_files(self, oracle: Oracle) -> bool:
        """Write the model, its test data and the script. Returns whether error bounds were written too."""
        case, got, folder = self.choice.case, self.choice.got, self.folder
        expected, allowed = dict(oracle.results), oracle.allowed(got)
        if self.judgement.verdict == "overflow":
            expected |= {found.tensor: _narrowest(found.truth) for found in oracle.overflows(got)}
        folder.mkdir()
        (folder / "model.onnx").write_bytes(case.model(oracle.results).SerializeToString())
        write_values(folder / "test_data_set_0", "input", list(case.feeds), case.feeds)
        for number, feeds in enumerate(case.earlier):
            write_values(folder / f"earlier_run_{number}", "input", list(case.feeds), feeds)
        write_values(folder / "test_data_set_0", "output", case.outputs, expected)
        bounds = {name: _rounded_up(bound) for name, bound in allowed.items() if self.rerunner.scripts}
        write_values(folder / "bounds", "bound", case.outputs, bounds)
        (folder / "repro.py").write_text(self._script(expected), encoding="utf-8")
        return bool(bounds)

    @property
    def _kernels(self) -> list[Kernel]:
        """The user's kernels that the case needs. An unused one that cannot be imported must not break the script."""
        operators = {(node.domain, node.op_type) for node in self.choice.case.nodes}
        called = {each.op_type for each in self.judgement.step.kernel_log.passes}
        return [k for k in self.record.kernels or () if (k.domain, k.op_type) in operators or k.op_type in called]

    def _script(self, expected: Mapping[str, Value]) -> str:
        case, settings = self.choice.case, self.rerunner.settings
        sequences = [
            f"{prefix}_{at}.pb"
            for prefix, values in (("input", case.feeds), ("output", expected))
            for at, value in enumerate(values.values())
            if isinstance(value, list)
        ]
        if self.rerunner.scripts:
            is_overflow = self.judgement.verdict == "overflow"
            facts = {"optimization": case.optimization, "is_overflow": is_overflow, "sequences": sequences}
            return self.rerunner.scripts.reproducer_script(
                self.record.settings, earlier_runs=len(case.earlier), is_whole=bool(case.whole or case.earlier), **facts
            )
        is_live = self.record.kernels is not None  # and not loaded from a file
        is_users_kernel = self.judgement.step.node.op_type in settings.kernels
        checks = {"rtol": settings.rtol, "atol": settings.atol, "sanitize": settings.sanitize or None}
        return render(
            "session_repro.py",
            provider=self.record.provider,
            imports=kernel_imports(self._kernels) if is_live or not is_users_kernel else None,
            sequences=sequences,
            arguments={key: x for key, x in self.rerunner.session_arguments.items() if is_live or key != "adapter"},
            diff_arguments="".join(f", {name}={_number(value)}" for name, value in checks.items() if value is not None),
        )

    def _run(self) -> tuple[bool, str, ScriptResult]:
        """Run the script. Returns whether it shows the fault, a sentence that says so, and the script's result."""
        script, where = self.folder / "repro.py", "in a fresh process"
        if not self.rerunner.may_run:
            verdict = "Not run: the saved run names an interpreter, options or libraries. Read repro.py, then run it."
            return False, verdict, ScriptResult("", ScriptStatus())
        if kernel_imports(self._kernels) is None:
            finished, where = self._run_here(script), "with your kernel, which you still have to add to repro.py"
        else:
            finished = run_script(script, self.rerunner)
        return *self._verdict(finished, where), finished

    def _verdict(self, finished: ScriptResult, where: str) -> tuple[bool, str]:
        state, patched = finished.status.state, self.judgement.step.patched
        size = "the whole model" if self.choice.case.whole else count(len(self.choice.case.nodes), "node")
        if state == "unavailable":
            return False, "Not reproduced: the script cannot be run on this machine."
        if state == "right" and patched:
            what = "its output" if self.choice.private is not None else _safe_names(patched)
            return False, f"Not reproduced: the node is right. `patch=` changed {what}, and is not part of this."
        if state == "right":
            return False, f"Not reproduced: the fault does not show in {size} alone, {where}."
        if not self._is_same_fault(finished):
            return False, f"Not reproduced: {size} alone goes wrong in another way, {where}."
        return True, f"Reproduced with {size}, {where}."

    def _run_here(self, script: Path) -> ScriptResult:
        """Run the script in this process, with kernels that it cannot import."""
        printed: list[str] = []
        statuses = [ScriptStatus()]
        main = runpy.run_path(str(script))["main"]
        main(self._kernels, printed.append, lambda *facts, **more: statuses.append(ScriptStatus(*facts, **more)))
        return ScriptResult("\n".join(printed), statuses[-1])

    def _is_same_fault(self, finished: ScriptResult) -> bool:
        if self.rerunner.scripts:
            return is_same_failure(self.judgement.failure, finished.failure)
        return finished.status.verdict == self.judgement.verdict

    def _remarks(self) -> Iterator[str]:
        private = self.choice.private
        yield from self.choice.notes
        if private is None:
            yield "It holds the model's real weights and inputs."
        elif private:
            yield f"NOT ANONYMOUS: the names were replaced, but real values had to stay in {_safe_names(private)}."
        else:
            yield "Names, weights and inputs were replaced. Operators, shapes, settings and round constants are kept."


def _safe_names(names: Sequence[str]) -> str:
    return listing([re.sub(r"[^\w.]", "?", name) for name in names])


def _number(value: float) -> str:
    return 'float("inf")' if value == float("inf") else repr(value)


def _narrowest(truth: Array) -> Array:
    narrow = truth.astype(np.float32)
    return narrow if np.array_equal(np.isfinite(narrow), np.isfinite(truth)) else truth


def _rounded_up(bound: Array) -> Array:
    narrow = np.asarray(bound, np.float32)
    return np.asarray(np.where(narrow < bound, np.nextafter(narrow, np.float32(np.inf)), narrow))
