"""Small runs with something wrong in them."""

import numpy as np
from onnx import TensorProto, helper, parser

import gpuonnx
from tests.support.graphs import model_of, one_node, op, rand

HOSTILE = ["<img src=x onerror=window.broken=1>", "</script><script>window.broken=1</script>", "$\\frac$ 节点"]


def patched(x, change):
    """The diff of an Identity whose output `change` has made wrong."""
    model, feeds = one_node("Identity", x)
    return gpuonnx.Session(model).diff(feeds, patch={"y": change})


def setting(index, value):
    def change(y):
        y[index] = value
        return y

    return change


def hostile_session():
    """Three nodes, which like their outputs are named in markup. Returns the session, its feeds and a patch."""
    nodes = [op("Neg", "x", "y") for _ in HOSTILE]
    for node, source, name in zip(nodes, ["x", *HOSTILE], HOSTILE, strict=False):
        node.name, node.input[0], node.output[0] = name, source, name
    feeds = {"x": rand(0, 4, 4)}
    model = model_of(nodes, feeds)
    model.graph.output[0].name = HOSTILE[-1]
    return gpuonnx.Session(model), feeds, dict.fromkeys(HOSTILE, lambda y: y + np.float32(1))


def looping_session():
    """A Loop that doubles x four times, and a Neg after it. Returns the session and its feeds."""
    declared = helper.make_tensor_value_info
    keep, state = declared("keep", TensorProto.BOOL, []), declared("v", TensorProto.FLOAT, [1])
    outputs = [keep, declared("doubled", TensorProto.FLOAT, [1])]
    body = helper.make_graph(
        [op("Add", "v v", "doubled")], "body", [declared("i", TensorProto.INT64, []), keep, state], outputs
    )
    feeds = {"x": np.ones(1, np.float32)}
    nodes = [op("Loop", "n - x", "y", body=body), op("Neg", "y", "z")]
    return gpuonnx.Session(model_of(nodes, feeds, {"n": np.int64(4)}, outputs="z")), feeds


FUSED = ["average", "center", "square", "spread", "pad", "root", "divide", "scale", "shift"]
_SENSORS = """
<ir_version: 8, opset_import: ["": 13]>
sensors (float[16, 8] readings) => (float[16, 8] alarms)
<float two = {2}, float eps = {1e-5},
 float[8] gain = {1, 2, 1, 2, 1, 2, 1, 2}, float[8] bias = {0, 0, 0, 0, 1, 1, 1, 1}> {
    [average] mean = ReduceMean<axes = [-1]>(readings)
    [center] centered = Sub(readings, mean)
    [square] squared = Pow(centered, two)
    [spread] variance = ReduceMean<axes = [-1]>(squared)
    [pad] padded = Add(variance, eps)
    [root] deviation = Sqrt(padded)
    [divide] unit = Div(centered, deviation)
    [scale] scaled = Mul(unit, gain)
    [shift] normalized = Add(scaled, bias)
    [decide] alarms = Sigmoid(normalized)
}"""


def sensors(mean=1000):
    """A model and its feeds. With a large mean, ONNX Runtime's WebGPU provider gets the FUSED nodes wrong."""
    readings = np.random.default_rng(0).normal(mean, 1, (16, 8)).astype(np.float32)
    return parser.parse_model(_SENSORS), {"readings": readings}


def large_fault():
    """The diff of three nodes, of which the second is wrong in a slice that is too large to show whole."""
    feeds = {"x": rand(0, 300, 300)}
    model = model_of([op("Neg", "x", "a"), op("Abs", "a", "b"), op("Neg", "b", "y")], feeds)
    return gpuonnx.Session(model).diff(feeds, patch={"b": setting((200, 17), 9)})
