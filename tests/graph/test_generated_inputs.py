import numpy as np
import pytest
from onnx import helper

import gpuonnx
from tests.support.graphs import ints, model_of, op, rand

FLOAT, INT = rand(0, 1), ints(0)


def session_for(nodes, inputs, weights=None):
    """`inputs` maps each name to an array of its dtype and its declared shape."""
    feeds, dims = ({name: pair[at] for name, pair in inputs.items()} for at in (0, 1))
    return gpuonnx.Session(model_of(nodes, feeds, weights, dims=dims))


def test_symbolic_negative_and_unnamed_dimensions_agree_across_inputs():
    inputs = {"a": (FLOAT, ["batch", "tokens", 4]), "b": (FLOAT, [-1, None, 4])}
    diff = session_for([op("Add", "a b", "y")], inputs).diff()
    assert diff.trace["a"].shape == diff.trace["b"].shape == (1, 16, 4)
    assert diff.ok
    assert diff.generated
    assert "The inputs were generated (seed 0): a float32[1, 16, 4]" in repr(diff)


def test_dimensions_can_be_overridden_by_name_or_by_input():
    session = session_for([op("Add", "a b", "y")], {"a": (FLOAT, ["n", "m"]), "b": (FLOAT, ["n", None])})
    assert session.trace(dims={"n": 3})["y"].shape == (3, 16)
    assert session.trace(dims={"m": 5}, shapes={"b": [2, 5]})["a"].shape == (2, 5)
    for options, cause in [
        ({"dims": {"mm": 1}}, "Did you mean 'm'"),
        ({"dims": {"n": -1}}, "at least 0"),
        ({"shapes": {"c": [1]}}, "no input 'c'"),
        ({"shapes": {"a": [1]}}, "the model needs"),
        ({"dims": {"n": 2**40, "m": 2**40}}, "limit for a tensor"),
        ({"seed": -1}, "seed"),
    ]:
        with pytest.raises(gpuonnx.InputError, match=cause):
            session.diff(**options)


def test_the_seed_decides_the_values():
    session = session_for([op("Neg", "x", "y")], {"x": (FLOAT, [9])})
    np.testing.assert_array_equal(session.trace(seed=1)["x"], session.trace(seed=1)["x"])
    assert not np.array_equal(session.trace(seed=1)["x"], session.trace(seed=2)["x"])
    assert "generated" not in repr(session.diff(session.trace().feeds))


def test_weights_decide_open_channels_and_features():
    conv = session_for([op("Conv", "x w", "y")], {"x": (FLOAT, ["n", "c", "h", "w"])}, {"w": rand(0, 2, 5, 3, 3)})
    assert conv.trace()["x"].shape == (1, 5, 64, 64)
    product = session_for([op("MatMul", "x w", "y")], {"x": (FLOAT, [None, None])}, {"w": rand(0, 7, 2)})
    assert product.trace()["x"].shape == (1, 7)


def test_a_dimension_may_be_an_expression_of_others():
    inputs = {"a": (FLOAT, [1, "past"]), "b": (FLOAT, [1, "past + 1"])}
    assert session_for([op("Concat", "a b", "y", axis=1)], inputs).trace(dims={"past": 4})["b"].shape == (1, 5)


def test_indices_span_their_table_and_stay_inside_it():
    nodes = [op("Unsqueeze", "ids zero", "column"), op("Gather", "table column", "y", axis=1)]
    diff = session_for(nodes, {"ids": (INT, [500])}, {"table": rand(0, 2, 7), "zero": ints(0)}).diff()
    assert set(diff.trace["ids"]) == set(range(7))
    assert diff.ok


def test_masks_lengths_positions_and_divisors_are_valid():
    shape = ["batch", 8]
    inputs = dict.fromkeys(("attention_mask", "position_ids", "divisor"), (INT, shape))
    trace = session_for([op("Div", "position_ids divisor", "y")], inputs | {"lengths": (INT, ["batch"])}).trace()
    assert trace["attention_mask"].tolist() == [[1, 1, 1, 1, 1, 1, 0, 0]]
    assert trace["position_ids"].tolist() == [list(range(8))]
    assert trace["lengths"].tolist() == [8]
    assert trace["divisor"].min() > 0


def test_an_input_with_no_shape_asks_for_one():
    session = session_for([op("Neg", "x", "y")], {"x": (FLOAT, None)})
    with pytest.raises(gpuonnx.InputError, match="'x' declares no shape"):
        session.diff()
    assert session.diff(shapes={"x": (2, 2)}).ok


def gather_within_a_branch():
    body = helper.make_graph(
        [op("Gather", "table ids", "rows")], "body", [], [helper.make_empty_tensor_value_info("rows")]
    )
    return [op("If", "yes", "y", then_branch=body, else_branch=body)], {"table": rand(0, 900, 2), "yes": np.array(True)}


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ([op("Gather", "table ids", "y")], {"table": rand(0, 900, 2)}),
        ([op("Transpose", "w", "table"), op("Gather", "table ids", "y")], {"w": rand(0, 2, 900)}),
        ([op("OneHot", "ids depth ends", "y")], {"depth": np.array(900), "ends": np.float32([0, 1])}),
        (
            [op("GatherBlockQuantized", "table ids scales", "y", domain="com.microsoft", block_size=16)],
            {"table": np.zeros((900, 8), np.uint8), "scales": rand(0, 900, 1)},
        ),
        gather_within_a_branch(),
        (
            [op("Add", "ids two", "later"), op("Gather", "table later", "y"), op("Gather", "table ids", "z")],
            {"table": rand(0, 902, 2), "two": np.array(2)},
        ),
    ],
    ids=["stored", "computed", "one-hot", "quantized", "in a branch", "shifted"],
)
def test_indices_reach_both_ends_of_their_table(nodes, weights):
    ids = session_for(nodes, {"ids": (INT, [1, 16])}, weights).trace()["ids"]
    assert (ids.min(), ids.max(), len(np.unique(ids)) > 12) == (0, 899, True)


def test_each_column_of_nd_indices_covers_its_own_axis():
    session = session_for([op("GatherND", "table ids", "y")], {"ids": (INT, [8, 2])}, {"table": rand(0, 3, 50, 2)})
    assert session.trace()["ids"].max(0).tolist() == [2, 49]


def test_lengths_cover_the_axis_that_they_measure():
    inputs = {
        "speaker": (FLOAT, ["batch", 5]),
        "mel": (FLOAT, ["batch", 80, "frames"]),
        "mel_lengths": (INT, ["batch"]),
    }
    lengths = session_for([op("Neg", "mel", "y")], inputs).trace(dims={"batch": 6, "frames": 40})["mel_lengths"]
    assert (lengths.max(), 1 <= lengths.min() < 40) == (40, True)
    inputs = {"x": (FLOAT, [25, 2, 3]), "valid": (np.int32([0]), [2])}
    weights = {"w": rand(0, 1, 4, 3), "r": rand(1, 1, 4, 4)}
    diff = session_for([op("RNN", "x w r - valid", "y", hidden_size=4)], inputs, weights).diff()
    assert (diff.trace["valid"].max(), diff.ok) == (25, True)
