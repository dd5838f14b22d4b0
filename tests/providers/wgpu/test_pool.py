"""What `Session.run` asks of the device over many runs, and when the device has no more."""

import numpy as np
import pytest

import gpuonnx
from gpuonnx import demo
from tests.support.graphs import blamed, model_of, op, rand

KIB = 1024
WEIGHT = rand(1, 16, 16)  # 1 KiB
NODES = [op("MatMul", "x w", "a"), op("Relu", "a", "b"), op("Add", "a b", "y")]


def rows(count):
    """64 bytes a row."""
    return {"x": rand(count, count, 16)}


def session_of(**options):
    return gpuonnx.Session(model_of(NODES, rows(1), {"w": WEIGHT}, dims={"x": ["n", 16]}), **options)


def check_run(session, feeds):
    product = feeds["x"] @ WEIGHT
    np.testing.assert_allclose(session.run(None, feeds)[0], product + np.maximum(product, 0), atol=1e-4)


def test_a_second_run_at_the_same_shapes_creates_no_buffer(ledger):
    session = session_of()
    check_run(session, rows(64))
    assert sorted(ledger.created) == [KIB, *[4 * KIB] * 4]  # the weight; a, b and y; staging
    for _ in range(3):
        check_run(session, rows(64))
    assert len(ledger.created) == 5


def test_200_runs_at_varying_lengths_stay_within_the_cap(ledger):
    cap = 200 * KIB
    session = session_of(pool_limit=cap)
    for count in np.random.default_rng(0).integers(1, 512, 200):
        check_run(session, rows(count))
        assert ledger.held <= WEIGHT.nbytes + cap
    assert sum(ledger.created) > 3 * cap  # so it was the cap that held it back
    assert ledger.held > cap / 2


def test_a_pool_that_other_shapes_have_filled_still_serves_a_second_run(ledger):
    session = session_of(pool_limit=128 * KIB)
    for count in (100, 150, 200, 250, 400):
        check_run(session, rows(count))
    ledger.created.clear()
    check_run(session, rows(400))
    assert ledger.created == []


def test_trim_gives_back_all_but_the_weights(ledger):
    session = session_of()
    for _ in range(3):
        check_run(session, rows(64))
    assert (session.trim(), ledger.held, session.trim()) == (16 * KIB, KIB, 0)
    check_run(session, rows(64))


def test_with_a_cap_of_zero_nothing_is_kept(ledger):
    session = session_of(pool_limit=0)
    for _ in range(3):
        check_run(session, rows(64))
        assert ledger.held == KIB


def test_no_cap_means_the_default_one():
    session = gpuonnx.Session(demo.MODEL, pool_limit=None)
    assert session._provider.stream.pool.idle_limit == 1 << 30


@pytest.mark.parametrize("limit", [-1, 1.5, "1 GiB"])
def test_a_cap_must_be_a_number_of_bytes(limit):
    with pytest.raises(gpuonnx.InputError, match="whole number of bytes"):
        session_of(pool_limit=limit)


def test_running_out_of_memory_is_an_error_at_the_node_with_the_largest_live_tensors(ledger):
    session = session_of()
    ledger.capacity = 10 * KIB  # the weight and two tensors, but Add needs a third
    for measure in (lambda feeds: session.run(None, feeds), session.profile):
        with pytest.raises(gpuonnx.NodeError) as raised:
            measure(rows(64))
        assert raised.value.node == "Add_y"
        assert "cannot allocate 4,096 bytes: Not enough memory left" in str(raised.value)
        assert "This session holds 9 KiB" in str(raised.value)
        assert "'a' (activation, 4 KiB), 'b' (activation, 4 KiB), 'w' (weight, 1 KiB)" in str(raised.value)
    check_run(session, rows(16))  # while the exception is still held, as a notebook holds it


@pytest.mark.parametrize(("on_cpu", "node"), [([], "Add_y"), (["Neg"], "Neg_z")])
def test_no_room_to_read_a_tensor_back_is_an_error_at_a_node_too(ledger, on_cpu, node):
    nodes = [op("Add", "w w2", "y"), op("Neg", "y", "z")][: 1 + len(on_cpu)]
    model = model_of(nodes, {"w": WEIGHT}, {"w2": WEIGHT}, outputs="w " + nodes[-1].output[0])
    ledger.capacity = 3 * KIB
    with pytest.raises(gpuonnx.NodeError, match="cannot allocate 1,024 bytes") as raised:
        gpuonnx.Session(model, on_cpu=on_cpu).run(None, {"w": WEIGHT})
    assert raised.value.node == node


def test_a_diff_goes_on_after_a_node_that_does_not_fit(ledger):
    nodes = [op("Concat", "x x x x x x x x", "wide", axis=0), op("Neg", "x", "y")]
    session = gpuonnx.Session(model_of(nodes, rows(64), outputs="wide y"))
    ledger.capacity = 20 * KIB
    diff = session.diff(rows(64))
    assert blamed(diff) == [("Concat_wide", "error")]
    assert "cannot allocate 32,768 bytes" in diff.culprits[0].message
    assert list(diff.table.verdict) == ["error", "ok"]


def test_the_idle_buffers_of_every_session_go_before_a_node_fails(ledger):
    first, second = session_of(), session_of()
    for _ in range(3):
        check_run(first, rows(64))
        check_run(second, rows(32))
    ledger.capacity = 2 * KIB + 4 * 5 * KIB
    check_run(second, rows(80))
    assert ledger.held == ledger.capacity
