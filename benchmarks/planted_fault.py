"""The CPU time that it takes to name a Softmax of MiniLM that is 1% off, beside Polygraphy's compare and reduce.

python benchmarks/planted_fault.py MINILM.onnx

Needs polygraphy, onnx-graphsurgeon and onnxruntime-ep-webgpu.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from processes import Usage, measure

COMPARE = [sys.executable, Path(__file__).absolute().with_name("polygraphy_compare.py")]
POLYGRAPHY = [sys.executable, "-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
DIFF = """
import sys, numpy, gpuonnx
model, inputs, provider, tensor, factor = sys.argv[1:]
diff = gpuonnx.Session(model, provider).diff(dict(numpy.load(inputs)), patch={tensor: lambda x: x * float(factor)})
print(*(finding.node for finding in diff.culprits))
"""
FACTOR, LENGTH, LIMIT = 1.01, 32, 7200


def checked(command: list, folder: Path, code: int = 0) -> Usage:
    usage = measure(command, LIMIT, folder)
    if usage.code != code:
        sys.exit(f"{command} ended with {usage.code}:\n{usage.output[-3000:]}")
    return usage


def polygraphy(model: Path, feeds: dict, tensor: str, folder: Path) -> float:
    """The steps that Polygraphy's guide to `debug reduce` gives."""
    shapes = [f"{name}:[1,{LENGTH}]" for name in feeds]
    fault = ["--fault", tensor, FACTOR]
    fold = ["surgeon", "sanitize", model, "-o", "folded.onnx", "--fold-constants", "--override-input-shapes", *shapes]
    check = [*COMPARE, "polygraphy_debug.onnx", "layers.npz", "--outputs-only", *fault]
    reduce = ["debug", "reduce", "folded.onnx", "-o", "reduced.onnx", "--load-inputs", "layers.json", "--check", *check]
    total = 0.0
    for label, command, code in [
        ("fold", [*POLYGRAPHY, *fold], 0),
        ("compare", [*COMPARE, "folded.onnx", "inputs.npz", *fault, "--save-layers", "layers"], 1),
        ("reduce", [*POLYGRAPHY, *reduce], 0),
    ]:
        usage = checked(command, folder, code)
        total += usage.cpu_seconds
        counts = f"{usage.output.count('FAILED | Output:')} flagged, {usage.output.count('RUNNING | Iteration')} checks"
        print(f"Polygraphy {label}: {usage.cpu_seconds:.1f} CPU s, {counts}", flush=True)
    print("Polygraphy leaves", [node.name for node in onnx.load(folder / "reduced.onnx").graph.node], flush=True)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model.absolute()
    softmaxes = [node for node in onnx.load(model).graph.node if node.op_type == "Softmax"]
    node = softmaxes[len(softmaxes) // 2]
    ids = np.random.default_rng(0).integers(1000, 20000, (1, LENGTH))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    with tempfile.TemporaryDirectory() as scratch:
        folder, own = Path(scratch), {}
        np.savez(folder / "inputs.npz", **feeds)
        # Each tool's second run counts, so that neither compiles bytecode or shaders for the other.
        for provider in ("wgpu", "ort:webgpu") * 2:
            usage = checked([sys.executable, "-c", DIFF, model, "inputs.npz", provider, node.output[0], FACTOR], folder)
            assert usage.output.splitlines()[-1] == node.name, usage.output
            own[provider] = usage.cpu_seconds
            print(f"gpuonnx on {provider} names {node.name}: {usage.cpu_seconds:.1f} CPU s", flush=True)
        _, peer = (polygraphy(model, feeds, node.output[0], folder) for _ in range(2))
    for provider, seconds in own.items():
        print(f"Polygraphy takes {peer / seconds:.1f} times the CPU time of gpuonnx on {provider}")


if __name__ == "__main__":
    main()
