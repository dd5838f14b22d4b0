"""Generated inputs that depend on each other, or that decide how much work a run is."""

import numpy as np
import pytest
from onnx import parser

import gpuonnx
from tests.support.graphs import ints, model_of, op, rand

FLOAT, INT, INT32 = rand(0, 1), ints(0), np.int32([0])


def model_with(nodes, inputs, weights=None, **options):
    """`inputs` maps each name to an array of its dtype and its declared shape."""
    feeds, dims = ({name: pair[at] for name, pair in inputs.items()} for at in (0, 1))
    return model_of(nodes, feeds, weights, dims=dims, **options)


def grouped_attention(past="p", rotary_rows=None, present=None):
    """Its names say nothing, so only the operator tells what the inputs are."""
    inputs = {"a": (FLOAT, ["batch", "s", 64]), "b": (FLOAT, ["batch", None, 32]), "c": (FLOAT, ["batch", None, 32])}
    inputs |= dict.fromkeys("de" if past else "", (FLOAT, ["batch", 2, past, 16]))
    inputs |= {"f": (INT32, ["batch"]), "g": (INT32, [])}
    tables = {name: rand(1, rotary_rows, 8) for name in ("cos", "sin") if rotary_rows}
    reads = f"a b c {'d e' if past else '- -'} f g {' '.join(tables)}"
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(bool(tables))}
    model = model_with(
        [op("GroupQueryAttention", reads, "y k v", domain="com.microsoft", **attributes)],
        inputs,
        tables,
        outputs="y k v",
    )
    if present:
        model.graph.output[1].CopyFrom(model.graph.input[3])
        model.graph.output[1].name = "k"
    return model


@pytest.mark.parametrize(
    ("model", "dims", "new", "cache", "total"),
    [
        ({}, {}, 16, 16, 32),
        ({}, {"s": 24}, 24, 16, 40),
        ({}, {"s": 1, "p": 40}, 1, 40, 41),
        ({}, {"batch": 3}, 1, 16, 17),
        ({}, {"batch": 3, "s": 5}, 5, 0, 5),
        ({"past": None}, {}, 16, None, 16),
        ({"past": 7}, {}, 16, 7, 23),
        ({"past": 64, "present": True}, {}, 16, 64, 64),
        ({"past": "max_length"}, {"s": 4}, 4, 20, 20),
        ({"rotary_rows": 20}, {}, 16, 4, 20),
    ],
)
def test_a_healthy_grouped_attention_passes(webgpu, model, dims, new, cache, total):
    with webgpu(grouped_attention(**model)) as session:
        diff = session.diff(dims=dims)
    feeds = diff.trace.feeds
    assert [feeds[name].shape[1] for name in "abc"] == [new] * 3
    assert cache is None or feeds["d"].shape[2] == cache
    assert (set(feeds["f"]), feeds["g"]) == ({total - 1}, total)
    assert diff.ok, diff


def decoder(total):
    """Fails unless the mask is as long as the past and the new tokens together."""
    inputs = dict.fromkeys(["input_ids", "position_ids"], (INT, ["batch_size", "sequence_length"]))
    inputs["attention_mask"] = FLOAT, ["batch_size", total]
    inputs["past_key_values.0.key"] = FLOAT, ["batch_size", "past_sequence_length", 4]
    inputs["encoder_attention_mask"] = FLOAT, ["batch_size", "encoder_sequence_length"]
    nodes = [op("Gather", "table input_ids", "words"), op("Gather", "table position_ids", "places")]
    nodes += [op("Add", "words places", "new"), op("Concat", "past_key_values.0.key new", "keys", axis=1)]
    nodes += [op("Einsum", "keys attention_mask", "y", equation="btd,bt->bd")]
    return gpuonnx.Session(model_with(nodes, inputs, {"table": rand(0, 99, 4)}), "cpu")


@pytest.mark.parametrize(
    ("label", "dims", "new", "past"),
    [
        ("total_sequence_length", {}, 16, 16),
        ("total_sequence_length", {"sequence_length": 32}, 32, 16),
        ("total_sequence_length", {"total_sequence_length": 20}, 16, 4),
        ("total_sequence_length", {"total_sequence_length": 20, "past_sequence_length": 17}, 3, 17),
        ("past_sequence_length + sequence_length", {"past_sequence_length": 0}, 16, 0),
        ("past_sequence_length + 1", {}, 1, 16),
        ("past_sequence_length + 1", {"sequence_length": 32}, 32, 16),
        ("sequence_length", {}, 16, 0),
        ("sequence_length", {"sequence_length": 2, "past_sequence_length": 5}, 2, 5),
        ("past_sequence_length", {"past_sequence_length": 5}, 16, 5),
        (None, {"sequence_length": 3}, 3, 16),
    ],
)
def test_the_mask_covers_past_and_new_and_positions_follow_the_past(label, dims, new, past):
    trace = decoder(label).trace(dims=dims)
    assert not trace.errors
    assert trace["attention_mask"].tolist() == [[1] * (past + new)]
    assert trace["position_ids"].tolist() == [list(range(past, past + new))]
    assert trace["encoder_attention_mask"].tolist() == [[1] * 12 + [0] * 4]


def test_a_shape_sets_a_length_too_and_a_contradiction_is_named():
    session = decoder("total")
    assert session.trace(shapes={"input_ids": [2, 5]})["attention_mask"].shape == (2, 21)
    with pytest.raises(gpuonnx.InputError, match="A total length of 4 does not fit 8 new tokens"):
        session.trace(dims={"total": 4, "sequence_length": 8})


MERGED = """<ir_version: 10, opset_import: ["": 21]>
g (float[1, n, 4] inputs_embeds, float[1, past, 4] past_key, float[1, total] attention_mask, bool[1] use_cache_branch)
    => (float[1, 1, 4] y) {
    y = If(use_cache_branch) <
        then_branch = t () => (a) { keys = Concat<axis = 1>(past_key, inputs_embeds) a = MatMul(attention_mask, keys) },
        else_branch = e () => (b) { b = MatMul(attention_mask, inputs_embeds) }>
}"""


@pytest.mark.parametrize("seed", range(3))
def test_both_branches_of_a_merged_decoder_get_inputs_that_suit_them(seed):
    diff = gpuonnx.Session(parser.parse_model(MERGED)).diff(seed=seed)
    assert diff.ok, diff
    assert [each.trace["attention_mask"].shape[1] for each in diff.samples.values()] == [32, 16]


def speaking(gain):
    """As in a speech model, a style gives the number of frames."""
    nodes = [op("Abs", "style", "sizes"), op("ReduceSum", "sizes", "sum", keepdims=0), op("Mul", "sum gain", "frames")]
    nodes += [op("Range", "zero frames one", "time"), op("Mul", "time noise", "y")]
    weights = {"gain": np.float32(gain), "zero": np.float32(0), "one": np.float32(1)}
    return gpuonnx.Session(model_with(nodes, {"style": (FLOAT, [256]), "noise": (FLOAT, [100, 1])}, weights))


@pytest.mark.parametrize(("gain", "scale"), [(0.1, 1), (2, 0.1), (1000, 0.01)])
def test_an_input_that_makes_tensors_large_is_scaled_down(gain, scale):
    diff = speaking(gain).diff()
    assert diff.ok, diff
    assert diff.trace["style"].std() == pytest.approx(scale, rel=0.2)
    assert diff.trace["noise"].std() == pytest.approx(1, rel=0.2)
    assert len(diff.trace["time"]) == pytest.approx(205 * gain * scale, rel=0.2)


def test_given_inputs_are_never_scaled():
    assert len(speaking(2).trace({"style": np.ones(256, np.float32), "noise": rand(0, 100, 1)})["time"]) == 512
