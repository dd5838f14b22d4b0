"""The device is really lost here: a kernel destroys it."""

import numpy as np
import pytest

import gpuonnx
from gpuonnx.providers.wgpu.device.adapters import choose_adapter
from gpuonnx.providers.wgpu.device.device import open_device
from tests.support.graphs import blamed, verdicts
from tests.support.odd_models import EXPECTED, FEEDS, clean


def lose():
    open_device(choose_adapter()).native.destroy()


def session_that_loses(times):
    left = iter(range(times))

    @gpuonnx.kernel("", "Add")
    def add(ctx, a, b):
        if next(left, None) is not None:
            lose()
        return ctx.op("Add", a, b)

    return gpuonnx.Session(clean(), kernels=[add])


def assert_usable(session):
    np.testing.assert_allclose(session.run(None, FEEDS)[0], EXPECTED, atol=1e-6)


def test_one_loss_blames_no_node_and_is_reported():
    diff = session_that_loses(1).diff(FEEDS)
    assert (diff.ok, diff.coverage) == (True, 1)
    assert "device was lost at the Add node 'Add_a'" in repr(diff)


def test_a_node_that_loses_a_new_device_too_is_the_culprit_and_the_run_goes_on():
    session = session_that_loses(2)
    diff = session.diff(FEEDS)
    assert verdicts(diff) == {"MatMul_m": "ok", "Add_a": "error", "Relu_y": "ok"}
    assert "the device was lost, and so was a new one" in diff.culprits[0].message
    np.testing.assert_allclose(diff.trace["y"], EXPECTED, atol=1e-6)
    assert_usable(session)


@pytest.mark.parametrize("call", [lambda s: s.run(None, FEEDS), lambda s: s.profile(FEEDS)], ids=["run", "profile"])
def test_a_run_that_keeps_no_tensors_raises(call):
    session = session_that_loses(1)
    with pytest.raises(gpuonnx.DeviceLost, match="opened it again"):
        call(session)
    assert_usable(session)


def test_a_trace_that_cannot_go_on_keeps_what_it_captured():
    session = session_that_loses(1)
    with pytest.raises(gpuonnx.DeviceLost) as raised:
        session.trace(FEEDS, capture="Relu")
    assert list(raised.value.partial.table.node) == ["MatMul_m"]


def test_a_loss_between_calls_reaches_neither_a_warm_session_nor_a_paused_stepper():
    warm, paused = gpuonnx.Session(clean()), gpuonnx.Session(clean()).step(FEEDS).next()
    for _ in range(3):
        assert_usable(warm)
    lose()
    assert_usable(warm)
    assert blamed(paused.finish()) == []
