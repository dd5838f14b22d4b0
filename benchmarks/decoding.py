"""Measures `Session.decode`: the time of a step, the peak of host memory, and how often a planted fault is found.

    python benchmarks/decoding.py speed --size 135m --provider wgpu    # SmolLM2-135M's shape; or --model FILE
    python benchmarks/decoding.py speed --size 7b --prompt 32 --tokens 16
    python benchmarks/decoding.py faults --size 135m --trials 20       # each begins at some cache length

Either takes --quick, and `speed` --workers.
Without --model, the model is a random 4-bit Llama, which is written to --folder once.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from processes import measure
from random_llama import SIZES, parse_size, write_llama

import gpuonnx
from gpuonnx.text import size_text

OP_TYPES = ("MatMulNBits", "GroupQueryAttention", "SkipSimplifiedLayerNormalization", "Mul", "Sigmoid")


def scaled(x: np.ndarray) -> None:
    x *= 1.25


def lost_tail(x: np.ndarray) -> None:
    x[..., -x.shape[-1] // 8 :] = 0


def shifted(x: np.ndarray) -> None:
    x[...] = np.roll(x, 1, -1)


def one_element(x: np.ndarray) -> None:
    x.flat[np.abs(x).argmax()] *= -1


def one_nan(x: np.ndarray) -> None:
    x.flat[-1] = np.nan


def stale_entry(cache: np.ndarray) -> None:
    cache[:, :, -1] = cache[:, :, -2]


def lost_first_entry(cache: np.ndarray) -> None:
    cache[:, :, 0] = 0


FAULTS = (scaled, lost_tail, shifted, one_element, one_nan, stale_entry, lost_first_entry)
CACHE_FAULTS = (stale_entry, lost_first_entry)


def model_path(options: argparse.Namespace) -> Path:
    if options.model:
        return options.model
    path = options.folder / f"llama-{options.size}" / "model.onnx"
    if not path.exists():
        started = time.perf_counter()
        write_llama(path.parent, parse_size(options.size))
        print(f"Wrote {path} in {time.perf_counter() - started:.0f} s.")
    return path


def open_session(options: argparse.Namespace) -> gpuonnx.Session:
    session = gpuonnx.Session(model_path(options), options.provider, adapter=options.adapter, progress=False)
    print(session)
    return session


def prompt_of(options: argparse.Namespace, random: np.random.Generator) -> np.ndarray:
    return random.integers(3, 200, (1, options.prompt))


def timed_run(options: argparse.Namespace) -> None:
    """Runs in a process of its own, so that its memory can be measured."""
    prompt, starts = prompt_of(options, np.random.default_rng(options.seed)), []

    def mask(step: int, input_ids: np.ndarray) -> np.ndarray:
        starts.append(time.perf_counter())
        return np.ones((1, options.prompt + step), np.int64)

    with open_session(options) as session:
        feeds = {"attention_mask": mask}
        diff = session.decode(prompt, options.tokens, feeds, quick=options.quick, workers=options.workers)
        first, *later = np.diff([*starts, time.perf_counter()])
    print(diff)
    print(f"\nThe prompt of {options.prompt} tokens took {first:.2f} s.")
    if later:
        # The last also waits for the verdicts that workers still owe, so the mean counts all the work.
        print(
            f"A later step took {statistics.mean(later):.3f} s (mean), and {statistics.median(later):.3f} s (median)."
        )
        print("Each:", *(f"{seconds:.2f}" for seconds in later))
    print(f"Coverage {diff.coverage:.1%}, ok: {diff.ok}.")


def speed(options: argparse.Namespace) -> int:
    model_path(options)
    usage = measure([sys.executable, __file__, *sys.argv[1:], "--child"], options.limit)
    print(usage.output, end="")
    ending = "Stopped at the limit" if usage.code is None else f"Exit status {usage.code}"
    print(f"{ending} after {usage.seconds:.1f} s, with {usage.cpu_seconds:.0f} CPU s.")
    print(f"Peak resident memory of all processes, mapped weights included: {size_text(usage.peak_bytes)}.")
    return int(usage.code != 0)


def from_step(first: int, fault):
    """A patch is called once for each step."""
    steps = itertools.count()

    def patch(x: np.ndarray) -> np.ndarray:
        if next(steps) >= first:
            fault(x)
        return x

    return patch


def faults(options: argparse.Namespace) -> int:
    """Exact means that the first culprit is at the planted step, and that no other node is ever blamed."""
    random, exact = np.random.default_rng(options.seed), Counter()
    nodes = [n for n in onnx.load(model_path(options), load_external_data=False).graph.node if n.op_type in OP_TYPES]
    with open_session(options) as session:
        healthy = session.decode(prompt_of(options, random), options.tokens, quick=options.quick)
        print(f"Without a fault: {len(healthy.culprits)} culprits, coverage {healthy.coverage:.1%}.")
        for fault in itertools.islice(itertools.cycle(FAULTS), options.trials):
            kind = "GroupQueryAttention" if fault in CACHE_FAULTS else random.choice(OP_TYPES)
            suited = [node for node in nodes if node.op_type == kind]
            node = suited[random.integers(len(suited))]
            tensor = node.output[random.integers(1, 3) if fault in CACHE_FAULTS else 0]
            step = int(random.integers(1, options.tokens))
            # Two more steps show whether the damaged cache gets an innocent node blamed.
            tokens, patch = min(step + 3, options.tokens), {tensor: from_step(step, fault)}
            diff = session.decode(prompt_of(options, random), tokens, patch=patch, quick=options.quick)
            first, blamed = min((f.sample for f in diff.culprits), default=None), {f.node for f in diff.culprits}
            exact.update(step=first == step, node=blamed == {node.name}, both=first == step and blamed == {node.name})
            outcome = "exact" if (first, blamed) == (step, {node.name}) else f"MISSED: step {first}, {sorted(blamed)}"
            print(
                f"{fault.__name__} in {tensor} from cache length {options.prompt + step} (step {step}): {outcome}",
                flush=True,
            )
    print(f"Exact, of {options.trials}: the step {exact['step']}, the node {exact['node']}, both {exact['both']}.")
    return int(exact["both"] < options.trials or bool(healthy.culprits))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    option = parser.add_argument
    option("what", choices=["speed", "faults"])
    option("--size", default="135m", help=f"{', '.join(SIZES)}; or layers,hidden,heads,kv_heads,mlp,vocabulary")
    option("--model", type=Path, help="a model from onnxruntime-genai's builder, in place of the random one")
    option("--folder", type=Path, default=Path(tempfile.gettempdir(), "gpuonnx-benchmarks"))
    option("--provider", default="wgpu")
    option("--adapter")
    option("--prompt", type=int, default=32, help="its length in tokens")
    option("--tokens", type=int, default=16)
    option("--quick", action="store_true")
    option("--workers", type=int)
    option("--trials", type=int, default=21)
    option("--seed", type=int, default=0)
    option("--limit", type=float, default=540, help="the seconds after which `speed` gives up")
    option("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        timed_run(options)
        return 0
    return speed(options) if options.what == "speed" else faults(options)


if __name__ == "__main__":
    sys.exit(main())
