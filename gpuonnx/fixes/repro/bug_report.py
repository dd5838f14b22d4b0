"""The Markdown that goes with a reproducer. Text from a model appears only in code blocks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from gpuonnx.analysis.diff.verdict import NodeVerdict
from gpuonnx.fixes.repro.case import ReproCase
from gpuonnx.fixes.rerun import Rerunner
from gpuonnx.fixes.scripts import render
from gpuonnx.graph.values import Value, describe
from gpuonnx.runtime.environment.packages import active_packages
from gpuonnx.runtime.environment.snapshot import snapshot
from gpuonnx.runtime.messages import attribute_text
from gpuonnx.runtime.record import RunRecord
from gpuonnx.text import count

_MAX_NODES = 40
_MAX_VALUES = 16
_VERBS = {"error": "fails", "overflow": "overflows", "unstable": "magnifies rounding"}


def bug_report(
    record: RunRecord,
    judgement: NodeVerdict,
    rerunner: Rerunner,
    case: ReproCase,
    results: Mapping[str, Value],
    *,
    lines: Sequence[str],
    output: str,
    has_bounds: bool,
    is_anonymized: bool,
    is_patch: bool,  # whether `patch=` made the fault
) -> str:
    """`lines` say what was done and seen, and `output` is what the script printed."""
    expected = ", and the outputs of a CPU reference" if results else "; the CPU gives no outputs either"
    if judgement.verdict == "overflow":
        expected = ", and the true outputs, in a type wide enough to hold them"
    elif judgement.verdict == "unstable":
        expected = ", and the outputs of a float64 run"
    packages = rerunner.scripts.requirements(record.settings, _environment(record)) if rerunner.scripts else "gpuonnx"
    return render(
        "report.md",
        title=_title(record, judgement, case, is_patch),
        lines=[*lines, *_blame(judgement)],
        command=f"# needs {packages}\npython repro.py",
        output=output,
        optimization=rerunner.runs_whole_models and case.optimization,
        expected=expected,
        has_bounds=has_bounds,
        has_earlier_runs=bool(case.earlier),
        model="\n".join(_model_lines(case, results)),
        finding="" if is_anonymized else judgement.message,
        environment="\n".join(_environment_lines(record, rerunner)),
    )


def _title(record: RunRecord, judgement: NodeVerdict, case: ReproCase, is_patch: bool) -> str:
    subject = _word(judgement.step.node.op_type)
    if is_patch:
        return f"The result of {subject} was changed by a patch"
    if case.is_group:
        subject = "A model" if case.whole else f"A group of {count(len(case.nodes), 'node')} that ends in {subject}"
    return f"{subject} {_VERBS.get(judgement.verdict, 'gives a wrong result')} on {_word(record.provider)}"


def _word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9:]+", " ", text)[:60].strip() or "A node"


def _blame(judgement: NodeVerdict) -> list[str]:
    if judgement.verdict == "overflow":
        return ["The true result does not fit the tensor's type. That is the model's range, and no provider's bug."]
    if judgement.verdict == "unstable":
        return ["Each node is within its bound, and the model magnifies their rounding. That is no provider's bug."]
    if judgement.cpu_rejects:
        return ["The CPU cannot run this either, so the model or its inputs are at fault, and not the provider."]
    return []


def _model_lines(case: ReproCase, results: Mapping[str, Value]) -> Iterator[str]:
    opsets = {**{node.domain: node.opset for node in case.nodes}, **case.opsets}
    yield f"opset  {', '.join(f'{domain!r} {at}' if domain else str(at) for domain, at in opsets.items())}"
    for name, value in case.given.items():
        values = f" = {value.tolist()}" if 0 < getattr(value, "size", 0) <= _MAX_VALUES else ""
        yield f"{'weight' if name in case.constants else 'input '} {name!r} {describe(value)}{values}"
    for node in case.nodes[:_MAX_NODES]:
        arguments = [*map(repr, node.inputs), *(f"{key}={attribute_text(v)}" for key, v in node.attributes.items())]
        yield f"node   {', '.join(map(repr, node.outputs))} = {node.operator}({', '.join(arguments)})"
    if len(case.nodes) > _MAX_NODES:
        yield f"       and {len(case.nodes) - _MAX_NODES:,} more"
    yield from (f"output {name!r} {describe(results[name]) if name in results else ''}" for name in case.outputs)


def _environment(record: RunRecord) -> Mapping[str, Any]:
    """An unfinished stepper has not recorded its environment yet."""
    return record.environment or snapshot()


def _environment_lines(record: RunRecord, rerunner: Rerunner) -> Iterator[str]:
    """Without paths, which hold users' names."""
    environment = _environment(record)
    yield f"provider: {record.provider} on {record.device}"
    if driver := environment.get("session", {}).get("driver"):
        yield f"driver: {driver}"
    for argument in ("provider_options", "session_config"):
        if options := rerunner.session_arguments.get(argument):
            yield f"{argument.replace('_', ' ')}: {options}"
    yield f"system: {environment.get('os')}, Python {environment.get('python')}"
    packages = {
        **environment.get("packages", {}),
        **{each["name"]: each["version"] for each in active_packages(environment)},
    }
    yield f"packages: {', '.join(f'{name} {version}' for name, version in packages.items() if version)}"
    for library in environment.get("libraries", ()):
        yield f"{library['kind']}: {PureWindowsPath(library['path']).name} {library['version'] or ''}".rstrip()
