"""A second run at the same shapes is a replay, and must match the run that the executor would have made."""

from itertools import pairwise

import numpy as np
import pytest
from onnx import parser

import gpuonnx
from gpuonnx import demo
from gpuonnx.providers.wgpu.provider import WgpuProvider
from tests.runtime.test_control_flow import BRANCHES, FUNCTIONS, HEADER, LOOP, SCAN
from tests.support.graphs import ints, model_of, op, rand


@pytest.fixture
def executed(monkeypatch):
    """The nodes whose kernels have been called."""
    names, execute = [], WgpuProvider.execute

    def counted(provider, node, *rest):
        names.append(node.name)
        return execute(provider, node, *rest)

    monkeypatch.setattr(WgpuProvider, "execute", counted)
    return names


def is_replayed(model, first, second, executed, **options):
    """Asserts that after `first`, a run and a trace of `second` are those of a new Session."""
    session = gpuonnx.Session(model, **options)
    expected = gpuonnx.Session(model, **options).trace(second)
    session.run(None, first)
    executed.clear()
    outputs, trace = session.run(None, second), session.trace(second)
    assert list(trace) == list(expected)
    assert trace._record.environment.keys() == expected._record.environment.keys()
    assert trace.table.equals(expected.table)
    for name in expected:
        np.testing.assert_array_equal(trace[name], expected[name], strict=True)
    for name, value in zip(session._graph.outputs, outputs, strict=True):
        np.testing.assert_array_equal(value, expected[name], strict=True)
    return not executed


def test_a_transformer_is_replayed_bit_for_bit(executed):
    first, second = (gpuonnx.Session(demo.MODEL, "cpu").trace(seed=seed).feeds for seed in (1, 2))
    assert is_replayed(demo.MODEL, first, second, executed)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    ("nodes", "first", "second", "replayed"),
    [
        ([op("Gather", "w i", "y")], {"i": ints(0, 1)}, {"i": ints(5, -1)}, True),
        ([op("Neg", "i", "j"), op("Gather", "w j", "y")], {"i": ints(0, 1)}, {"i": ints(5, -1)}, True),
        ([op("Shape", "i", "s"), op("Add", "i s", "a"), op("Add", "a s", "y")], {"i": ints(0)}, {"i": ints(5)}, True),
        ([op("ScatterElements", "w i x", "y")], {"i": ints(0), "x": floats(7)}, {"i": ints(3), "x": floats(8)}, True),
        ([op("Identity", "x", "y")], {"x": floats()}, {"x": floats()}, True),
        ([op("Not", "x", "y")], {"x": ints(0, 1, 0) > 0}, {"x": ints(1, 1, 0) > 0}, True),
        ([op("Reshape", "w i", "y")], {"i": ints(2, 3)}, {"i": ints(3, 2)}, False),
        ([op("Abs", "i", "j"), op("Reshape", "w j", "y")], {"i": ints(2, 3)}, {"i": ints(3, 2)}, False),
        ([op("NonZero", "i", "y")], {"i": ints(0, 1)}, {"i": ints(1, 1)}, False),
        ([op("Shape", "w", "y"), op("Neg", "w", "n")], {"w": rand(1, 6)}, {"w": rand(2, 6)}, True),
    ],
)
def test_only_what_holds_for_any_values_is_replayed(executed, nodes, first, second, replayed):
    assert is_replayed(model_of(nodes, first, {"w": rand(0, 6)}), first, second, executed) == replayed


def test_one_array_fed_twice_is_still_two_feeds(executed):
    same = rand(0, 4)
    model = model_of([op("Sub", "a b", "y")], {"a": same, "b": same})
    assert is_replayed(model, {"a": same, "b": same}, {"a": rand(1, 4), "b": rand(2, 4)}, executed)


@pytest.mark.parametrize(
    ("text", "first", "second", "replayed"),
    [
        (BRANCHES, {"x": rand(0, 3), "threshold": np.float32(-9)}, {"threshold": np.float32(9)}, False),
        (LOOP, {"x": rand(0, 3), "trips": np.int64(0), "limit": np.float32(9)}, {"trips": np.int64(2)}, False),
        (SCAN, {"start": rand(0, 2), "x": rand(1, 2, 3)}, {"x": rand(2, 2, 3)}, True),
        (FUNCTIONS, {"x": rand(0, 3)}, {"x": rand(1, 3)}, True),
    ],
    ids=["If", "Loop", "Scan", "functions"],
)
def test_bodies(executed, text, first, second, replayed):
    assert is_replayed(parser.parse_model(HEADER + text), first, first | second, executed) == replayed


@pytest.mark.parametrize("kind", ["Identity", "Neg"])
def test_a_bad_index_fails_as_in_a_first_run(kind):
    model = model_of([op(kind, "i", "j"), op("Gather", "w j", "y")], {"i": ints(0)}, {"w": rand(0, 6)})
    session = gpuonnx.Session(model)
    good = session.run(None, {"i": ints(1)})
    with pytest.raises(gpuonnx.NodeError, match=r"(?s)Gather_y.*must be in \[-6, 5\]"):
        session.run(None, {"i": ints(9)})
    with pytest.warns(UserWarning, match="Gather_y"):
        assert "y" not in session.trace({"i": ints(9)})
    np.testing.assert_array_equal(session.run(None, {"i": ints(1)}), good)


FIRST, SECOND = {"x": rand(0, 9)}, {"x": rand(1, 9)}
CHAIN = model_of([op("Neg", "x", "a"), op("Abs", "a", "b"), op("Sqrt", "b", "y")], FIRST)


def test_nodes_on_the_cpu_and_users_kernels_run_each_time(executed):
    assert not is_replayed(CHAIN, FIRST, SECOND, executed, on_cpu=["Abs"])
    session = gpuonnx.Session(CHAIN)
    session.run(None, FIRST)
    session.register(gpuonnx.kernel("", "Sqrt")(lambda ctx, x: x))
    np.testing.assert_array_equal(session.run(None, FIRST)[0], abs(FIRST["x"]))


def test_a_replay_spares_the_tensors_of_a_paused_run():
    session = gpuonnx.Session(CHAIN)
    session.run(None, FIRST)
    paused = session.step(FIRST)
    paused.next()
    session.run(None, SECOND)
    assert paused.finish().ok


def test_a_trimmed_pool_erases_its_recordings(executed):
    assert not is_replayed(CHAIN, FIRST, SECOND, executed, pool_limit=0)
    session = gpuonnx.Session(CHAIN)
    expected = session.run(None, FIRST)
    session.trim()
    executed.clear()
    np.testing.assert_array_equal(session.run(None, FIRST), expected)
    assert len(executed) == 3


def test_results_are_the_callers_own():
    nodes = [op("Neg", "x", "y"), op("Identity", "y", "same"), op("Shape", "x", "shape")]
    session = gpuonnx.Session(model_of(nodes, FIRST, outputs="y same shape"))
    for _ in range(3):
        y, same, shape = session.run(None, FIRST)
        y[:] = 0
        assert (same == -FIRST["x"]).all()
        assert shape.tolist() == [9]
        shape[:] = 0


def test_a_trace_larger_than_the_ring_of_staging_buffers(executed):
    first, second = ({"x": rand(seed, 3_000_001)} for seed in (0, 1))
    model = model_of([op("Add", f"{a} x", b) for a, b in pairwise("xabcdefy")], first)
    assert is_replayed(model, first, second, executed)
