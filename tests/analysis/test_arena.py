"""The simulated arena beside the real one: onnxruntime's CPU provider uses the same class as its CUDA provider."""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import gpuonnx
from gpuonnx.analysis.profile.arena import Arena
from gpuonnx.providers.ort.profile import events
from tests.support.graphs import ints, model_of, op, rand

MIB = 1 << 20
FEEDS = {"x": np.ones(1, np.float32)}


def branching(seed, count=24):
    """Each node makes a tensor of a size of its own from two earlier ones, so that lifetimes overlap."""
    rng = np.random.default_rng(seed)
    nodes, weights, lengths, reads = [], {}, {}, {}
    for at in range(count):
        name = f"t{at}"
        if at % 3 == 2:
            reads[name] = [f"t{at - 1}", f"t{rng.integers(max(0, at - 8), at - 1)}"]
            lengths[name] = sum(lengths[read] for read in reads[name])
            nodes.append(op("Concat", " ".join(reads[name]), name, axis=0))
        else:
            reads[name], lengths[name] = [], int(2 ** rng.uniform(4, 20))
            weights[f"{name}_shape"] = ints(lengths[name])
            nodes.append(op("Expand", f"x {name}_shape", name))
    reads["y"] = [name for name in lengths if not any(name in each for each in reads.values())]
    lengths["y"] = sum(lengths[read] for read in reads["y"])
    nodes.append(op("Concat", " ".join(reads["y"]), "y", axis=0))
    return model_of(nodes, FEEDS, weights), lengths, reads


@pytest.mark.parametrize("seed", range(8))
def test_every_step_takes_the_bytes_that_the_real_arena_does(seed, tmp_path):
    model, lengths, reads = branching(seed)
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_reuse = False
    session = ort.InferenceSession(model.SerializeToString(), options)
    session.run(None, FEEDS)
    ran = [event for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]
    order = [event["name"].split("_")[1] for event in ran]
    arena, extents, real, simulated = Arena(doubles=True), {}, [], []
    for at, (name, event) in enumerate(zip(order, ran, strict=True)):
        extents[name] = arena.take(4 * lengths[name])
        simulated.append((arena.in_use, arena.held))
        real.append((int(event["args"]["mem_bytes_in_use"]), int(event["args"]["mem_arena_held"])))
        for read in reads[name]:
            if not any(read in reads[later] for later in order[at + 1 :]):
                arena.give_back(extents.pop(read))
    assert len(set(np.ravel(np.subtract(real, simulated)))) == 1  # the weights, which are outside its regions


@pytest.mark.parametrize("seed", range(3))
def test_a_profile_shows_the_measured_arena_beside_its_replay(seed, monkeypatch):
    monkeypatch.setattr(events, "CPU", "")  # so that the CPU provider's nodes and arena count as a GPU's
    config = {"session.use_device_allocator_for_initializers": "1"}
    with gpuonnx.Session(branching(seed)[0], "ort:cpu", session_config=config) as session:
        profile = session.profile(FEEDS)
    memory = profile.memory()
    assert memory.peak_live < profile.arena.in_use < profile.arena.reserved == memory.peak_reserved
    assert "Memory, ort:cuda, round_weights=False (simulated)" in repr(profile)
    assert "The simulation reserves within 1% of that." in repr(profile)
    assert profile.to_dict()["arena"] == {"in_use": profile.arena.in_use, "reserved": profile.arena.reserved}


def test_the_switches_and_growth_of_the_arena():
    def feeds(rows):
        return {"x": rand(0, rows, 1024)}

    nodes = [op("Mul", "x w", "a"), op("Neg", "a", "y")]
    session = gpuonnx.Session(model_of(nodes, feeds(96), {"w": rand(1, 1024)}, dims={"x": ["n", 1024]}))
    profile, size, weight = session.profile(feeds(96)), 96 * 4096, 4096
    assert profile.arena is None
    assert profile.memory("ort:cuda").peak_reserved == MIB + 2 * MIB  # a repeated run holds x, a and y at once
    assert profile.memory("ort:cuda", round_weights=False).peak_reserved == weight + MIB + 2 * MIB
    assert profile.memory("ort:cuda", round_activations=False).peak_reserved == weight + 3 * size
    assert profile.memory("ort:cuda", pooling=False).peak_reserved == weight + 2 * size
    growth = session.growth([feeds(8), feeds(700), feeds(8)]).table.query("policy == 'ort:cuda (simulated)'")
    assert list(growth.peak_reserved) == [MIB, MIB + 2 * 4 * MIB, MIB + 2 * 4 * MIB]
