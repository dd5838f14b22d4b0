"""Small runs with something wrong in them."""

import numpy as np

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
