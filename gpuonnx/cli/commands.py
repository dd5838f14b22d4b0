"""What each command does. Each returns its exit code."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

from gpuonnx import demo
from gpuonnx.analysis.numerics.compare import Tolerance
from gpuonnx.demo.lab import open_lab
from gpuonnx.diagnostics.doctor import doctor
from gpuonnx.errors import InputError
from gpuonnx.files_in_use import HTML_PAGE, INPUT, NEW_MODEL, SAVED_RUN
from gpuonnx.fixes.repro.folder import culprit_folder, earlier_culprit_folders, remove_reproducer, require_outside
from gpuonnx.providers.wgpu.device.adapters import adapters
from gpuonnx.providers.wgpu.device.device import default_adapter
from gpuonnx.results.compare_runs import compare_runs
from gpuonnx.results.diff import Diff
from gpuonnx.results.finding import Finding
from gpuonnx.results.load import load
from gpuonnx.results.model_comparison import ModelComparison
from gpuonnx.results.multi_sample import select_sample
from gpuonnx.session import Session
from gpuonnx.text import printable

CLEAN, CULPRITS, CANNOT_JUDGE = 0, 1, 2


def _session(options: argparse.Namespace, outputs: list[tuple[Path | None, str]], **more: Any) -> Session:
    """`outputs` are the files that the command writes besides --html, each with its role."""
    session = Session(
        options.model,
        options.provider,
        adapter=options.adapter,
        on_cpu=options.on_cpu,
        provider_options=dict(options.option),
        optimization=options.optimization,
        custom_op_libraries=options.custom_op_library,
        timeout=options.timeout,
        session_config=dict(options.session_config),
        python=options.python,
        io_binding=options.io_binding,
        **more,
    )
    for path in options.inputs:
        session._graph.files.add(path, INPUT)
    session._graph.files.plan([*outputs, (options.html, HTML_PAGE)])
    return session


def _one_input(options: argparse.Namespace, command: str) -> dict[str, Any]:
    if len(options.inputs) > 1:
        raise InputError(f"{command} takes --inputs once.")
    feeds = next(iter(options.inputs), None)
    return {"feeds": feeds, "seed": options.seed, "dims": dict(options.dim), "shapes": dict(options.shape)}


def _samples(options: argparse.Namespace) -> dict[str, Any]:
    if options.inputs and options.samples is not None:
        raise InputError("--samples generates inputs. For several of your own, repeat --inputs.")
    files = {str(path): path for path in options.inputs}
    given = (
        {"samples": files}
        if len(files) > 1
        else {"feeds": next(iter(options.inputs), None), "samples": options.samples}
    )
    return given | {"seed": options.seed, "dims": dict(options.dim), "shapes": dict(options.shape)}


def _print(result: Any, options: argparse.Namespace) -> None:
    print(json.dumps(result.to_dict(), indent=2) if options.json else result)


def run_profile(options: argparse.Namespace) -> int:
    profile = _session(options, [(options.trace, "the Chrome trace")]).profile(**_one_input(options, "profile"))
    _print(profile, options)
    if options.html:
        profile.to_html(options.html)
    if options.trace:
        profile.to_chrome_trace(options.trace)
    return CLEAN


def run_float16(options: argparse.Namespace) -> int:
    outputs = [(options.output, NEW_MODEL), (options.output and Path(f"{options.output}.data"), NEW_MODEL)]
    goals = {name: value for name in ("cosine", "top1") if (value := getattr(options, name)) is not None}
    metric, at_least = next(iter(goals.items()), (None, None))
    inputs = _samples(options)
    report = _session(options, outputs).float16(**inputs, tolerance=options.tolerance, metric=metric, at_least=at_least)
    _print(report, options)
    if options.html:
        report.diff.to_html(options.html)
    if options.output:
        report.save(options.output)
    return CANNOT_JUDGE if report.keep is None else CLEAN if report.survives else CULPRITS


def diff_session(options: argparse.Namespace) -> tuple[Session, list[Path]]:
    """The Session of a command that diffs, and the reproducers that an earlier command left in --repro."""
    if (options.shrink or options.anonymize) and not options.repro:
        raise InputError("--shrink and --anonymize are for the reproducers of --repro FOLDER.")
    storage = {"memory_budget": options.memory_budget, "spill_folder": options.spill_folder}
    session, earlier = _session(options, [(options.save, SAVED_RUN)], **storage), []
    if options.repro:
        for path in filter(None, [options.save, options.html]):
            require_outside(options.repro, path)
        earlier = earlier_culprit_folders(options.repro, session._graph.files)
    return session, earlier


def run_diff(options: argparse.Namespace) -> int:
    inputs = _samples(options)
    session, earlier = diff_session(options)
    diff = session.diff(
        **inputs, rtol=options.rtol, atol=options.atol, sanitize=options.sanitize, capture=options.capture
    )
    return finish_diff(diff, options, earlier)


def finish_diff(diff: Diff, options: argparse.Namespace, earlier: list[Path]) -> int:
    _print(diff, options)
    if options.save:
        diff.save(options.save)
    if options.html:
        diff.to_html(options.html)
    _write_fixes(diff, options, earlier)
    return _exit_code(diff)


def _write_fixes(diff: Diff, options: argparse.Namespace, earlier: list[Path]) -> None:
    """`earlier` holds the reproducers of an earlier command, which must not be mistaken for this one's."""
    show = partial(print, file=sys.stderr if options.json else sys.stdout)
    once_each: dict[str, Finding] = {}
    for finding in diff.culprits:  # several samples may blame one node
        once_each.setdefault(finding.node, finding)
    for number, finding in enumerate(once_each.values() if options.repro else (), 1):
        folder = culprit_folder(options.repro, number)
        written = finding.repro(folder, shrink=options.shrink, anonymize=options.anonymize)
        show(printable(f"\nCulprit {number}, {finding.node!r}: {written}"))
        earlier = [other for other in earlier if other != written.folder]
    for folder in earlier if once_each or options.anonymize else ():
        remove_reproducer(folder)
        show(printable(f"\nRemoved the earlier reproducer in {folder}."))
    if options.workaround:
        show(f"\n{diff.workaround()}")


def run_show(options: argparse.Namespace) -> int:
    result = load(options.file)
    result._files.plan([(options.html, HTML_PAGE)])
    if isinstance(result, Diff):
        result = result if options.sample is None else select_sample(result, options.sample)
        _print(result, options)
    elif isinstance(result, ModelComparison):
        if options.sample is not None:
            raise InputError(f"{options.file} holds a comparison of two models, which keeps only its worst sample.")
        _print(result, options)
    elif options.json:
        raise InputError(f"{options.file} holds a trace, which has no verdicts for --json.")
    else:
        print(result)
    if options.html:
        result.to_html(options.html)
    if isinstance(result, ModelComparison):
        return comparison_exit_code(result)
    return _exit_code(result) if isinstance(result, Diff) else CULPRITS if result.errors else CLEAN


def comparison_exit_code(report: ModelComparison) -> int:
    return CLEAN if report.ok else CULPRITS if report.culprits else CANNOT_JUDGE


def run_compare(options: argparse.Namespace) -> int:
    tolerance, outputs = Tolerance(options.rtol, options.atol), [(options.html, HTML_PAGE)]
    comparison = compare_runs(options.a, options.b, options.model, options.sample, tolerance, outputs)
    _print(comparison, options)
    if options.html:
        comparison.to_html(options.html)
    return CLEAN if comparison.ok else CULPRITS if comparison.partings else CANNOT_JUDGE


def _exit_code(diff: Diff) -> int:
    if not (diff.ok or diff.culprits) or diff.coverage == 0 or any(finding.cpu_rejects for finding in diff.culprits):
        return CANNOT_JUDGE
    return CULPRITS if diff.culprits else CLEAN


def run_demo(options: argparse.Namespace) -> int:
    session = Session(demo.MODEL, adapter=options.adapter, kernels=[demo.flawed_softmax])
    session._graph.files.plan([(options.html, HTML_PAGE)])
    print("A small attention model, run with a Softmax kernel that is flawed on purpose:")
    print("it sums four elements at a time, and forgets the rest of a row.\n")
    flawed = session.diff()
    print(flawed)
    print("\nThe same model and inputs with the built-in Softmax:\n")
    healthy = Session(demo.MODEL, adapter=options.adapter).diff()
    print(healthy)
    flawed.to_html(options.html)
    print(f"\nTo explore the flawed run, open {options.html.absolute()} in a browser, or run `gpuonnx lab`.")
    as_expected = [finding.op_type for finding in flawed.culprits] == ["Softmax"] and healthy.ok
    return CLEAN if as_expected else CULPRITS


def run_lab(options: argparse.Namespace) -> int:
    open_lab(options.model, options.jupyter)
    return CLEAN


def run_adapters(options: argparse.Namespace) -> int:
    default = default_adapter()
    for adapter in adapters():
        print(f"{adapter.index}: {adapter}, driver {adapter.driver}{' [default]' if adapter == default else ''}")
    return CLEAN


def run_doctor(options: argparse.Namespace) -> int:
    report = doctor(options.app, timeout=options.timeout)
    _print(report, options)
    return CLEAN if report.ok else CULPRITS
