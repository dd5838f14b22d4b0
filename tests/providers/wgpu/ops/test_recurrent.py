"""RNN, GRU and LSTM."""

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuonnx
from tests.support.graphs import agrees, one_node, rand, refusal
from tests.support.strategies import FLOATS, tensors

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@st.composite
def nodes(draw, dtype=np.float32, least=0, special=False):
    kind = draw(st.sampled_from(list(GATES)))
    direction = draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    steps, batch, features, hidden = (draw(st.sampled_from([3, 1, 2, least])) for _ in range(4))
    ways, hidden = 1 + (direction == "bidirectional"), hidden + 1
    width, layout = GATES[kind] * hidden, draw(st.integers(0, 1 - least))
    state = (batch, ways, hidden) if layout else (ways, batch, hidden)
    lengths = st.lists(st.integers(0, steps), min_size=batch, max_size=batch).map(np.int32)
    inputs = [
        draw(tensors((batch, steps, features) if layout else (steps, batch, features), dtype, special)),
        draw(tensors((ways, width, features), dtype)) / 2,
        draw(tensors((ways, width, hidden), dtype)) / 4,
        *(draw(st.none() | given) for given in [tensors((ways, 2 * width), dtype), lengths, tensors(state, dtype)]),
    ]
    options = {"direction": direction, "hidden_size": hidden, "layout": layout, "outputs": 2}
    options["clip"] = draw(st.sampled_from([None, 0.75]))
    if kind == "LSTM":
        inputs += [draw(st.none() | tensors(shape, dtype)) for shape in (state, (ways, 3 * hidden))]
        options |= {"input_forget": draw(st.integers(0, 1)), "outputs": 3}
    if kind == "GRU":
        options["linear_before_reset"] = draw(st.integers(0, 1))
    return kind, inputs, options


@given(st.data(), st.sampled_from(FLOATS), st.booleans())
def test_cells(data, dtype, special):
    kind, inputs, options = data.draw(nodes(dtype, special=special))
    agrees(kind, *inputs, **options)


def assert_equals_onnxruntime(kind, inputs, options):
    model, feeds = one_node(kind, *inputs, **options)
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for provider in ("wgpu", "cpu"):
        for got, want in zip(gpuonnx.Session(model, provider).run(None, feeds), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@given(nodes(least=1))
def test_both_providers_read_the_attributes_as_onnxruntime_does(node):
    assert_equals_onnxruntime(*node)


@pytest.mark.parametrize(
    "activations",
    [
        ["HardSigmoid", "Softsign", "ScaledTanh", "Sigmoid", "Elu", "LeakyRelu"],
        ["Sigmoid", "Affine", "Softplus", "Tanh", "ThresholdedRelu", "Relu"],
    ],
)
def test_activations_take_their_coefficients_in_turn(activations):
    inputs = [rand(0, 4, 2, 3), rand(1, 2, 20, 3), rand(2, 2, 20, 5, scale=0.2)]
    coefficients = {"activation_alpha": [0.3, 0.6, 0.9], "activation_beta": [0.4, 0.8]}
    options = {"direction": "bidirectional", "hidden_size": 5, "activations": activations, **coefficients}
    agrees("LSTM", *inputs, **options)
    assert_equals_onnxruntime("LSTM", inputs, options)


def test_thresholded_relu_defaults_to_one():
    x, w = np.float32([0.5, 2]).reshape(1, 2, 1), np.ones((1, 1, 1), np.float32)
    assert agrees("RNN", x, w, w, activations=["ThresholdedRelu"]).ravel().tolist() == [0, 2]


@pytest.mark.parametrize("kind", GATES)
def test_a_long_sequence_is_not_blamed(kind):
    width = GATES[kind] * 64
    weights = rand(1, 2, width, 32, scale=0.2), rand(2, 2, width, 64, scale=0.08)
    agrees(kind, rand(0, 300, 1, 32), *weights, direction="bidirectional", hidden_size=64, outputs=2)


@pytest.mark.parametrize(
    ("lengths", "attributes", "message"),
    [
        ([3], {}, "must be in [0, 2]"),
        ([2], {"direction": "bidirectional"}, "W has shape [1, 1, 1], but must have [2, 1, 1]"),
        ([2], {"direction": "up"}, "direction is 'up'"),
        ([2], {"activations": ["Swish"]}, "activations names 'Swish'"),
    ],
)
def test_invalid_nodes_are_explained(lengths, attributes, message):
    w = rand(1, 1, 1, 1)
    assert message in refusal("RNN", rand(0, 2, 1, 1), w, w, None, np.int32(lengths), **attributes)
