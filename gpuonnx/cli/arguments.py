"""The commands and their flags."""

import argparse
import re
from pathlib import Path

from gpuonnx.cli import commands
from gpuonnx.cli.compare_models import add_compare_models
from gpuonnx.cli.decode import add_decode
from gpuonnx.runtime.environment.packages import package_version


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


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuonnx", description="Run an ONNX model on the GPU node by node, and name the node at fault."
    )
    parser.add_argument("--version", action="version", version=f"gpuonnx {package_version('gpuonnx')}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    on_gpu = argparse.ArgumentParser(add_help=False)
    on_gpu.add_argument("--adapter", help="an index, or part of a name, vendor, type or backend")
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("--json", action="store_true", help="print the result as JSON")
    output.add_argument("--html", type=Path, metavar="FILE", help="also write the widget as one offline page")
    bounded = argparse.ArgumentParser(add_help=False)
    bounded.add_argument("--rtol", type=float, help="a relative bound in place of the automatic one")
    bounded.add_argument("--atol", type=float, help="an absolute bound in place of the automatic one")

    on_provider = argparse.ArgumentParser(add_help=False, parents=[on_gpu, output])
    option = on_provider.add_argument
    option("model", type=Path, help="an .onnx file")
    option(
        "--inputs",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help=".npz, .npy, .safetensors, .json, .pb or a test_data_set folder",
    )
    option("--provider", default="wgpu", help="wgpu (the default), cpu, or ort:dml, ort:cuda, ort:webgpu, ...")
    option("--option", type=_named_text, action="append", default=[], help="an ort provider's option, as use_tf32=0")
    option(
        "--session-config",
        type=_named_text,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="for an ort provider",
    )
    option("--python", metavar="FILE", help="another interpreter, whose onnxruntime runs an ort provider")
    option("--io-binding", action="store_true", help="run the whole model on an ort provider with IO binding")
    option("--optimization", default="all", help="an ort provider's level: all, extended, basic or none")
    option("--custom-op-library", action="append", default=[], metavar="FILE", help="for an ort provider")
    option("--timeout", type=float, default=300, help="seconds before an ort provider counts as hung")
    option("--on-cpu", action="append", default=[], metavar="NAME", help="keep a node or op type on the CPU")
    on_model = argparse.ArgumentParser(add_help=False, parents=[on_provider])
    option = on_model.add_argument
    option("--seed", type=int, default=0, help="of generated inputs")
    option("--dim", type=_named_size, action="append", default=[], help="a generated dimension, as batch=4")
    option("--shape", type=_named_shape, action="append", default=[], help="a generated input, as x=1x3x8x8")

    judged = argparse.ArgumentParser(add_help=False, parents=[bounded])
    option = judged.add_argument
    option("--sanitize", action="store_true", help="also look for unwritten elements and stray writes")
    option("--memory-budget", metavar="SIZE", help="for tensors, as 2GiB; the rest go to disk")
    option("--spill-folder", type=Path, metavar="FOLDER", help="where they go, in place of the temporary folder")
    option("--repro", type=Path, metavar="FOLDER", help="write each culprit's reproducer to FOLDER/culprit-N")
    option("--shrink", action="store_true", help="cut a reproducer's tensors down while the fault stays")
    option("--anonymize", action="store_true", help="replace a reproducer's names, weights and inputs")
    option("--workaround", action="store_true", help="also find a change that makes the outputs right")
    option("--save", type=Path, metavar="FILE", help="also save the result, for `show`, `compare` and `lab`")

    diff = subparsers.add_parser(
        "diff",
        parents=[on_model, judged],
        help="judge each node of a model against the CPU",
        epilog="Exits 0 when clean, 1 with culprits, and 2 when it could not judge.",
    )
    diff.set_defaults(command=commands.run_diff)
    option = diff.add_argument
    option("--capture", action="append", metavar="NAME", help="keep only the tensors of this op type or name")
    option("--samples", type=int, metavar="N", help="generate N samples; for your own, repeat --inputs")
    add_decode(subparsers, [on_provider, judged])

    on_saved = argparse.ArgumentParser(add_help=False, parents=[output])
    on_saved.add_argument("--sample", metavar="NAME", help="one sample of a diff that has several")
    saved = subparsers.add_parser("show", parents=[on_saved], help="show a saved run", epilog="Exits as diff does.")
    saved.set_defaults(command=commands.run_show)
    saved.add_argument("file", type=Path, help="what --save or `save` wrote")

    compare = subparsers.add_parser(
        "compare",
        parents=[on_saved, bounded],
        help="find where two runs diverge",
        epilog="Exits 0 when they agree, 1 when they diverge, and 2 when it could not judge.",
    )
    compare.set_defaults(command=commands.run_compare)
    compare.add_argument("a", type=Path, help="the run that works: a saved run, a folder of .npy or .pb, or an .npz")
    compare.add_argument("b", type=Path, help="the run that fails, in any of the same forms")
    compare.add_argument("--model", type=Path, metavar="FILE", help="the model, where neither is a saved run")
    add_compare_models(subparsers, [on_gpu, output])

    profile = subparsers.add_parser("profile", parents=[on_model], help="show a run's partitions, memory and time")
    profile.set_defaults(command=commands.run_profile)
    profile.add_argument("--trace", type=Path, metavar="FILE", help="also write a Chrome trace, for Perfetto")

    half = subparsers.add_parser(
        "float16",
        parents=[on_model],
        help="check whether a float32 model survives float16",
        epilog="Exits 0 if it survives, 1 if nodes must stay in float32, and 2 when it could not judge.",
    )
    half.set_defaults(command=commands.run_float16)
    half.add_argument("--tolerance", type=float, help="the relative error of the outputs' worst row; by default 0.04")
    metric = half.add_mutually_exclusive_group()
    metric.add_argument("--cosine", type=float, help="in its place, the cosine that every output must reach")
    metric.add_argument("--top1", type=float, metavar="SHARE", help="in its place, the top-1 agreement to reach")
    half.add_argument("--samples", type=int, metavar="N", help="generate N samples; for your own, repeat --inputs")
    half.add_argument("--output", type=Path, metavar="FILE", help="write the converted model")

    demo = subparsers.add_parser("demo", parents=[on_gpu], help="find a planted kernel bug")
    demo.set_defaults(command=commands.run_demo)
    demo.add_argument("--html", type=Path, default=Path("gpuonnx-demo.html"), metavar="FILE", help="the report's path")

    lab = subparsers.add_parser("lab", help="open JupyterLab on a notebook that is ready to run")
    lab.set_defaults(command=commands.run_lab)
    lab.add_argument("model", type=Path, nargs="?", help="an .onnx file or a saved run; without it, the demo")
    lab.add_argument("--jupyter", nargs=argparse.REMAINDER, default=[], help="all that follows goes to JupyterLab")

    check = subparsers.add_parser("doctor", help="test adapters and providers", epilog="Exits 1 if no adapter passes.")
    check.set_defaults(command=commands.run_doctor)
    check.add_argument("--app", type=Path, metavar="PATH", help="compare an executable's libraries with Python's")
    check.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each self-test")
    check.add_argument("--json", action="store_true", help="print the report as JSON")

    subparsers.add_parser("adapters", help="list this machine's adapters").set_defaults(command=commands.run_adapters)
    return parser
