"""Compares real PyTorch models with their exports, unchanged and with one normalization's eps changed.

python -m benchmarks.faithful_exports FOLDER [NAME ...]. Needs torch, transformers and onnxscript.
"""

import argparse
import time
from pathlib import Path

import torch

import gpuonnx
from benchmarks.export_models import MODELS, torch_model


def check(name: str, dynamo: bool, folder: Path) -> None:
    model, inputs = torch_model(name, random_weights=False), tuple(MODELS[name][-1].values())
    path = folder / f"{name}-{'dynamo' if dynamo else 'torchscript'}.onnx"
    program = torch.onnx.export(model, inputs, path, dynamo=dynamo, verbose=False)
    start = time.process_time()
    report = gpuonnx.compare_models(model, path, [inputs])
    seconds = time.process_time() - start
    cells = [path.stem, f"{len(report.layers)} layers", f"ok={report.ok}", f"{seconds:.1f} CPU s"]
    cells.append(f"lowest own SQNR {report.layers.own_sqnr.min():.0f} dB")
    if dynamo:
        cells.append(f"as an ExportedProgram ok={gpuonnx.compare_models(program.exported_program, path, [inputs]).ok}")
    norms = [(path, module) for path, module in model.named_modules() if hasattr(module, "eps")]
    changed, module = norms[len(norms) // 2]
    module.eps = 1e-3
    blamed = [finding.module for finding in gpuonnx.compare_models(model, path, [inputs]).culprits]
    print(", ".join([*cells, f"eps: {'exactly that module' if blamed == [changed] else blamed}"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["resnet-50", "bert-base", "distilgpt2"], help=", ".join(MODELS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        for dynamo in (False, True):
            check(name, dynamo, options.folder)


if __name__ == "__main__":
    main()
