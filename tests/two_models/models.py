"""Small float models, and what onnxruntime's own tools make of them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from onnxruntime import quantization

from tests.support.graphs import model_of, op, rand

SAMPLES = [{"x": rand(seed, 8, 32)} for seed in range(100, 103)]
IMAGES = [{"x": rand(seed, 1, 4, 8, 8)} for seed in range(100, 103)]


def with_outlier(weight):
    """One large weight makes a per-tensor scale coarse for all the others."""
    weight = weight.copy()
    weight.flat[0] = -120 * weight.std()
    return weight


def mlp(kind="MatMul", outlier=None, depth=4):
    """The products are called <kind>_h0, <kind>_h1, ..."""
    nodes, weights, last = [], {}, "x"
    for at in range(depth):
        weight = rand(at, 32, 32, scale=0.25)
        weights |= {f"w{at}": with_outlier(weight) if at == outlier else weight, f"b{at}": rand(50 + at, 32, scale=0.3)}
        if kind == "Gemm":
            nodes += [op("Gemm", f"{last} w{at} b{at}", f"h{at}"), op("Tanh", f"h{at}", f"a{at}")]
        else:
            nodes += [op("MatMul", f"{last} w{at}", f"h{at}"), op("Add", f"h{at} b{at}", f"s{at}")]
            nodes.append(op("Tanh", f"s{at}", f"a{at}"))
        last = f"a{at}"
    return typed(model_of([*nodes, op("Add", f"{last} x", "y")], SAMPLES[0], weights, opset=17))


def convnet(outlier=None):
    nodes, weights, last = [], {}, "x"
    for at in range(4):
        weight = rand(at, 4, 4, 3, 3, scale=0.25)
        weights |= {f"w{at}": with_outlier(weight) if at == outlier else weight, f"b{at}": rand(50 + at, 4, scale=0.3)}
        nodes += [op("Conv", f"{last} w{at} b{at}", f"h{at}", pads=[1] * 4), op("Relu", f"h{at}", f"a{at}")]
        last = f"a{at}"
    return typed(model_of([*nodes, op("Transpose", last, "y", perm=[0, 2, 3, 1])], IMAGES[0], weights, opset=17))


def typed(model):
    return onnx.shape_inference.infer_shapes(model)


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantized(model, how, folder, samples=SAMPLES, **options):
    onnx.save(model, source := folder / "float.onnx")
    if how == "dynamic":
        quantization.quantize_dynamic(
            source, folder / "int8.onnx", weight_type=quantization.QuantType.QUInt8, **options
        )
    else:
        # Unsigned weights, since products of unsigned and signed bytes can saturate on some CPUs.
        types = dict.fromkeys(["weight_type", "activation_type"], quantization.QuantType.QUInt8)
        form = quantization.QuantFormat[how]
        quantization.quantize_static(source, folder / "int8.onnx", Reader(samples), form, **types, **options)
    return onnx.load(folder / "int8.onnx")


def outputs_of(model, samples):
    """The first output of each sample, from onnxruntime under its default settings."""
    session = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return [session.run(None, feeds)[0].astype(np.float64) for feeds in samples]


def lowest_cosine(model, other, samples):
    pairs = zip(outputs_of(model, samples), outputs_of(other, samples), strict=True)
    return min(np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in pairs)


def changed(model, **functions):
    """A copy in which each named weight has gone through its function."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        if function := functions.get(tensor.name):
            value = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(np.asarray(function(value), value.dtype), tensor.name))
    return copy


def renamed(model, rename=None):
    """A copy without node names or metadata. Its tensors are numbered, or get the names that `rename` gives them."""
    copy = changed(model)
    graph = copy.graph
    made = [name for node in graph.node for name in node.output if name]
    names = {name: rename.get(name, name) if rename else f"t{at}" for at, name in enumerate(made)}
    for node in graph.node:
        node.name = node.doc_string = ""
        del node.metadata_props[:]
        node.input[:], node.output[:] = ([names.get(name, name) for name in each] for each in (node.input, node.output))
    for output in graph.output:
        output.name = names[output.name]
    del graph.value_info[:]
    return copy


def blamed(report):
    return [finding.node for finding in report.culprits]
