import numpy as np
import pandas as pd
import pytest

import gpuonnx
from tests.support.graphs import blamed, model_of, op, rand, verdicts
from tests.viz.models import looping_session

SOFTMAX, WEIGHTS = "/attention/Softmax", "/attention/Softmax_output"


@pytest.fixture
def chain():
    """Returns a stepper. The Log makes a NaN, and the Shape is no data node."""
    feeds = {"x": np.array([[1, -2]], np.float32)}
    nodes = [op("Neg", "x", "a"), op("Shape", "a", "s"), op("Log", "a", "b"), op("Reshape", "b s", "c")]
    return gpuonnx.Session(model_of([*nodes, op("Mul", "c w", "y")], feeds, {"w": np.float32(2)})).step(feeds)


def test_next_runs_one_data_node(chain):
    assert (chain.node, chain.live, chain.done) == (None, ["x"], False)
    assert [chain.next().node for _ in range(4)] == ["Neg_a", "Log_b", "Reshape_c", "Mul_y"]
    assert chain.next().done
    assert repr(chain.next()) == "Finished. Found no culprit. Checked 4 of 4 data nodes."


@pytest.mark.parametrize(
    ("condition", "node"),
    [
        ({"until": "Shape_s"}, "Shape_s"),
        ({"until": "c"}, "Reshape_c"),
        ({"op_type": "Mul"}, "Mul_y"),
        ({"nonfinite": True}, "Log_b"),
    ],
)
def test_run_stops_at_its_condition(chain, condition, node):
    assert (chain.run(**condition).node, chain.done) == (node, False)
    assert ("y" in chain.live) == (node == "Mul_y")


def test_run_stops_at_the_first_culprit_and_goes_on(flawed):
    stepper = flawed.step().run(culprit=True)
    assert (stepper.node, stepper.verdict) == (SOFTMAX, "mismatch")
    assert [finding.node for finding in stepper.culprits] == [SOFTMAX]
    assert "3,600 of 3,600 elements" in repr(stepper)
    assert stepper.next().verdict == "inherited"
    assert stepper.run(culprit=True).done


def test_stepping_gives_what_a_diff_gives_although_the_session_is_used_between_steps(flawed):
    stepper = flawed.step(seed=3)
    while not stepper.next().done:
        if stepper.verdict == "mismatch":
            flawed.diff(seed=4)
    pd.testing.assert_frame_equal(stepper.finish().table, flawed.diff(seed=3).table)


def test_a_replaced_tensor_feeds_the_rest_and_nobody_is_blamed_for_it(chain):
    chain.next()["a"][:] = 7  # a copy
    np.testing.assert_array_equal(chain["a"], [[-1, 2]])
    chain["a"] = [[1, np.e]]
    chain["w"] = 10
    diff = chain.finish()
    np.testing.assert_allclose(diff.trace["y"], [[0, 10]], atol=1e-5)
    assert diff.ok
    assert "Replaced in the stepper, in both runs: 'a', 'w'." in repr(diff)


def test_healing_a_culprits_output_clears_the_nodes_after_it_but_not_the_culprit(flawed):
    stepper = flawed.step().run(SOFTMAX)
    stepper[WEIGHTS] /= stepper[WEIGHTS].sum(-1, keepdims=True)
    diff = stepper.finish()
    assert blamed(diff) == [(SOFTMAX, "mismatch")]
    assert set(verdicts(diff).values()) == {"ok", "mismatch"}


def test_a_replaced_weight_does_not_outlive_its_run():
    feeds = {"x": rand(0, 3)}
    session = gpuonnx.Session(model_of([op("Mul", "x w", "y")], feeds, {"w": np.float32(2)}))
    stepper = session.step(feeds)
    stepper["w"] = 0
    assert not stepper.finish().trace["y"].any()
    np.testing.assert_array_equal(session.run(None, feeds)[0], feeds["x"] * 2)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda stepper: stepper.run("Mul_z"), "Did you mean 'Mul_y'"),
        (lambda stepper: stepper.run("Neg_a"), "has already run"),
        (lambda stepper: stepper.run(op_type="Mull"), "Did you mean 'Mul'"),
        (lambda stepper: stepper["y"], "No tensor 'y' has been computed"),
        (lambda stepper: stepper.__setitem__("x", 0), "no longer live"),
        (lambda stepper: stepper.__setitem__("b", "text"), "cannot be replaced"),
        (lambda stepper: stepper.__setitem__("b", None), "cannot be replaced"),
        (lambda stepper: stepper.__setitem__("s", [0.5, 1]), "int64 cannot represent"),
    ],
)
def test_a_mistake_is_told_and_costs_no_step(chain, action, words):
    with pytest.raises(gpuonnx.Error, match=words):
        action(chain.run("Log_b"))
    assert chain.next().node == "Reshape_c"


def test_an_interrupted_run_cannot_be_finished_into_a_pass(flawed):
    def interrupt(_):
        raise KeyboardInterrupt

    stepper = flawed.step(patch={"/attention/scores/Mul_output": interrupt})
    with pytest.raises(KeyboardInterrupt):
        stepper.run()
    assert repr(stepper).startswith("Cut short")
    with pytest.raises(gpuonnx.InputError, match="cut this run short"):
        stepper.finish()


def test_it_stops_inside_a_loop():
    session, feeds = looping_session()
    stepper = session.step(feeds).run(op_type="Add").run("Loop_y/iteration 2/Add_doubled")
    assert stepper["Loop_y/iteration 2/doubled"] == 8
    stepper["Loop_y/iteration 2/doubled"] = 50
    diff = stepper.finish()
    assert (diff.trace["y"], diff.ok) == (100, True)
    with pytest.raises(gpuonnx.InputError, match="visited no node"):
        session.step(feeds).run("Loop_y/iteration 9/Add_doubled")
