"""The files of format 1 that every release must open, and how they were made. They are never made again."""

import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import parser

import gpuonnx

DIFF, TRACE = (Path(__file__).with_name(f"format_1_{kind}.gpuonnx") for kind in ("diff", "trace"))

MODEL = """
<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3]>
tour (float[rows, 3] x, bool go, string[2] words, bfloat16[2] half) => (float[rows, 3] y, float[] bad, float16[] huge)
<float[3] gain = {1, 2, 3}> {
    [shift] shift = Constant<value = float {0.5}>()
    [scale] scaled = Mul(x, gain)
    [call] flipped = local.Flip(scaled)
    [choose] y = If(go) <
        then_branch = t () => (float[rows, 3] out) { [add] out = Add(flipped, shift) },
        else_branch = e () => (float[rows, 3] out) { [sub] out = Sub(flipped, shift) }>
    [narrow] huge = Cast<to = 10>(x)
    [invalid] never = Softmax<axis = 7>(x)
    [after] bad = Neg(never)
    [draw] noise = RandomUniformLike(x)
    [list] pair = SequenceConstruct(x, scaled)
    [zip] maps = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(x)
}
<domain: "local", opset_import: ["": 21]>
Flip (p) => (q) { [neg] q = Neg(p) }
"""
REST = {"words": np.array(["né", ""], object), "half": np.array([1.5, -2], ml_dtypes.bfloat16)}
SAMPLES = {
    "small": {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "go": np.array(True), **REST},
    7: {"x": np.float32([[1e5, 0, -1]]), "go": np.array(False), **REST},
}


def make():
    session = gpuonnx.Session(parser.parse_model(MODEL))
    diff = session.diff(samples=SAMPLES, patch={"scaled": lambda value: value + np.float32([0, 0, 1])})
    with warnings.catch_warnings(action="ignore"):
        trace = session.trace(SAMPLES["small"], until="after")
    for result, path in ((diff, DIFF), (trace, TRACE)):
        for each in getattr(result, "samples", {"": result}).values():
            for entry in [*each.environment["libraries"], *each.environment["onnxruntime"]["builds"]]:
                entry.update({key: Path(entry[key]).name for key in ("path", "folder") if key in entry})
        result.save(path)
