"""Damages one layer of a quantized MiniLM at a time, and asks compare_models and qdq_loss_debug for the worst layer.

python -m benchmarks.damaged_layers [--every-damage] [--tokens N]. By default each layer gets one kind of damage.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug

import gpuonnx
from tests.support.hub import downloaded
from tests.support.minilm import padded_sentence

# The initializer that each changes, and how. An int16 weight reaches 7 steps of 4681.
DAMAGES = {
    "4-bit weights": (lambda node: f"{node.input[1]}_quantized", lambda w: np.rint(w / 4681) * 4681),
    "clipped result": (lambda node: f"{node.output[0]}_scale", lambda scale: scale / 16),
}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples: list[dict]) -> None:
        self.samples = iter(samples)

    def get_next(self) -> dict | None:
        return next(self.samples, None)


def damaged(model: onnx.ModelProto, node: onnx.NodeProto, damage: str, path: Path) -> None:
    name, change = DAMAGES[damage]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name(node))
    value = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(value), value.dtype), tensor.name))
    onnx.save(model, path)
    tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def by_gpuonnx(floats: str, path: Path, samples: list[dict]) -> dict[str, str]:
    layers = gpuonnx.compare_models(floats, path, samples, progress=False).layers
    return {"impact": layers.layer.iloc[0], "own_sqnr": layers.layer[layers.own_sqnr.idxmin()]}


def activations(path: str | Path, samples: list[dict], folder: Path) -> dict:
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    qdq_loss_debug.modify_model_output_intermediate_tensors(path, folder / "augmented.onnx")
    return qdq_loss_debug.collect_activations(str(folder / "augmented.onnx"), Reader(samples), options)


def by_peer(floats: str, path: Path, samples: list[dict], right: dict, nodes: list[onnx.NodeProto]) -> dict[str, str]:
    """It ranks tensors. Only the results and weights of the layers in question count, each for its layer."""
    matches = qdq_loss_debug.create_activation_matching(activations(path, samples, path.parent), right)
    errors = qdq_loss_debug.compute_activation_error({node.output[0]: matches[node.output[0]] for node in nodes})
    weights = qdq_loss_debug.compute_weight_error(qdq_loss_debug.create_weight_matching(floats, str(path)))
    scores = {
        "xmodel_err": lambda node: errors[node.output[0]]["xmodel_err"],
        "qdq_err": lambda node: errors[node.output[0]]["qdq_err"],
        "weight error": lambda node: weights[node.input[1]],
        "the lower of the last two": lambda node: min(errors[node.output[0]]["qdq_err"], weights[node.input[1]]),
    }
    return {name: min(nodes, key=score).name for name, score in scores.items()}


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-damage", action="store_true")
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    original = onnx.version_converter.convert_version(onnx.load(downloaded("minilm")), 21)  # for 16-bit QDQ
    original.ir_version, graph, samples = 10, original.graph, [padded_sentence(options.tokens, options.tokens)]
    weights = {tensor.name for tensor in graph.initializer}
    nodes = [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    # The shift gives each kind of layer both damages, since a block has six.
    trials = [
        (node, damage)
        for at, node in enumerate(nodes)
        for turn, damage in enumerate(DAMAGES)
        if options.every_damage or (at + at // 6) % 2 == turn
    ]
    hits: Counter[tuple[str, str]] = Counter()
    seconds: dict[str, list[float]] = {"compare_models": [], "qdq_loss_debug": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(original, floats := str(folder / "float.onnx"))
        # The undamaged model must be healthy. In 8 bits, its own outliers do more harm than most of the damage.
        settings = {"activation_type": quantization.QuantType.QUInt16, "weight_type": quantization.QuantType.QInt16}
        names = [node.name for node in nodes]
        quantization.quantize_static(floats, folder / "qdq.onnx", Reader(samples), nodes_to_quantize=names, **settings)
        model, path = onnx.load(folder / "qdq.onnx"), folder / "damaged.onnx"
        right, once = timed(activations, floats, samples, folder)
        for node, damage in trials:
            damaged(model, node, damage, path)
            ours, own = timed(by_gpuonnx, floats, path, samples)
            theirs, peer = timed(by_peer, floats, path, samples, right, nodes)
            seconds["compare_models"].append(own), seconds["qdq_loss_debug"].append(once + peer)
            for measure, first in (ours | theirs).items():
                hits[measure, damage] += first == node.name
            print(
                f"{node.name}, {damage}: missed by {[m for m, x in (ours | theirs).items() if x != node.name]}",
                flush=True,
            )
    totals = Counter(damage for _, damage in trials)
    for measure in ours | theirs:
        print(f"{measure}:", ", ".join(f"{damage} {hits[measure, damage]} of {totals[damage]}" for damage in DAMAGES))
    for tool, times in seconds.items():
        print(f"{tool}: a median of {statistics.median(times):.1f} CPU s")


if __name__ == "__main__":
    main()
