"""Nodes that stretch the specification, yet run on onnxruntime. Real models hold them, and must not be blamed."""

import numpy as np
import onnxruntime
import pytest

from tests.support.graphs import agrees, ints, one_node, rand

STEP = np.int64(4)
LIBERTIES = {
    "signal without its last axis": ("STFT", [rand(0, 2, 16), STEP, rand(1, 8)], {}),
    "vectors for scalars": ("STFT", [rand(0, 2, 16, 1), ints(4), None, ints(8)], {}),
    "window as a column": ("STFT", [rand(0, 2, 16, 1), STEP, rand(1, 8, 1)], {}),
    "one side of complex frames": ("STFT", [rand(0, 2, 16, 2), STEP, rand(1, 8)], {}),
    "one side of a complex signal": ("DFT", [rand(0, 2, 8, 2)], {"onesided": 1}),
    "vector as a row": ("Gemm", [rand(0, 3), rand(1, 3, 2)], {}),
    "vector as a column": ("Gemm", [rand(0, 3), rand(1, 1, 2)], {"transA": 1}),
    "negative class": ("NegativeLogLikelihoodLoss", [rand(0, 2, 3), ints(-1, 1)], {}),
    "negative clip": ("RNN", [rand(0, 2, 1, 3), rand(1, 1, 1, 3), rand(2, 1, 1, 1)], {"hidden_size": 1, "clip": -1.0}),
    "head counts at rank 4": (
        "Attention",
        [rand(0, 1, 2, 3, 4)] * 3,
        {"q_num_heads": 2, "kv_num_heads": 2, "opset": 23},
    ),
}


@pytest.mark.parametrize("name", LIBERTIES)
def test_it_gives_onnxruntimes_result(name):
    kind, inputs, options = LIBERTIES[name]
    model, feeds = one_node(kind, *inputs, **options)
    for given in model.graph.input:  # as with dynamic shapes, which ONNX's inference cannot object to
        given.type.tensor_type.ClearField("shape")
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(agrees(kind, *inputs, **options), want, atol=1e-4, strict=True)
