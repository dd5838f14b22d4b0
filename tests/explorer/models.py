"""Small runs with something wrong in them."""

import numpy as np
from onnx import TensorProto, helper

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
