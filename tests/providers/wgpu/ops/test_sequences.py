"""Sequences of tensors."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import gpuonnx
from tests.support.graphs import assert_passes, blamed, ints, model_of, op, rand

pytestmark = pytest.mark.usefixtures("each_reference")


def diff_of(nodes, feeds, weights=None, outputs="y", **options):
    return gpuonnx.Session(model_of(nodes, feeds, weights, outputs)).diff(feeds, **options)


@pytest.mark.parametrize("position", [None, 0, 1, -1, -2, 2])
def test_positions(position):
    feeds = {name: rand(seed, seed + 1, dtype=np.float16) for seed, name in enumerate("abc")}
    given = "at" if position is not None else ""
    nodes = [
        op("SequenceConstruct", "a b", "two"),
        op("SequenceInsert", f"two c {given}", "three"),
        op("Identity", "three", "same"),
        op("SequenceErase", f"same {given}", "rest"),
        op("SequenceAt", "three at", "picked"),
        op("SequenceLength", "rest", "length"),
        op("ConcatFromSequence", "rest", "y", axis=0),
    ]
    diff = diff_of(nodes, feeds, {"at": np.int64(position or 0)}, "y picked length")
    assert_passes(diff)
    items = [feeds["a"], feeds["b"]]
    items.insert(2 if position is None else position, feeds["c"])
    np.testing.assert_array_equal(diff.trace["picked"], items[position or 0])
    del items[-1 if position is None else position]
    np.testing.assert_array_equal(diff.trace["y"], np.concatenate(items))


@pytest.mark.parametrize(
    ("split", "keepdims", "shapes"),
    [(None, 0, [(2,)] * 5), (None, 1, [(2, 1)] * 5), (2, 1, [(2, 2), (2, 2), (2, 1)]), ([4, 1], 1, [(2, 4), (2, 1)])],
)
def test_splits(split, keepdims, shapes):
    feeds, weights = {"x": rand(0, 2, 5)}, {} if split is None else {"split": np.int64(split)}
    nodes = [
        op("SplitToSequence", f"x {' '.join(weights)}", "parts", axis=-1, keepdims=keepdims),
        op("ConcatFromSequence", "parts", "y", axis=-1, new_axis=1 - keepdims),
    ]
    diff = diff_of(nodes, feeds, weights, sanitize=True)
    assert_passes(diff)
    assert [part.shape for part in diff.trace["parts"]] == shapes
    np.testing.assert_array_equal(diff.trace["y"], feeds["x"])


def appending_loop():
    def values(suffix, *first):
        kept = helper.make_tensor_sequence_value_info(f"kept{suffix}", TensorProto.FLOAT, None)
        tensors = [*first, (f"go{suffix}", TensorProto.BOOL, []), (f"state{suffix}", TensorProto.FLOAT, [2, 12])]
        return [*(helper.make_tensor_value_info(*tensor) for tensor in tensors), kept]

    steps = [op("Gemm", "state w", "state2"), op("SequenceInsert", "kept state2", "kept2"), op("Identity", "go", "go2")]
    body = helper.make_graph(steps, "body", values("", ("i", TensorProto.INT64, [])), values("2"))
    nodes = [
        op("SequenceEmpty", "", "nothing"),
        op("Loop", "steps yes x nothing", "final history", body=body),
        op("ConcatFromSequence", "history", "stacked", axis=0, new_axis=1),
        op("ReduceSum", "stacked first", "y", keepdims=0),
    ]
    feeds = {"x": rand(0, 2, 12), "steps": np.array(4)}
    return model_of(nodes, feeds, {"w": rand(1, 12, 12, scale=0.25), "yes": True, "first": ints(0)}), feeds


def test_a_loop_that_appends_is_checked_whole_and_stays_on_the_gpu():
    model, feeds = appending_loop()
    session = gpuonnx.Session(model)
    assert_passes(session.diff(feeds))
    transfers = session.profile(feeds).transfers
    assert not {"history", "stacked"} & set(transfers.tensor)
    for seed in (2, 3):  # a second run of the same shapes must not give the first one's sequence
        fresh = feeds | {"x": rand(seed, 2, 12)}
        np.testing.assert_allclose(session.run(None, fresh), gpuonnx.Session(model, "cpu").run(None, fresh), atol=1e-5)


def test_a_wrong_tensor_in_a_sequence_is_found():
    feeds = {"x": rand(0, 3, 4)}
    nodes = [op("SplitToSequence", "x", "parts"), op("ConcatFromSequence", "parts", "y", axis=0)]
    diff = diff_of(nodes, feeds, patch={"parts": lambda parts: [parts[0], parts[1] * 1.01, parts[2]]})
    assert blamed(diff) == [("SplitToSequence_parts", "mismatch")]


def test_a_position_out_of_range_is_explained():
    nodes = [op("SequenceConstruct", "x", "one"), op("SequenceAt", "one at", "y")]
    (culprit,) = diff_of(nodes, {"x": rand(0, 3), "at": np.array(1)}).culprits
    assert "position is 1, but must be in [-1, 0]" in culprit.message


@pytest.mark.parametrize("rows", [0, 3])
def test_a_map_is_entered(rows):
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("row", "shift", "sum")]
    body = helper.make_graph([op("Add", "row shift", "sum")], "body", values[:2], values[2:])
    nodes = [op("SplitToSequence", "x", "rows", keepdims=0), op("SequenceMap", "rows b", "y", body=body)]
    feeds = {"x": rand(0, rows, 4), "b": rand(1, 4)}
    diff = diff_of(nodes, feeds)
    assert_passes(diff)
    assert list(diff.table.op_type).count("Add") == rows
    np.testing.assert_array_equal(np.reshape(diff.trace["y"], (rows, 4)), feeds["x"] + feeds["b"])
