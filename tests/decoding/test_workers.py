"""Worker processes judge the steps, which must not change a result."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import psutil
import pytest

import gpuonnx
from benchmarks.random_llama import SIZES, write_llama
from gpuonnx.analysis.diff.judge import Judge
from gpuonnx.graph.io.load import load_graph
from gpuonnx.providers.ort.whole_model import OrtWholeModel
from gpuonnx.providers.wgpu.provider import WgpuProvider
from gpuonnx.runtime.child_process import child_environment
from gpuonnx.session.decoding import workers
from tests.support.decoders import before_step, decoder_only, greedy, merged_decoder
from tests.support.graphs import rand

PROMPT, STEPS = [1, 2, 3], 8


@pytest.fixture
def judged_here(monkeypatch):
    """An entry for each step that this process has judged: the size of its feeds."""
    observe, sizes = Judge.observe, set()

    def noting(self, *arguments):
        sizes.add(sum(value.size for value in self.record.feeds.values()))
        return observe(self, *arguments)

    monkeypatch.setattr(Judge, "observe", noting)
    return sizes


def running_workers(parent=None):
    children = psutil.Process(parent).children(recursive=True)
    return [p for p in children if p.status() != psutil.STATUS_ZOMBIE and "gpuonnx.runtime.process_pool" in p.cmdline()]


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.steps, second.steps)
    pd.testing.assert_frame_equal(first.table, second.table)
    pd.testing.assert_frame_equal(first.outputs, second.outputs)
    assert str(first) == str(second)
    for step, one in first.samples.items():
        other = second.samples[step]
        assert one._record.notes == other._record.notes
        for a, b in [(one.trace, other.trace), (one.reference, other.reference)]:
            assert set(a) == set(b)
            for name in a:
                np.testing.assert_array_equal(a[name], b[name])


@pytest.mark.filterwarnings("ignore:.*fell back to the CPU")
@pytest.mark.parametrize("provider", ["wgpu", pytest.param("ort:webgpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["llama", "merged"])
def test_workers_give_the_same_result(kind, provider, judged_here, tmp_path, request):
    open_session = gpuonnx.Session if provider == "wgpu" else request.getfixturevalue("webgpu")
    model = write_llama(tmp_path, SIZES["tiny"]) if kind == "llama" else merged_decoder()
    arguments = (PROMPT, STEPS) if kind == "llama" else ([1], STEPS, {"encoder_hidden_states": rand(9, 1, 6, 8)})
    with open_session(model) as session:
        shared = session.decode(*arguments, workers=3)
        assert shared.ok and len(judged_here) == 1 and not running_workers()
        assert_same(shared, session.decode(*arguments, workers=0))
    assert len(judged_here) == STEPS
    shared.save(tmp_path / "run.gpuonnx")
    pd.testing.assert_frame_equal(gpuonnx.load(tmp_path / "run.gpuonnx").table, shared.table)


def test_a_fault_that_shows_once_is_found_in_its_step(monkeypatch):
    execute, runs = WgpuProvider.execute, itertools.count()

    def faulty(self, node, inputs, log):
        results = execute(self, node, inputs, log)
        is_due = node.name == "mix" and next(runs) == 3
        return [self.upload("", self.download(results[0]) * np.float32(1.01), False)] if is_due else results

    monkeypatch.setattr(WgpuProvider, "execute", faulty)
    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, STEPS, workers=4)
    assert [(finding.sample, finding.node) for finding in diff.culprits] == [(3, "mix")]
    assert list(diff.samples) == list(range(STEPS)) and diff.coverage == 1
    np.testing.assert_allclose(diff.trace["mixed"], 1.01 * diff.reference["mixed"], rtol=1e-4)


@pytest.mark.slow
def test_a_fault_of_the_whole_model_that_shows_once_is_found_in_its_step(webgpu, monkeypatch):
    run_kept, runs = OrtWholeModel._run_kept, itertools.count()

    def faulty(self, feeds):
        logits, *cache = run_kept(self, feeds)
        return [logits * 1.05 if feeds["attention_mask"].size == 6 and not next(runs) else logits, *cache]

    monkeypatch.setattr(OrtWholeModel, "_run_kept", faulty)
    with webgpu(decoder_only()) as session:
        diff = session.decode(PROMPT, STEPS, workers=4)
    assert [finding.sample for finding in diff.culprits] == [3] and diff.steps.error.idxmax() == 3


def test_this_process_takes_over_from_workers_that_die(judged_here):
    def kill():
        for process in running_workers():
            process.kill()

    diff = gpuonnx.Session(decoder_only()).decode(PROMPT, STEPS, before_step(4, PROMPT, kill), workers=2)
    assert diff.ok and diff.coverage == 1 and list(diff.steps.token) == greedy(PROMPT, STEPS)
    assert 1 < len(judged_here) < STEPS


def test_an_interrupt_ends_the_workers():
    def interrupt():
        assert running_workers()
        raise KeyboardInterrupt

    session = gpuonnx.Session(decoder_only())
    with pytest.raises(KeyboardInterrupt):
        session.decode(PROMPT, STEPS, before_step(4, PROMPT, interrupt), workers=2)
    assert not running_workers() and session.decode(PROMPT, 2).ok


@pytest.mark.slow
def test_workers_end_with_a_script_that_is_killed_and_do_not_run_it_again(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import gpuonnx\n"
        "from tests.support.decoders import decoder_only\n"
        "def mask(step, ids):\n"
        "    if step == 3:\n"
        "        input('waiting\\n')\n"
        "    return [[1] * (step + 1)]\n"
        "gpuonnx.Session(decoder_only()).decode([1], 8, {'attention_mask': mask}, workers=2)\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, script], env=child_environment(), **pipes) as parent:
        assert parent.stdout.readline() == "waiting\n"
        started = running_workers(parent.pid)
        parent.kill()
    left = psutil.wait_procs(started, 20)[1]
    assert len(started) >= 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in left)


def test_workers_use_the_model_that_was_loaded_and_not_its_file(tmp_path, judged_here):
    (path := tmp_path / "model.onnx").write_bytes(decoder_only().SerializeToString())
    session = gpuonnx.Session(path)
    path.unlink()
    assert list(session.decode(PROMPT, STEPS, workers=2).steps.reference_token) == greedy(PROMPT, STEPS)
    assert len(judged_here) == 1


def test_by_default_only_a_long_decoding_of_a_deep_model_gets_workers(tmp_path, monkeypatch):
    deep = load_graph(write_llama(tmp_path, type(SIZES["tiny"])(12, 64, 4, 2, 128, 256)))
    monkeypatch.setattr(workers, "cores", lambda: 4)
    assert [workers.worker_count(None, deep, steps) for steps in (4, 32)] == [0, 3]
    assert workers.worker_count(None, load_graph(decoder_only()), 32) == 0
    monkeypatch.setattr(workers, "cores", lambda: 2)
    assert workers.worker_count(None, deep, 32) == 0


@pytest.mark.parametrize("number", [-1, 1.5, True, "2"])
def test_a_bad_number_of_workers_is_an_error(number):
    with pytest.raises(gpuonnx.InputError, match="number of processes"):
        gpuonnx.Session(decoder_only()).decode(PROMPT, workers=number)
