"""The whole model decodes in one session of the real WebGPU provider."""

import numpy as np
import pytest

from benchmarks.random_llama import SIZES, write_llama
from tests.support.decoders import WEIGHTS, greedy, merged_decoder, parsed
from tests.support.graphs import rand

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:.*fell back to the CPU")
def test_a_4_bit_llama_is_clean(webgpu, tmp_path):
    with webgpu(write_llama(tmp_path, SIZES["tiny"])) as session:
        diff = session.decode([3, 1, 4], 4)
        (logits, *_) = session.run(None, diff.trace.feeds)
    assert diff.ok and 0 < diff.steps.error.max() < 0.02
    assert "those of the whole model, in one kept session" in str(diff)
    assert logits[0, -1].argmax() == diff.steps.token[3]


def test_a_merged_decoder_is_clean(webgpu):
    states = rand(9, 1, 6, 8)
    with webgpu(merged_decoder()) as session:
        diff = session.decode([1], 4, {"encoder_hidden_states": states})
    assert diff.ok and list(diff.steps.token) == greedy([1], 4, states[0])


def test_the_tokens_show_a_fault_of_fusion(webgpu):
    """Fused, this layer norm loses its variance to a large mean. The mean is large only from position 3 on."""
    text = """fused (int64[1, 1] input_ids, int64[1, 1] position_ids, float[1, length, 384] past)
        => (float[1, 1, 16] logits, float[1, total, 384] present) <float two = {2}, float eps = {1e-5}> {
        words = Gather(table, input_ids)
        offset = Gather(offsets, position_ids)
        x = Neg(words)
        present = Concat<axis = 1>(past, x)
        large = Sub(x, offset)
        [mean] mean = ReduceMean<axes = [-1]>(large)
        centred = Sub(large, mean)
        square = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(square)
        padded = Add(variance, eps)
        deviation = Sqrt(padded)
        unit = Div(centred, deviation)
        scaled = Mul(unit, gain)
        y = Add(scaled, bias)
        logits = MatMul(y, head)
    }"""
    weights = {"table": rand(0, 16, 384), "offsets": np.float32([[0], [0], [0], [1000], [1000]])}
    weights |= {"gain": np.ones(384, np.float32), "bias": np.zeros(384, np.float32), "head": rand(1, 384, 16)}
    with webgpu(parsed(text, weights, 13)) as session:
        diff = session.decode([1], 4)
    (finding,) = diff.culprits
    assert (finding.sample, finding.cause) == (3, "fusion") and "mean" in finding.nodes
    assert diff.steps.error[3] > 100 * diff.steps.error[:3].max()


@pytest.mark.parametrize("options", [{}, {"quick": True}, {"workers": 4}], ids=["plain", "quick", "workers"])
def test_the_tokens_show_state_that_an_earlier_step_left(webgpu, options):
    """Slice reads its bounds on the host, so a captured graph keeps the position of step 0."""
    text = """frozen (int64[1, 1] input_ids, int64[1] past_seq_len, int64[1] total_seq_len, float[1, 8] past)
        => (float[1, 24] logits, float[1, 8] present) {
        place = Slice(places, past_seq_len, total_seq_len)
        present = Add(past, place)
        logits = MatMul(present, head)
    }"""
    model = parsed(text, {name: WEIGHTS[name] for name in ("places", "head")})
    with webgpu(model, provider_options={"enableGraphCapture": True}) as session:
        diff = session.decode([1], 3, **options)
    assert [finding.cause for finding in diff.samples[1].culprits] == ["earlier_run"] and diff.sample == 1
    assert "It was set up by step 0" in diff.culprits[0].message
    assert list(diff.steps.token) == [(WEIGHTS["places"][0] @ WEIGHTS["head"]).argmax()] * 3
    assert list(diff.steps.reference_token) == list((WEIGHTS["places"][:3].cumsum(0) @ WEIGHTS["head"]).argmax(1))
    assert diff.divergence["reason"] == "fault"
