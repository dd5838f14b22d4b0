"""In a decoding, wgpu replays the nodes that keep their shapes, which must not change a result."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import gpuonnx
from benchmarks.random_llama import SIZES, write_llama
from gpuonnx.errors import KernelError, OutOfMemory
from gpuonnx.providers.wgpu import node_replay
from gpuonnx.providers.wgpu import provider as wgpu_provider
from gpuonnx.providers.wgpu.device.pool import Pool
from gpuonnx.providers.wgpu.device.stream import Stream
from gpuonnx.providers.wgpu.provider import WgpuProvider
from tests.runtime.test_device_loss import lose
from tests.support.decoders import WEIGHTS, before_step, decoder_only, greedy, parsed
from tests.support.graphs import rand

PROMPT, STEPS = [1, 2, 3], 8


def test_a_replayed_step_gives_the_bits_and_the_passes_of_a_plain_diff(tmp_path, monkeypatch):
    session, run_node, called = gpuonnx.Session(write_llama(tmp_path, SIZES["tiny"])), wgpu_provider.run_node, []

    def noting(workspace, custom):
        called.append(workspace.node.op_type)
        return run_node(workspace, custom)

    monkeypatch.setattr(wgpu_provider, "run_node", noting)
    last = session.decode(PROMPT, STEPS, before_step(STEPS - 1, PROMPT, called.clear)).samples[STEPS - 1]
    assert set(called) == {"ReduceSum", "GroupQueryAttention"}
    plain = session.diff(last.trace.feeds)
    for name in plain.trace:
        np.testing.assert_array_equal(last.trace[name], plain.trace[name])
    assert [step.kernel_log for step in last._record.steps] == [step.kernel_log for step in plain._record.steps]


@pytest.mark.parametrize("quick", [False, True])
def test_a_replayed_node_still_refuses_an_index_that_is_out_of_range(quick):
    session, prompt = gpuonnx.Session(decoder_only()), [1] * (len(WEIGHTS["places"]) - 3)
    (finding, *_) = session.decode(prompt, 6, quick=quick).culprits
    assert (finding.sample, finding.node, finding.verdict) == (4, "place", "error")


def test_a_device_that_is_lost_between_steps_blames_no_node():
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, STEPS, before_step(4, PROMPT, lose))
    assert diff.ok and diff.coverage == 1 and list(diff.steps.token) == greedy(PROMPT, STEPS)
    assert "device was lost" in str(diff.samples[4])


def around(body, weights=WEIGHTS, width=8):
    """A decoder whose body makes `logits` from `x` or `present_0`."""
    text = f"""decoder (int64[1, n] input_ids, float[1, p, {width}] past_0) => (logits, present_0)
        <int64 first = {{0}}, int64[1] one = {{1}}> {{
        [ids] ids = Abs(input_ids)
        [embed] x = Gather(table, ids)
        present_0 = Concat<axis = 1>(past_0, x)
        {body}
    }}"""
    return parsed(text, weights)


def test_a_sequence_holds_the_values_of_its_own_step():
    body = """total = ReduceSum(present_0, one)
        q = MatMul(total, wq)
        both = SequenceConstruct(q, x)
        y = SequenceAt(both, first)
        logits = MatMul(y, head)"""
    diff = gpuonnx.Session(around(body)).decode(PROMPT, 5)
    assert diff.ok and diff.coverage == 1


@pytest.mark.parametrize("quick", [False, True])
def test_a_wrong_index_that_shows_once_is_not_lost(quick, monkeypatch):
    execute, runs = WgpuProvider.execute, itertools.count()

    def faulty(self, node, inputs, log):
        results = execute(self, node, inputs, log)
        if node.name == "ids" and next(runs) == 3:
            self.stream.write(results[0].storage.lease.buffer, np.array([1000]))
        return results

    monkeypatch.setattr(WgpuProvider, "execute", faulty)
    diff = gpuonnx.Session(around("logits = MatMul(x, head)")).decode(PROMPT, 5, quick=quick)
    assert not diff.ok and [(each.sample, each.node) for each in diff.culprits] == [(3, "ids")] * (not quick)
    assert ("failed once, and not when it was run again: 'embed'" in str(diff)) == quick


def test_commands_that_the_device_refuses_once_blame_no_node(monkeypatch):
    submit, refusals = Stream.submit_encoder, []

    def refusing(self, encoder):
        if refusals:
            raise refusals.pop()
        submit(self, encoder)

    monkeypatch.setattr(Stream, "submit_encoder", refusing)
    feeds = before_step(3, PROMPT, lambda: refusals.append(KernelError("refused")))
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, 5, feeds)
    assert not diff.ok and not diff.culprits and "not when it was run again: refused" in str(diff)


def with_large_scratch():
    """Each Einsum transposes its 1 MiB of weights."""
    body = [f'h{at + 1} = Einsum<equation = "ab,cb->ac">(h{at}, w{at})' for at in range(6)]
    weights = {f"w{at}": rand(at, 512, 512, scale=0.04) for at in range(6)}
    weights |= {"table": rand(7, 24, 512), "head": rand(8, 512, 24)}
    return around("\n".join(["h0 = ReduceSum<keepdims = 0>(x, one)", *body, "logits = MatMul(h6, head)"]), weights, 512)


@pytest.fixture
def scratch(monkeypatch):
    """Logs the bytes that are held beside the weights, and refuses more than its `limit`."""
    lease, log = Pool.lease, SimpleNamespace(limit=float("inf"), sizes=[])

    def limited(self, size, purpose):
        held = sum(event.reserved for event in self.held() if event.purpose.kind != "weight")
        log.sizes.append(held + size * (purpose.kind != "weight"))
        if log.sizes[-1] > log.limit:
            raise OutOfMemory("the device cannot allocate it")
        return lease(self, size, purpose)

    monkeypatch.setattr(Pool, "lease", limited)
    return log


@pytest.mark.parametrize("quick", [False, True])
def test_no_node_is_blamed_for_the_memory_of_the_recordings(quick, scratch):
    scratch.limit = 3.5 * 2**20
    diff = gpuonnx.Session(with_large_scratch()).decode([1], 5, quick=quick)
    assert max(scratch.sizes) > scratch.limit and diff.ok and diff.coverage == 1


def test_the_recordings_keep_within_their_limit(scratch, monkeypatch):
    monkeypatch.setattr(node_replay, "_MAX_BYTES", 2.5 * 2**20)
    assert gpuonnx.Session(with_large_scratch()).decode([1], 4).ok
    assert 3 * 2**20 < max(scratch.sizes) < 3.5 * 2**20
