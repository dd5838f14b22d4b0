"""Peaks and policies on graphs small enough to work out."""

import numpy as np
import pytest

import gpuonnx
from gpuonnx.runtime.profiling.buckets import dml_bucket, webgpu_bucket
from tests.support.graphs import ints, model_of, op, rand

KIB, MIB = 1 << 10, 1 << 20
# Each tensor takes 4,400 bytes, but y, which takes 8,800.
#   node      0    1        2    3    4       outputs
#   x         ---
#   a, flat   ------------------------
#   b                       -----
#   c                            ----------
#   y                                 ---------------
NODES = [
    op("Mul", "x w", "a"),
    op("Reshape", "a shape", "flat"),
    op("Neg", "flat", "b"),
    op("Sub", "flat b", "c"),
    op("Concat", "c c", "y", axis=0),
]
FEEDS = {"x": rand(0, 11, 100)}
W, T, Y = 400, 4400, 8800
MODEL = model_of(NODES, FEEDS, {"w": rand(1, 100), "shape": ints(-1)}, dims={"x": ["n", 100]})


@pytest.fixture(scope="module")
def profile():
    return gpuonnx.Session(MODEL).profile(FEEDS)


def test_each_buffer_is_listed_with_its_tensor_size_and_lifetime(profile):
    memory = profile.memory()
    table = memory.allocations[["tensor", "kind", "requested", "reserved", "birth", "death", "reused"]]
    assert sorted(table.values.tolist()) == [
        ["a", "activation", T, 5120, 0, 3, False],  # its view, flat, keeps it alive and has no buffer of its own
        ["b", "activation", T, 5120, 2, 3, True],
        ["c", "activation", T, 5120, 3, 4, False],
        ["w", "weight", W, W, 0, 5, False],
        ["x", "input", T, 5120, 0, 0, False],
        ["y", "activation", Y, 10240, 4, 5, False],
        ["y", "staging", Y, 10240, 5, 5, False],
    ]
    buffers = memory.allocations.set_index("tensor").buffer
    assert buffers["b"] == buffers["x"] != buffers["a"]
    assert (memory.simulated, memory.peak_live, memory.peak_node) == (False, W + 2 * Y, "(outputs)")
    assert (memory.peak_reserved, memory.hit_rate) == (W + 3 * 5120 + 2 * 10240, pytest.approx(1 / 6))
    assert memory.buckets.values.tolist() == [[5120, 4, 1, 0.25, T / 5120], [10240, 2, 0, 0, Y / 10240]]


def test_what_is_alive_at_a_node_and_at_the_peak(profile):
    memory = profile.memory()
    assert sorted(memory.alive("Sub_c").tensor) == ["a", "b", "c", "w"]
    assert list(memory.alive("Reshape_flat").tensor) == ["a", "w"]
    assert list(memory.alive().kind) == ["activation", "staging", "weight"]
    assert memory.alive().requested.sum() == memory.peak_live
    with pytest.raises(gpuonnx.InputError, match="Did you mean 'Sub_c'"):
        memory.alive("Sub_C")


@pytest.mark.parametrize("cap", [0, 6000, 16_000, 1 << 30])
def test_measured_bytes_are_those_asked_of_the_device_and_a_replay_agrees(ledger, cap):
    session = gpuonnx.Session(MODEL, pool_limit=cap)
    profile = session.profile(FEEDS)
    session.trim()
    ledger.created.clear()
    ledger.peak = 0
    session.run(None, FEEDS)
    for memory in (profile.memory(), profile.memory("wgpu")):
        new = memory.allocations.query("not reused and kind != 'weight'")
        assert (list(new.reserved), memory.peak_reserved) == (ledger.created, ledger.peak)


@pytest.mark.parametrize(
    ("policy", "switches", "reserved"),
    [
        ("exact", {}, W + 2 * Y),
        ("exact", {"pooling": True}, W + 3 * T + 2 * Y),
        ("ort:dml", {}, W + 4 * 64 * KIB),  # y takes b's buffer, and staging has its own
        ("ort:dml", {"pooling": False}, W + 3 * 64 * KIB),
        ("ort:dml", {"round_weights": True}, 5 * 64 * KIB),
        ("ort:dml", {"round_activations": False}, W + 2 * Y),  # a buffer that fits no bucket is not kept
        ("ort:webgpu", {}, W + 3 * 8 * KIB + 2 * 16 * KIB),
        ("ort:webgpu", {"pooling": False}, W + 2 * 16 * KIB),
        ("ort:webgpu", {"round_weights": True}, 512 + 3 * 8 * KIB + 2 * 16 * KIB),
        (None, {"pooling": False}, W + 2 * 10240),
    ],
)
def test_each_policy_reserves_what_its_rules_say(profile, policy, switches, reserved):
    memory = profile.memory(policy, **switches)
    assert (memory.peak_reserved, memory.peak_live, memory.simulated) == (reserved, W + 2 * Y, True)
    assert "(simulated)" in repr(memory)
    columns = ["tensor", "requested", "birth", "death"]
    assert memory.allocations[columns].equals(profile.memory().allocations[columns])


def test_policies_stand_side_by_side(profile):
    table = profile.policies()
    assert list(table.policy) == [
        "measured",
        *(f"{name} (simulated)" for name in ("ort:dml", "ort:webgpu", "ort:cuda", "exact")),
    ]
    assert (list(table.created), set(table.peak_live)) == ([5, 4, 5, 0, 6], {W + 2 * Y})  # the weight opens the arena
    assert list(profile.policies(pooling=False).created) == [5, 6, 6, 6, 6, 6]


def test_bucket_edges():
    assert [dml_bucket(size) for size in (0, 64 * KIB, 64 * KIB + 1)] == [64 * KIB, 64 * KIB, 128 * KIB]
    sizes = {
        1: 64,
        513: 2 * KIB,
        MIB: MIB,
        8 * MIB + 1: 12 * MIB,
        32 * MIB + 1: 44_236_800,
        160 * MIB + 1: 160 * MIB + 16,
    }
    assert {size: webgpu_bucket(size) for size in sizes} == sizes


def test_ort_webgpu_keeps_only_50_idle_buffers_of_8_kib():
    feeds, names = {"x": rand(0, 2048)}, [f"t{at}" for at in range(60)]
    nodes = [*(op("Neg", "x", name) for name in names), op("Concat", " ".join(names), "y", axis=0)]
    table = gpuonnx.Session(model_of(nodes, feeds)).growth([feeds, feeds]).table.set_index(["policy", "run"])
    assert table.created["ort:webgpu (simulated)"].tolist() == [61 + 2, 11]
    assert table.created["ort:dml (simulated)"].tolist() == table.created["measured"].tolist() == [61 + 2, 0]


def test_growth_follows_one_pool_over_changing_shapes(ledger):
    series = [{"x": rand(0, count, 100)} for count in (11, 22, 11)]
    growth = gpuonnx.Session(MODEL).growth(series)
    measured = growth.table.query("not simulated")
    first = 3 * 5120 + 2 * 10240
    both = first + 2 * 10240 + 2 * 20480  # one buffer of 10,240 bytes is there already
    assert measured[["peak_live", "peak_reserved", "idle", "created"]].values.tolist() == [
        [W + 2 * Y, W + first, first, 5],
        [W + 4 * Y, W + both, both, 4],
        [W + 2 * Y, W + both, both, 0],
    ]
    assert ledger.peak == W + both
    assert "ort:dml (simulated): 256.4 KiB in the first, 256.4 KiB in the last" in repr(growth)


def test_a_model_without_elements_has_a_profile():
    profile = gpuonnx.Session(MODEL).profile({"x": np.zeros((0, 100), np.float32)})
    assert set(profile.memory().allocations.query("kind != 'weight'").requested) == {0}
    assert profile.transfers.empty


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda profile: profile.memory("dml"),
            "The policies are 'wgpu', 'ort:dml', 'ort:webgpu', 'ort:cuda', 'exact'",
        ),
        (lambda profile: profile.memory(pooling="off"), "pooling is 'off', but must be True or False"),
        (lambda profile: profile.policies(rounding=False), "There is no switch 'rounding'"),
        (lambda profile: profile.totals("layer"), "must be 'op_type' or 'scope'"),
        (lambda profile: profile.totals("scope", 0), "depth is 0"),
        (lambda _: gpuonnx.Session(MODEL).growth(FEEDS), "a list with the feeds of each run"),
        (lambda _: gpuonnx.Session(MODEL).growth([]), "at least one"),
    ],
)
def test_bad_arguments_are_named(profile, call, message):
    with pytest.raises(gpuonnx.InputError, match=message):
        call(profile)
