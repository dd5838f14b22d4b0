import gc
import tracemalloc

import numpy as np
import pytest

import gpuonnx
from gpuonnx import demo
from tests.support.decoders import decoder_only, from_step, greedy, merged_decoder, parsed
from tests.support.graphs import rand

PROMPT = [3, 1, 4, 1, 5]
STATE = {"past": np.ones((1, 2), np.float16)}


@pytest.fixture(scope="module")
def session():
    return gpuonnx.Session(decoder_only())


def found(diff):
    return [(finding.sample, finding.node) for finding in diff.culprits]


@pytest.mark.parametrize("quick", [False, True])
def test_a_fault_that_begins_at_a_cache_length_is_placed_exactly(session, quick):
    diff = session.decode(PROMPT, 10, patch={"shares": lambda x: -4 * x if x.shape[-1] >= 9 else x}, quick=quick)
    assert not diff.ok and diff.sample == 4
    assert found(diff)[0] == (4, "softmax") and {node for _, node in found(diff)} == {"softmax"}
    assert list(diff.steps.token[:4]) == greedy(PROMPT, 4)
    assert (diff.divergence["step"], diff.divergence["reason"]) == (4, "fault")
    assert "The first culprit is at step 4: the Softmax node 'softmax'." in str(diff)
    assert "That comes from the fault at step 4" in str(diff)
    tokens = list(diff.steps.token)
    assert list(diff.steps.reference_token) == [greedy(PROMPT + tokens[:at], 1)[0] for at in range(10)]


def test_a_quick_decoding_diffs_few_steps_and_says_which(session):
    diff = session.decode(PROMPT, 30, quick=True)
    assert diff.ok and list(diff.steps.token) == greedy(PROMPT, 30)
    assert list(diff.samples) == list(diff.steps.step[diff.steps.checked]) == [0, 1]
    assert "Checked node by node: steps 0, 1. In 28 other steps" in str(diff)


def test_a_quick_decoding_sees_a_fault_that_is_only_in_the_cache():
    diff = gpuonnx.Session(counter(0)).decode([0], 8, STATE, {"present": from_step(5, lambda x: x * 2)}, quick=True)
    assert found(diff)[0] == (5, "update") and diff.steps.error[5] == 0


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_damaged_cache_gets_no_other_node_blamed(session, value):
    patch = {"k": lambda x: np.full_like(x, value) if x.shape[2] > 1 else x}
    diff = session.decode(PROMPT, 4, patch=patch)
    assert found(diff) == [(0, "key")]
    assert len(diff.steps) == 4 and diff.steps.error[3] > 0.1


def test_a_misshapen_cache_ends_the_decoding(session):
    diff = session.decode(PROMPT, 6, patch={"present.0.value": from_step(2, lambda x: x[:, :, 1:])})
    assert found(diff) == [(2, "values")] and len(diff.steps) == 3
    assert "Decoding stopped at step 2, since 'present.0.value' is float32[1, 1, 6, 8]" in str(diff)


def test_running_past_the_models_positions_is_not_the_providers_fault(session):
    diff = session.decode([1], 6, {"position_ids": [254]})
    (finding,) = diff.culprits
    assert (finding.sample, finding.node, finding.cpu_rejects) == (2, "place", True)
    assert len(diff.steps) == 3 and "Decoding stopped at step 2" in str(diff)


def test_a_fault_in_the_cached_branch():
    patch = {"choose/then_branch/es": from_step(2, lambda x: x[..., ::-1])}  # that branch first runs at step 1
    diff = gpuonnx.Session(merged_decoder()).decode([1], 5, {"encoder_hidden_states": rand(9, 1, 6, 8)}, patch)
    assert found(diff) == [(step, "choose/then_branch/esoftmax") for step in (3, 4)]


def counter(lead):
    """Its logits are its float16 state, in which token 0 leads by this many units in the last place."""
    text = """counter (int64[1, 1] input_ids, float16[1, 2] past) => (float16[1, 2] logits, float16[1, 2] present) {
        [update] present = Mul(past, ones)
        [read] logits = Add(past, start)
    }"""
    return parsed(text, {"ones": np.ones(2, np.float16), "start": np.array([[lead / 1024, 0]], np.float16)})


def round_up(x):
    """One unit in the last place is legal rounding."""
    x[0, 1] = np.nextafter(x[0, 1], np.float16(9))
    return x


def test_a_near_tie_is_no_fault():
    diff = gpuonnx.Session(counter(0)).decode([0], 4, STATE, {"logits": from_step(2, round_up)})
    assert diff.ok and diff.sample == 2
    assert [diff.divergence[key] for key in ("step", "token", "reference_token", "reason")] == [2, 1, 0, "near tie"]
    assert "That is a near tie, and no fault" in str(diff)


def test_a_near_tie_is_told_from_a_fault_elsewhere():
    model = counter(0)
    model.graph.node.add(op_type="Neg", name="aside", input=["past"], output=["side"])
    model.graph.output.add(name="side")
    diff = gpuonnx.Session(model).decode([0], 3, STATE, {"logits": from_step(2, round_up), "side": abs})
    assert found(diff)[0] == (0, "aside") and diff.divergence["reason"] == "near tie"


def test_drift_in_a_float16_cache_is_no_fault():
    session = gpuonnx.Session(counter(12))
    diff = session.decode([0], 16, STATE, {"present": round_up})
    assert diff.ok and diff.steps.step_error.max() == 0
    assert [diff.divergence[key] for key in ("step", "margin", "reason")] == [13, 12 / 1024, "drift"]
    assert "That is drift" in str(diff) and "add up in the float16 cache" in str(diff)
    early = session.decode([0], 8, STATE, {"present": round_up})
    assert early.divergence is None and "By step 7 the logits have drifted" in str(early)


@pytest.mark.slow
def test_a_flawed_kernel_is_reproduced_and_worked_around(tmp_path):
    diff = gpuonnx.Session(decoder_only(), kernels=[demo.flawed_softmax]).decode(PROMPT[:4], 9)
    assert [step for step, _ in found(diff)] == [1, 2, 3, 5, 6, 7]
    assert "mismatch at steps 1 to 3, 5 to 7:" in str(diff)
    assert "raw" in diff.samples[1].trace and "raw" not in diff.samples[7].trace
    assert diff.culprits[-1].repro(tmp_path / "bug").reproduced
    workaround = diff.workaround()
    assert workaround.on_cpu == ["softmax"]
    fixed = gpuonnx.Session(decoder_only(), kernels=[demo.flawed_softmax], on_cpu=workaround.on_cpu)
    assert list(fixed.decode(PROMPT[:4], 10).steps.token) == greedy(PROMPT[:4], 10) != list(diff.steps.token)


def test_a_fault_that_repeats_keeps_its_evidence_only_while_there_is_room(session, monkeypatch, tmp_path):
    monkeypatch.setattr("gpuonnx.analysis.decoding.evidence._MAX_REPEATED_BYTES", 100)
    diff = session.decode(PROMPT, 8, patch={"shares": np.negative})
    assert list(diff.steps.culprits) == [1] * 8
    assert [step for step, each in diff.samples.items() if "shares" in each.trace] == [0, 1, 2, 3, 4, 7]
    with pytest.raises(gpuonnx.InputError, match="does not hold 'scores'"):
        diff.culprits[5].repro(tmp_path / "bug")


def test_any_step_can_be_run_again_from_its_feeds(session):
    diff = session.decode(PROMPT, 5)
    assert "shares" not in diff.samples[2].trace
    again = session.diff(diff.samples[2].trace.feeds)
    assert np.array_equal(again.trace["logits"], diff.samples[2].trace["logits"]) and "shares" in again.trace


@pytest.mark.slow
@pytest.mark.parametrize("patch", [None, {"present": lambda x: x + 1}])
def test_memory_grows_with_the_cache_alone(patch):
    text = """wide (int64[1, new] input_ids, float[1, length, 8192] past) => (logits, present) {
        x = Gather(table, input_ids)
        present = Concat<axis = 1>(past, x)
        squashed = Tanh(present)
        most = ReduceMax<axes = [1]>(squashed)
        logits = MatMul(most, head)
    }"""
    session, held = gpuonnx.Session(parsed(text, {"table": rand(0, 16, 8192), "head": rand(1, 8192, 16)}, 13)), []
    session.decode([1], 3, patch=patch)
    for steps in (6, 22):
        tracemalloc.start()
        diff = session.decode([1], steps, patch=patch)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert len(diff.steps) == steps
    cache_growth = 16 * 8192 * 4  # to keep each step's cache alone would take 14 times that
    assert held[1] - held[0] < 3 * cache_growth
