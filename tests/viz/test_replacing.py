"""A replacement in the stepper hides no fault, blames no node, and leaves the evidence as it was."""

import numpy as np
import pytest

import gpuonnx
from tests.fixes.running import stored
from tests.results.shown import round_trip
from tests.support.cases import CASES
from tests.support.graphs import blamed, model_of, op, rand
from tests.viz.models import FUSED, looping_session, sensors
from tests.viz.test_inspector import opened

pytestmark = pytest.mark.slow

SOFTMAX, SCORES, WEIGHTS = "/attention/Softmax", "/attention/scores/Mul_output", "/attention/Softmax_output"


@pytest.mark.parametrize(
    ("node", "tensor", "change"),
    [
        ("shift", "normalized", lambda x: x),
        ("shift", "normalized", np.zeros_like),
        ("center", "centered", np.negative),
        ("average", "readings", lambda x: x - 1000),
    ],
)
def test_a_fused_group_is_found_whatever_is_replaced(webgpu, tmp_path, node, tensor, change):
    model, feeds = sensors()
    with webgpu(model) as session:
        stepper = session.step(feeds).run(node)
        stepper[tensor] = change(stepper[tensor])
        diff = stepper.finish()
    assert [finding.nodes for finding in diff.culprits] == [FUSED], diff
    written = round_trip(diff, tmp_path / "run").culprits[0].repro(tmp_path / "bug")
    assert written.reproduced, written
    np.testing.assert_array_equal(stored(written.folder, "input")["readings"], feeds["readings"])


def test_a_patch_that_changes_nothing_hides_no_group(webgpu):
    model, feeds = sensors()
    assert [finding.nodes for finding in webgpu(model).diff(feeds, patch={"unit": np.copy}).culprits] == [FUSED]


def test_a_healthy_model_passes_with_its_fusions_checked(webgpu):
    model, feeds = sensors(mean=0)
    stepper = webgpu(model).step(feeds).run("square")
    stepper["centered"] *= 2  # the Pow has read it, and the Div has not
    diff = stepper.finish()
    assert diff.ok and "checked in a second run" in repr(diff), diff


def test_an_input_that_is_replaced_at_the_start_is_what_the_fusions_are_checked_on(webgpu):
    (model, healthy), (_, feeds) = sensors(mean=0), sensors()
    stepper = webgpu(model).step(healthy)
    stepper["readings"] = feeds["readings"]
    assert [finding.nodes for finding in stepper.finish().culprits] == [FUSED]


def test_a_group_that_fails_to_run_is_found_around_a_replacement(webgpu):
    model, feeds = CASES["layernorm_decomposed_large_mean"]()
    session = webgpu(model)
    runtime, whole = session._provider.runtime, session._provider.runtime.run

    def refusing(key, build, feeds, level, *more, **named):
        source = build()
        if level == "all" and isinstance(source, bytes) and source.count(b"ReduceMean") >= 4 and b"Div" in source:
            raise gpuonnx.ProviderError("the fused kernel refuses")
        return whole(key, build, feeds, level, *more, **named)

    runtime.run = refusing
    expected = [(finding.nodes, finding.verdict) for finding in session.diff(feeds).culprits]
    stepper = session.step(feeds).run("centered")
    stepper["centered"] = 1
    assert [(finding.nodes, finding.verdict) for finding in stepper.finish().culprits] == expected
    assert expected[0][1] == "error"


@pytest.mark.parametrize("tensor", [SCORES, WEIGHTS])
def test_a_culprit_keeps_what_it_read_and_made(flawed, tmp_path, tensor):
    stepper, plain = flawed.step().run(SOFTMAX), flawed.diff()
    stepper[tensor] = 0
    diff = round_trip(stepper.finish(), tmp_path / "run")
    assert not diff.trace[tensor].any()
    assert opened(diff, WEIGHTS)[0]["wrong"] == opened(plain, WEIGHTS)[0]["wrong"] == 3600
    assert opened(diff, tensor)[0]["statistics"][0] == opened(plain, tensor)[0]["statistics"][0]
    assert opened(diff, tensor, "replacement")[0]["statistics"][0]["max"] == 0
    assert diff.culprits[0].impact == (plain.culprits[0].impact if tensor == SCORES else 0)
    written = stepper.culprits[0].repro(tmp_path / "bug")
    assert written.reproduced
    np.testing.assert_array_equal(stored(written.folder, "input")[SCORES], plain.trace[SCORES])


@pytest.mark.parametrize(("tensor", "value"), [("s", [5, 5]), ("a", np.nan)])
def test_a_replacement_that_stops_the_check_blames_no_node_and_is_no_pass(tmp_path, tensor, value):
    feeds = {"x": rand(0, 2, 3)}
    nodes = [op("Neg", "x", "a"), op("Shape", "a", "s"), op("Reshape", "a s", "b"), op("Abs", "b", "y")]
    stepper = gpuonnx.Session(model_of(nodes, feeds)).step(feeds).run("s")
    stepper[tensor] = value
    diff = round_trip(stepper.finish(), tmp_path / "run")
    assert (blamed(diff), diff.ok) == ([], False)
    assert repr(diff).startswith("A replacement kept 'Reshape_b'")
    assert f"by the replacement of {tensor!r}" in repr(diff)


def test_a_finding_on_replaced_values_says_so():
    feeds = {"x": np.ones(2, np.float16)}
    stepper = gpuonnx.Session(model_of([op("Neg", "x", "a"), op("Exp", "a", "y")], feeds)).step(feeds).next()
    stepper["a"] = 50
    (finding,) = stepper.finish().culprits
    assert (finding.verdict, "follow from 'a', which was replaced" in finding.message) == ("overflow", True)


def test_a_typo_in_an_inner_name_costs_no_step():
    session, feeds = looping_session()
    stepper, typo = session.step(feeds), "Loop_y/iteration 2/Add_dubled"
    for attempt in (stepper.run, lambda name: session.step(feeds, patch={name: abs}), lambda n: session.trace(until=n)):
        with pytest.raises(gpuonnx.InputError, match="Did you mean 'Loop_y/iteration 2/Add_doubled'"):
            attempt(typo)
    assert stepper.node is None
    for _ in range(2):
        with pytest.raises(gpuonnx.InputError, match="visited no node"):
            stepper.run("Loop_y/iteration 9/Add_doubled")
        assert (stepper.node, stepper.done) == ("Loop_y", False)
