"""The command line."""

import argparse
import io
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gpuonnx import demo
from gpuonnx.checkup.examine import doctor
from gpuonnx.comparing import compare
from gpuonnx.demo.lab import open_lab
from gpuonnx.errors import Error, InputError, SpillError
from gpuonnx.gpu.adapters import adapters, choose_adapter
from gpuonnx.results.diff import Diff
from gpuonnx.results.load import load
from gpuonnx.results.samples import chosen
from gpuonnx.session import Session
from gpuonnx.text import printable

CLEAN, CULPRITS, CANNOT_JUDGE = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page cannot spell every node name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *where: _tell(f"note: {message}")
            return int(options.command(options))
    except Error as error:
        _tell(f"error: {error}")
        for result in (*error.samples.values(), error.partial) if isinstance(error, SpillError) else ():
            for finding in getattr(result, "culprits", ()):
                _tell(f"found before that: {finding}")
    except KeyboardInterrupt:
        _tell("interrupted")
    except BrokenPipeError:  # as under `head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # Python's own exit code, 1, would claim that culprits were found
        traceback.print_exc()
    return CANNOT_JUDGE


def _tell(message: str) -> None:
    print(printable(f"gpuonnx: {message}"), file=sys.stderr)


def _session(options: argparse.Namespace, **more: Any) -> Session:
    return Session(
        options.model,
        options.provider,
        adapter=options.adapter,
        on_cpu=options.on_cpu,
        provider_options=dict(options.option),
        optimization=options.optimization,
        custom_op_libraries=options.custom_op_library,
        timeout=options.timeout,
        **more,
    )


def _one_input(options: argparse.Namespace, command: str) -> dict[str, Any]:
    if len(options.inputs) > 1:
        raise InputError(f"{command} takes --inputs once.")
    feeds = next(iter(options.inputs), None)
    return {"feeds": feeds, "seed": options.seed, "dims": dict(options.dim), "shapes": dict(options.shape)}


def _profile(options: argparse.Namespace) -> int:
    profile = _session(options).profile(**_one_input(options, "profile"))
    print(json.dumps(profile.to_dict(), indent=2) if options.json else profile)
    if options.html:
        profile.to_html(options.html)
    if options.trace:
        profile.to_chrome_trace(options.trace)
    return CLEAN


def _float16(options: argparse.Namespace) -> int:
    report = _session(options).float16(**_one_input(options, "float16"), tolerance=options.tolerance)
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    if options.html:
        report.diff.to_html(options.html)
    if options.output:
        report.save(options.output)
    return CANNOT_JUDGE if report.keep is None else CLEAN if report.survives else CULPRITS


def _diff(options: argparse.Namespace) -> int:
    if (options.shrink or options.anonymize) and not options.repro:
        raise InputError("--shrink and --anonymize are for the reproducers of --repro FOLDER.")
    if options.inputs and options.samples is not None:
        raise InputError("--samples generates inputs. For several of your own, repeat --inputs.")
    files = {str(path): path for path in options.inputs}
    session = _session(options, memory_budget=options.memory_budget, spill_folder=options.spill_folder)
    diff = session.diff(
        options.inputs[0] if len(files) == 1 else None,
        samples=files if len(files) > 1 else options.samples,
        rtol=options.rtol,
        atol=options.atol,
        sanitize=options.sanitize,
        capture=options.capture,
        seed=options.seed,
        dims=dict(options.dim),
        shapes=dict(options.shape),
    )
    print(json.dumps(diff.to_dict(), indent=2) if options.json else diff)
    if options.save:
        diff.save(options.save)
    if options.html:
        diff.to_html(options.html)
    _remedies(diff, options)
    return _exit_code(diff)


def _remedies(diff: Diff, options: argparse.Namespace) -> None:
    show = partial(print, file=sys.stderr if options.json else sys.stdout)
    once_each = {finding.node: finding for finding in diff.culprits}  # several samples may blame one node
    for number, finding in enumerate(once_each.values() if options.repro else (), 1):
        written = finding.repro(options.repro / f"culprit-{number}", shrink=options.shrink, anonymize=options.anonymize)
        show(printable(f"\nCulprit {number}, {finding.node!r}: {written}"))
    if options.workaround:
        show(f"\n{diff.workaround()}")


def _show(options: argparse.Namespace) -> int:
    result = load(options.file)
    if isinstance(result, Diff):
        result = result if options.sample is None else chosen(result, options.sample)
        print(json.dumps(result.to_dict(), indent=2) if options.json else result)
    elif options.json:
        raise InputError(f"{options.file} holds a trace, which has no verdicts for --json.")
    else:
        print(result)
    if options.html:
        result.to_html(options.html)
    return _exit_code(result) if isinstance(result, Diff) else CULPRITS if result.errors else CLEAN


def _compare(options: argparse.Namespace) -> int:
    bounds = {"rtol": options.rtol, "atol": options.atol}
    comparison = compare(options.a, options.b, model=options.model, sample=options.sample, **bounds)
    print(json.dumps(comparison.to_dict(), indent=2) if options.json else comparison)
    if options.html:
        comparison.to_html(options.html)
    return CLEAN if comparison.ok else CULPRITS if comparison.partings else CANNOT_JUDGE


def _exit_code(diff: Diff) -> int:
    if not (diff.ok or diff.culprits) or diff.coverage == 0 or any(finding.cpu_rejects for finding in diff.culprits):
        return CANNOT_JUDGE
    return CULPRITS if diff.culprits else CLEAN


def _demo(options: argparse.Namespace) -> int:
    session = Session(demo.MODEL, adapter=options.adapter, kernels=[demo.flawed_softmax])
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


def _lab(options: argparse.Namespace) -> int:
    open_lab(options.model, options.jupyter)
    return CLEAN


def _adapters(options: argparse.Namespace) -> int:
    default = choose_adapter()
    for adapter in adapters():
        print(f"{adapter.index}: {adapter}, driver {adapter.driver}{' [default]' if adapter == default else ''}")
    return CLEAN


def _doctor(options: argparse.Namespace) -> int:
    report = doctor(options.app, timeout=options.timeout)
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return CLEAN if report.ok else CULPRITS


def _named_text(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(r"([^=]+)=(.*)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} must look like use_tf32=0")
    return match[1], match[2]


def _named_size(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)=(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} must look like batch=4")
    return match[1], int(match[2])


def _named_shape(text: str) -> tuple[str, list[int]]:
    if not (match := re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} must look like image=1x3x224x224")
    return match[1], [int(size) for size in re.findall(r"\d+", match[2] or "")]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuonnx", description="Run an ONNX model on the GPU node by node, and name the node at fault."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    on_gpu = argparse.ArgumentParser(add_help=False)
    on_gpu.add_argument("--adapter", help="an index, or part of a name, vendor, type or backend")
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("--json", action="store_true", help="print the result as JSON")
    output.add_argument("--html", type=Path, metavar="FILE", help="also write the widget as one offline page")
    bounded = argparse.ArgumentParser(add_help=False)
    bounded.add_argument("--rtol", type=float, help="a relative bound in place of the automatic one")
    bounded.add_argument("--atol", type=float, help="an absolute bound in place of the automatic one")

    on_model = argparse.ArgumentParser(add_help=False, parents=[on_gpu, output])
    option = on_model.add_argument
    option("model", type=Path, help="an .onnx file")
    option(
        "--inputs",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help=".npz, .npy, .json, .pb or a test_data_set folder",
    )
    option("--provider", default="wgpu", help="wgpu (the default), cpu, or ort:dml, ort:cuda, ort:webgpu, ...")
    option("--option", type=_named_text, action="append", default=[], help="an ort provider's option, as use_tf32=0")
    option("--optimization", default="all", help="an ort provider's level: all, extended, basic or none")
    option("--custom-op-library", action="append", default=[], metavar="FILE", help="for an ort provider")
    option("--timeout", type=float, default=300, help="seconds before an ort provider counts as hung")
    option("--on-cpu", action="append", default=[], metavar="NAME", help="keep a node or op type on the CPU")
    option("--seed", type=int, default=0, help="of generated inputs")
    option("--dim", type=_named_size, action="append", default=[], help="a generated dimension, as batch=4")
    option("--shape", type=_named_shape, action="append", default=[], help="a generated input, as x=1x3x8x8")

    diff = commands.add_parser(
        "diff",
        parents=[on_model, bounded],
        help="judge each node of a model against the CPU",
        epilog="Exits 0 when clean, 1 with culprits, and 2 when it could not judge.",
    )
    diff.set_defaults(command=_diff)
    option = diff.add_argument
    option("--sanitize", action="store_true", help="also look for unwritten elements and stray writes")
    option("--memory-budget", metavar="SIZE", help="for tensors, as 2GiB; the rest go to disk")
    option("--spill-folder", type=Path, metavar="FOLDER", help="where they go, in place of the temporary folder")
    option("--capture", action="append", metavar="NAME", help="keep only the tensors of this op type or name")
    option("--repro", type=Path, metavar="FOLDER", help="write each culprit's reproducer to FOLDER/culprit-N")
    option("--shrink", action="store_true", help="cut a reproducer's tensors down while the fault stays")
    option("--anonymize", action="store_true", help="replace a reproducer's names, weights and inputs")
    option("--workaround", action="store_true", help="also find a change that makes the outputs right")
    option("--samples", type=int, metavar="N", help="generate N samples; for your own, repeat --inputs")
    option("--save", type=Path, metavar="FILE", help="also save the result, for `show`, `compare` and `lab`")

    on_saved = argparse.ArgumentParser(add_help=False, parents=[output])
    on_saved.add_argument("--sample", metavar="NAME", help="one sample of a diff that has several")
    saved = commands.add_parser("show", parents=[on_saved], help="show a saved run", epilog="Exits as diff does.")
    saved.set_defaults(command=_show)
    saved.add_argument("file", type=Path, help="what --save or `save` wrote")

    two = commands.add_parser(
        "compare",
        parents=[on_saved, bounded],
        help="find where two runs part",
        epilog="Exits 0 when they agree, 1 when they part, and 2 when it could not tell.",
    )
    two.set_defaults(command=_compare)
    two.add_argument("a", type=Path, help="the run that works: a saved one, a folder of .npy or .pb files, or an .npz")
    two.add_argument("b", type=Path, help="the run that fails, in any of the same forms")
    two.add_argument("--model", type=Path, metavar="FILE", help="the model, where neither is a saved run")

    profile = commands.add_parser("profile", parents=[on_model], help="show a run's partitions, memory and time")
    profile.set_defaults(command=_profile)
    profile.add_argument("--trace", type=Path, metavar="FILE", help="also write a Chrome trace, for Perfetto")

    half = commands.add_parser(
        "float16",
        parents=[on_model],
        help="tell whether a float32 model survives float16",
        epilog="Exits 0 if it survives, 1 if nodes must stay in float32, and 2 when it could not judge.",
    )
    half.set_defaults(command=_float16)
    half.add_argument("--tolerance", type=float, default=0.02, help="the outputs' largest relative error")
    half.add_argument("--output", type=Path, metavar="FILE", help="write the converted model")

    show = commands.add_parser("demo", parents=[on_gpu], help="find a planted kernel bug")
    show.set_defaults(command=_demo)
    show.add_argument("--html", type=Path, default=Path("gpuonnx-demo.html"), metavar="FILE", help="the report's path")

    lab = commands.add_parser("lab", help="open JupyterLab on a notebook that is ready to run")
    lab.set_defaults(command=_lab)
    lab.add_argument("model", type=Path, nargs="?", help="an .onnx file or a saved run; without it, the demo")
    lab.add_argument("--jupyter", nargs=argparse.REMAINDER, default=[], help="all that follows goes to JupyterLab")

    check = commands.add_parser("doctor", help="test adapters and providers", epilog="Exits 1 if no adapter passes.")
    check.set_defaults(command=_doctor)
    check.add_argument("--app", type=Path, metavar="PATH", help="compare an executable's libraries with Python's")
    check.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each self-test")
    check.add_argument("--json", action="store_true", help="print the report as JSON")

    commands.add_parser("adapters", help="list this machine's adapters").set_defaults(command=_adapters)
    return parser
