"""The pool's event log shows what a run really asks of the device."""

import gc
from collections import Counter

import numpy as np
import pytest
import wgpu

import gpuonnx
from gpuonnx.providers.wgpu.device.adapters import choose_adapter
from gpuonnx.providers.wgpu.device.device import open_device
from gpuonnx.providers.wgpu.device.pool import Pool, Purpose
from tests.support.graphs import ints, model_of, op, rand

NODES = [
    op("MatMul", "x w", "a"),
    op("Reshape", "a flat", "b"),
    op("Neg", "b", "c"),
    op("Abs", "c", "d"),
    op("Exp", "d", "y"),
]
FEEDS = {"x": rand(0, 10, 10, scale=0.1)}


@pytest.fixture
def session():
    return gpuonnx.Session(model_of(NODES, FEEDS, {"w": rand(1, 10, 10), "flat": ints(-1)}, dims={"x": ["n", 10]}))


def events_of_run(session, feeds):
    events = session._provider.stream.pool.events = []
    session.run(None, feeds)
    return list(events)


def test_tensors_stay_on_the_gpu_and_are_freed_after_their_last_use(session):
    events = events_of_run(session, FEEDS)
    leases = [event for event in events if event.action in ("create", "reuse")]
    assert [(event.action, event.purpose.kind, event.purpose.tensor) for event in leases] == [
        ("create", "activation", "a"),
        ("create", "input", "x"),
        ("create", "weight", "w"),
        ("reuse", "activation", "c"),
        ("reuse", "activation", "d"),
        ("reuse", "activation", "y"),
        ("create", "staging", "results"),  # ready for a replay
        ("reuse", "staging", "y"),
    ]
    assert {(event.purpose.kind == "weight", event.requested, event.reserved) for event in leases} == {
        (True, 400, 400),
        (False, 400, 512),
    }
    assert Counter(event.action for event in events)["release"] == 7


def test_a_second_run_creates_no_buffer_and_a_new_shape_no_pipeline(session):
    session.run(None, FEEDS)
    compiled = open_device(session.adapter).pipeline.cache_info().misses
    assert {event.action for event in events_of_run(session, FEEDS)} == {"reuse", "release"}
    session.run(None, {"x": rand(0, 13, 10, scale=0.1)})
    assert open_device(session.adapter).pipeline.cache_info().misses == compiled


def test_idle_buffers_are_capped():
    pool = Pool(open_device(choose_adapter()).native, idle_limit=2048)
    pool.events = []
    leases = [pool.lease(1024, Purpose("scratch", "")) for _ in range(3)]
    leases.clear()
    assert [event.action for event in pool.events][3:] == ["release", "release", "release", "drop"]
    assert pool.idle_bytes == 2048


def test_an_interrupted_readback_leaves_the_session_usable(session, monkeypatch):
    expected = session.run(None, FEEDS)

    def interrupted(buffer, *arguments):
        buffer.map_async(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(wgpu.GPUBuffer, "map_sync", interrupted)
        session.run(None, FEEDS)
    np.testing.assert_array_equal(session.run(None, FEEDS), expected)


def test_readback_larger_than_one_staging_buffer():
    feeds = {"x": np.random.default_rng(0).integers(0, 256, (33 << 20) + 3, np.uint8)}
    np.testing.assert_array_equal(
        gpuonnx.Session(model_of([op("Identity", "x", "y")], feeds)).run(None, feeds)[0], feeds["x"]
    )


def test_a_buffer_that_dies_in_a_reference_cycle_comes_back_whole():
    pool = Pool(open_device(choose_adapter()).native)
    pool.events = []
    cycle = [pool.lease(1024, Purpose("scratch", ""))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    again = pool.lease(1024, Purpose("scratch", ""))
    assert pool.events[-1].action == "reuse"
    assert again.buffer._internal is not None  # binding a released buffer aborts the process
