"""The `compare-models` command."""

import argparse
import json
from pathlib import Path
from typing import Any

from gpuonnx.analysis.outputs.metrics import accuracy_goal
from gpuonnx.cli import commands
from gpuonnx.files_in_use import HTML_PAGE, INPUT, SAVED_RUN
from gpuonnx.session.two_models import TOLERANCE, OpenModels


def add_compare_models(subparsers: Any, parents: list[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "compare-models",
        parents=parents,
        help="find the layers that a quantized or converted model gets wrong",
        epilog="Exits 0 when the candidate is ok, 1 with culprits, and 2 when it could not judge.",
    )
    parser.set_defaults(command=_run)
    option = parser.add_argument
    option("reference", type=Path, help="the original .onnx file")
    option("candidate", type=Path, help="its quantized, converted or optimized form")
    given = parser.add_mutually_exclusive_group().add_argument
    given("--inputs", type=Path, nargs="+", action="extend", metavar="FILE", help="a file or folder for each sample")
    given("--samples", type=int, default=1, metavar="N", help="generate N samples")
    option("--provider", default="cpu", help="for the candidate: cpu (the default), wgpu, ort:dml, ...")
    option("--tolerance", type=float, default=TOLERANCE, help="the largest error that lower precision may cause")
    option("--impact-samples", type=int, metavar="N", help="measure impacts on the first N samples only")
    goal = parser.add_mutually_exclusive_group().add_argument
    goal("--cosine", type=float, metavar="C", help="also find nodes to exclude, for outputs with this cosine")
    goal("--top1", type=float, metavar="SHARE", help="also find nodes to exclude, for this top-1 agreement")
    option("--save", type=Path, metavar="FILE", help="also save the result, for `show` and `lab`")


def _run(options: argparse.Namespace) -> int:
    goal = {name: value for name in ("cosine", "top1") if (value := getattr(options, name)) is not None}
    for name, value in goal.items():
        accuracy_goal(name, value)  # reject a bad one before the long part
    models = OpenModels(options.reference, options.candidate, options.provider, {"adapter": options.adapter})
    for path in options.inputs or ():
        models.files.add(path, INPUT)
    models.files.plan([(options.save, SAVED_RUN), (options.html, HTML_PAGE)])
    samples = {str(path): path for path in options.inputs} if options.inputs else options.samples
    report = models.compare(samples, options.tolerance, options.impact_samples, None)
    if not options.json:
        print(report, flush=True)
    if options.save:
        report.save(options.save)
    if options.html:
        report.to_html(options.html)
    excluded = {}
    try:
        if goal:
            excluded["nodes_to_exclude"] = report.exclude(**goal)
    finally:  # a goal that cannot be met is an error, but the report stands
        if options.json:
            print(json.dumps(report.to_dict() | excluded, indent=2))
    if goal and not options.json:
        print(f"\nnodes_to_exclude={excluded['nodes_to_exclude']!r}")
    return commands.comparison_exit_code(report)
