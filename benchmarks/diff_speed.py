"""A whole `gpuonnx diff`, from the start of its process to the verdict, beside Polygraphy's all-layer comparison.

python benchmarks/diff_speed.py FOLDER [CASE ...]

FOLDER holds resnet-50.onnx and bert-base.onnx, from export_models.py. Needs polygraphy, and the providers' packages.
Polygraphy runs on CUDA for ort:cuda, and otherwise on WebGPU.
"""

import argparse
import math
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from processes import Usage, measure

HERE = Path(__file__).absolute().parent
PROVIDERS = ["wgpu", "ort:webgpu", "ort:cuda"]


def images(batch: int) -> dict:
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def tokens(batch: int, length: int) -> dict:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


CASES = {
    "resnet-1": ("resnet-50.onnx", images(1)),
    "bert-1x128": ("bert-base.onnx", tokens(1, 128)),
    "resnet-16": ("resnet-50.onnx", images(16)),
    "bert-8x256": ("bert-base.onnx", tokens(8, 256)),
}


def ours(model: Path, inputs: Path, provider: str, limit: float) -> Usage:
    arguments = ["diff", model, "--inputs", inputs, "--provider", provider]
    return measure([sys.executable, HERE / "timed_cli.py", "--twice", *arguments], limit)


def polygraphy(model: Path, inputs: Path, on_cuda: bool, limit: float) -> Usage:
    return measure([sys.executable, HERE / "polygraphy_compare.py", model, inputs, *["--cuda"] * on_cuda], limit)


def second_diff(own: Usage) -> str:
    return own.output.partition("second diff: ")[2].strip() or "none"


def show(label: str, usage: Usage, details: str) -> None:
    end = "stopped at the limit" if usage.code is None else f"exit {usage.code}"
    print(f"{label}: {usage.seconds:.2f} s, {usage.peak_bytes / 1e9:.2f} GB, {end}")
    print(textwrap.indent(details.strip(), "    "), flush=True)


def essence(output: str) -> str:
    lines = [line[:400] for line in output.splitlines() if line and not line.startswith("verdict at")]
    return "\n".join(lines if len(lines) <= 9 else [*lines[:6], *lines[-3:]])


def progress(peer: Usage) -> str:
    """How far Polygraphy came, or its last words if it broke."""
    total = re.search(r"^tensors: (\d+)", peer.output, re.MULTILINE)
    if peer.code is not None and not has_compared(peer):
        return peer.output[-1000:]
    begun, flagged = peer.output.count("Comparing Output:"), peer.output.count("FAILED | Output:")
    return f"came to {begun} of {total[1] if total else 'the'} tensors, and flagged {flagged}"


def has_compared(peer: Usage) -> bool:
    return peer.code in (0, 1) and "\nverdict at" in peer.output


def ratio(peer: Usage, own: Usage) -> str:
    if own.code != 0 or not (peer.code is None or has_compared(peer)):
        return "none"
    return f"{'' if has_compared(peer) else 'over '}{peer.seconds / own.seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--providers", nargs="+", default=PROVIDERS)
    parser.add_argument("--limit", type=float, default=600, help="seconds for one gpuonnx diff")
    parser.add_argument("--peer-limit", type=float, default=600, help="for Polygraphy; its ratio is then a lower bound")
    parser.add_argument("--side-by-side", action="store_true", help="start all of Polygraphy's runs at once, first")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    pairs, own = list(product(options.cases, options.providers)), {}
    kinds = dict.fromkeys((case, provider == "ort:cuda") for case, provider in pairs)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(kinds)) as pool:
        files = {case: (options.folder / CASES[case][0], Path(scratch, f"{case}.npz")) for case in options.cases}
        for case, (_, inputs) in files.items():
            np.savez(inputs, **CASES[case][1])
        measure([sys.executable, HERE / "polygraphy_compare.py", "--help"], options.limit)  # for its bytecode
        each = pool.map if options.side_by_side else map
        runs = each(lambda kind: polygraphy(*files[kind[0]], kind[1], options.peer_limit), kinds)
        for case, provider in pairs:
            usage = own[case, provider] = ours(*files[case], provider, options.limit)
            show(f"{case} {provider}", usage, essence(usage.output))
        peers = dict(zip(kinds, runs, strict=True))
    for (case, on_cuda), peer in peers.items():
        show(f"{case} Polygraphy on {'CUDA' if on_cuda else 'WebGPU'}", peer, progress(peer))
    print("\n| case | provider | Polygraphy | gpuonnx | speed-up | second diff |")
    speedups = defaultdict(list)
    for (case, provider), usage in own.items():
        peer = peers[case, provider == "ort:cuda"]
        cells = [f"{each.seconds:.1f} s, {each.peak_bytes / 1e9:.1f} GB" for each in (peer, usage)]
        print(f"| {case} | {provider} | {' | '.join(cells)} | {ratio(peer, usage)} | {second_diff(usage)} |")
        speedups[provider].append(math.nan if ratio(peer, usage) == "none" else peer.seconds / usage.seconds)
    for provider, values in speedups.items():
        print(f"geometric mean on {provider}: {math.prod(values) ** (1 / len(values)):.1f}")


if __name__ == "__main__":
    main()
