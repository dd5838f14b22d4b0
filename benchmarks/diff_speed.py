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
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import numpy as np
from processes import Usage, measure

HERE = Path(__file__).absolute().parent
DEMO = HERE.parent / "assets" / "attention.onnx"
PROVIDERS = ["wgpu", "ort:webgpu", "ort:cuda"]
TWO_DIFFS = """
import sys, time, gpuonnx
model, inputs, provider = sys.argv[1:]
session, seconds = gpuonnx.Session(model, provider), []
for _ in range(2):
    start = time.perf_counter()
    assert session.diff(inputs).ok
    seconds.append(time.perf_counter() - start)
print(f"{seconds[1] / seconds[0]:.2f} ({seconds[1]:.1f} s)")
"""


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
    return measure(
        [sys.executable, HERE / "timed_cli.py", "diff", model, "--inputs", inputs, "--provider", provider], limit
    )


def polygraphy(model: Path, inputs: Path, on_cuda: bool, limit: float) -> Usage:
    return measure([sys.executable, HERE / "polygraphy_compare.py", model, inputs, *["--cuda"] * on_cuda], limit)


def second_diff(model: Path, inputs: Path, provider: str, limit: float) -> str:
    """Its time as a share of the first on the same Session."""
    usage = measure([sys.executable, "-c", TWO_DIFFS, model, inputs, provider], limit)
    return usage.output.splitlines()[-1] if usage.code == 0 else "none"


def show(label: str, usage: Usage, details: str) -> None:
    end = "stopped at the limit" if usage.code is None else f"exit {usage.code}"
    print(f"{label}: {usage.seconds:.2f} s, {usage.cpu_seconds:.1f} CPU s, {usage.peak_bytes / 1e9:.2f} GB, {end}")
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
    parser.add_argument("--enough", type=float, default=float("inf"), help="stop Polygraphy once its ratios are this")
    parser.add_argument("--deadline", type=float, default=float("inf"), help="seconds for everything")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    end = time.monotonic() + options.deadline

    def left(limit: float) -> float:
        return min(limit, end - time.monotonic())

    rows, speedups = [], defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = Path(scratch, "inputs.npz")
        # Once on a tiny model, so that both tools find their bytecode and libraries cached.
        measure([sys.executable, HERE / "timed_cli.py", "diff", DEMO], left(options.limit))
        measure([sys.executable, HERE / "polygraphy_compare.py", "--help"], left(options.limit))
        for case in options.cases:
            if left(1) < 1:
                break
            model, feeds = options.folder / CASES[case][0], CASES[case][1]
            np.savez(inputs, **feeds)
            first, own = {}, {}
            for provider in options.providers:  # twice: the first fills the driver's shader cache, for Polygraphy too
                for runs in (first, own):
                    runs[provider] = ours(model, inputs, provider, left(options.limit))
                    show(f"{case} {provider}", runs[provider], essence(runs[provider].output))
            for on_cuda, same_peer in groupby(options.providers, lambda provider: provider == "ort:cuda"):
                providers = list(same_peer)
                enough = options.enough * max(own[provider].seconds for provider in providers)
                peer = polygraphy(model, inputs, on_cuda, left(min(options.peer_limit, enough)))
                show(f"{case} Polygraphy", peer, progress(peer))
                for provider in providers:
                    cells = [
                        f"{usage.seconds:.1f} s, {usage.peak_bytes / 1e9:.1f} GB" for usage in (peer, own[provider])
                    ]
                    cells += [f"{ratio(peer, own[provider])} ({ratio(peer, first[provider])})"]
                    cells += [second_diff(model, inputs, provider, left(options.limit))]
                    rows.append(f"| {case} | {provider} | {' | '.join(cells)} |")
                    speedups[provider].append(
                        peer.seconds / own[provider].seconds if "none" not in cells[2] else math.nan
                    )
    print("\n| case | provider | Polygraphy | gpuonnx | speed-up (first run) | second diff |", *rows, sep="\n")
    for provider, values in speedups.items():
        print(f"geometric mean on {provider}: {math.prod(values) ** (1 / len(values)):.1f}")


if __name__ == "__main__":
    main()
