"""Makes the quantized and fused models of the verdict benchmark, with onnxruntime's own tools.

python -m benchmarks.convert_models FOLDER [NAME ...]. smollm2-int4 needs onnxruntime-genai, torch and transformers.
"""

import argparse
import subprocess
import sys
from functools import partial
from pathlib import Path

from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence


def minilm_qdq(path: Path) -> None:
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    class Sentences(CalibrationDataReader):
        samples = iter([padded_sentence(16, 12), padded_sentence(32, 32)])

        def get_next(self):
            return next(self.samples, None)

    quantize_static(downloaded("minilm"), path, Sentences(), op_types_to_quantize=["MatMul"])


def minilm_fused(path: Path, float16: bool) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(downloaded("minilm"), "bert", num_heads=12, hidden_size=384, opt_level=0)
    if float16:
        model.convert_float_to_float16()
    model.save_model_to_file(str(path))


def smollm2(path: Path) -> None:
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    options = ["-p", "int4", "-e", "webgpu", "--extra_options", "hf_token=false", f"filename={path.name}"]
    subprocess.run([*builder, "-o", path.parent, "-c", path.parent / "cache", *options], check=True)


MAKERS = {
    "minilm-qdq": minilm_qdq,
    "minilm-fused": partial(minilm_fused, float16=False),
    "minilm-fused-float16": partial(minilm_fused, float16=True),
    "smollm2-int4": smollm2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MAKERS), help=", ".join(MAKERS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        MAKERS[name](options.folder / f"{name}.onnx")


if __name__ == "__main__":
    main()
