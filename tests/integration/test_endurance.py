import gc
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import gpuonnx
from gpuonnx.providers.wgpu.device.pool import Pool
from tests import ROOT
from tests.integration.endurance import MODEL, USES, X
from tests.support.odd_models import FEEDS, clean


def survives_in_silence(*arguments):
    command = [sys.executable, "-m", "tests.integration.endurance", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert (done.returncode, done.stdout + done.stderr) == (0, ""), done.stderr


@pytest.mark.parametrize(("abuse", "count"), [("interrupts", 100), ("leaks", 500), ("threads", 60)])
def test_on_our_kernels(abuse, count):
    survives_in_silence(abuse, "wgpu", count)


@pytest.mark.parametrize(("abuse", "count"), [("interrupts", 4), ("leaks", 500), ("threads", 8)])
def test_on_onnxruntime(webgpu, abuse, count):
    survives_in_silence(abuse, "ort:webgpu", count)


@pytest.mark.parametrize("use", USES)
def test_no_gpu_object_is_left_to_the_garbage_collector(use):
    """It would be freed in the caller's code, where its finalizer can swallow an interrupt."""
    session = gpuonnx.Session(MODEL)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        use(session, X)
        gc.collect()
        assert [each for each in gc.garbage if type(each).__module__.startswith("wgpu")] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


@pytest.mark.parametrize(("times", "is_finished"), [(1, True), (2, False)])
def test_an_interrupt_waits_for_the_pool_but_a_second_does_not(monkeypatch, times, is_finished):
    create, finished, usual = Pool._create, [], signal.getsignal(signal.SIGINT)

    def interrupted(*arguments):
        monkeypatch.undo()
        for _ in range(times):
            signal.raise_signal(signal.SIGINT)
        finished.append(True)
        return create(*arguments)

    session = gpuonnx.Session(clean())
    monkeypatch.setattr(Pool, "_create", interrupted)
    with pytest.raises(KeyboardInterrupt):
        session.diff(FEEDS)
    assert bool(finished) == is_finished
    assert signal.getsignal(signal.SIGINT) is usual
    assert session.diff(FEEDS).ok


def test_an_interrupt_that_is_swallowed_while_a_table_is_built_still_arrives(monkeypatch):
    def swallowing(table, dtypes):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return table

    profile = gpuonnx.Session(clean()).profile(FEEDS)
    monkeypatch.setattr("pandas.DataFrame.astype", swallowing)
    with pytest.raises(KeyboardInterrupt):
        len(profile.nodes)
