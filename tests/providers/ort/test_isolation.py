"""The worker may die or hang, and never outlives its Session."""

import gc
import subprocess
import sys

import numpy as np
import psutil
import pytest

import gpuonnx
from gpuonnx import demo
from gpuonnx.providers.ort import process
from tests.support.graphs import model_of, one_node, op, rand, verdicts

FEEDS = {"x": rand(0, 4)}
CHAIN = model_of([op("Neg", "x", "a"), op("Abs", "a", "b"), op("Exp", "b", "y")], FEEDS)


def worker_of(session):
    return psutil.Process(session._provider.runtime.pid)


def test_a_hang_is_an_error_at_its_node_and_the_run_goes_on(webgpu):
    session = webgpu(CHAIN, timeout=4)
    stepper = session.step(FEEDS).next()
    frozen = worker_of(session)
    frozen.suspend()
    diff = stepper.finish()
    assert verdicts(diff) == {"Neg_a": "ok", "Abs_b": "error", "Exp_y": "ok"}
    assert "no answer within the timeout of 4 s" in diff.culprits[0].message
    assert not frozen.is_running()


def test_a_crash_that_a_new_worker_does_not_repeat_blames_no_node(webgpu, monkeypatch):
    session = webgpu(CHAIN)
    stepper, doomed, send = session.step(FEEDS).next(), worker_of(session), process.send

    def send_after_killing(*arguments):
        monkeypatch.setattr(process, "send", send)
        doomed.kill()
        send(*arguments)

    monkeypatch.setattr(process, "send", send_after_killing)
    diff = stepper.finish()
    assert diff.ok, diff
    assert "failed once, but not again in a new process" in repr(diff)


def test_an_interrupt_ends_the_worker_and_leaves_the_session_usable(monkeypatch):
    session = gpuonnx.Session(CHAIN, "ort:cpu")
    worker = worker_of(session)

    def interrupted(pipe):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(process, "receive", interrupted)
        session.run(None, FEEDS)
    assert not worker.is_running()
    np.testing.assert_allclose(session.run(None, FEEDS)[0], np.exp(np.abs(FEEDS["x"])), rtol=1e-6)


def test_an_interrupt_between_requests_ends_the_worker_too():
    def interrupting(value):
        raise KeyboardInterrupt

    session = gpuonnx.Session(CHAIN, "ort:azure")
    worker = worker_of(session)
    with pytest.raises(KeyboardInterrupt):
        session.diff(FEEDS, patch={"a": interrupting})
    assert not worker.is_running()


def test_the_worker_ends_with_its_session_although_a_result_is_kept():
    with gpuonnx.Session(CHAIN, "ort:cpu") as session:
        worker = worker_of(session)
    assert not worker.is_running()
    session = gpuonnx.Session(CHAIN, "ort:azure")
    diff, worker = session.diff(FEEDS), worker_of(session)
    del session
    gc.collect()
    assert not worker.is_running()
    assert len(diff.table) == 3


def test_a_script_needs_no_main_guard_and_its_death_ends_the_worker(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import gpuonnx\nsession = gpuonnx.Session({str(demo.MODEL)!r}, 'ort:cpu')\n"
        "print(session._provider.runtime.pid, flush=True)\ninput()\n",
        encoding="utf-8",
    )
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    _, left = psutil.wait_procs([worker], timeout=10)
    assert all(orphan.status() == psutil.STATUS_ZOMBIE for orphan in left)


@pytest.mark.parametrize("x", [rand(0, 9 << 20), rand(0, 0, 3), np.array(7), np.array(["a", "é"], object)])
def test_tensors_cross_whole(x):
    model, feeds = one_node("Identity", x)
    (y,) = gpuonnx.Session(model, "ort:cpu").run(None, feeds)
    np.testing.assert_array_equal(y, x, strict=True)
    assert y.flags.writeable
