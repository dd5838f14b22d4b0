"""The real CUDA provider. It needs an NVIDIA GPU, onnxruntime-gpu and CUPTI, so plain pytest leaves it out."""

import json
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import gpuonnx
from tests.fixes.running import pasted, run_alone
from tests.support import reported_cases
from tests.support.cases import CASES
from tests.support.engines import assert_near
from tests.support.graphs import assert_as_node_by_node, assert_passes, blamed, ints, model_of, op, rand
from tests.support.hub import downloaded
from tests.support.language_models import decoder
from tests.support.minilm import padded_sentence
from tests.support.resnet import resnet_50

pytestmark = pytest.mark.spread
on_cuda = partial(gpuonnx.Session, provider="ort:cuda")
CAPTURE = {"enable_cuda_graph": True}

FAULTS = {
    "broadcast_min_rank9": [("Min_y", "error")],
    "layernorm_decomposed_fp16_outlier": [("Pow_squared", "overflow")],
    "slice_reverse_to_int64_max": [("Slice_part", "mismatch")],
}
MODELS = {
    "minilm": lambda: (downloaded("minilm"), padded_sentence()),
    "minilm-int8": lambda: (downloaded("minilm-int8"), padded_sentence()),
    "resnet-50": lambda: (resnet_50(), {"image": rand(0, 1, 3, 224, 224)}),
    "4-bit decoder": decoder,
    "4-bit decoder, padded": partial(decoder, lengths=(7, 3)),
}


@cache
def gpu_name():
    return subprocess.check_output(
        ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"], text=True
    ).strip()


@pytest.mark.parametrize("name", CASES)
def test_only_the_known_faults_are_found_in_the_hard_cases(name):
    model, feeds = CASES[name]()
    with on_cuda(model) as session:
        diff = assert_as_node_by_node(session, feeds)
    assert blamed(diff) == FAULTS.get(name, []), diff


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_is_healthy(name):
    model, feeds = MODELS[name]()
    with on_cuda(model) as session:
        diff = assert_as_node_by_node(session, feeds)
    assert diff.ok and not diff.culprits, diff


def test_results_name_the_gpu():
    feeds = {"x": rand(0, 4)}
    with on_cuda(model_of([op("Exp", "x", "y")], feeds)) as session:
        assert gpu_name() in session.diff(feeds).device


def test_the_doctor_passes():
    done = subprocess.run([sys.executable, "-m", "gpuonnx", "doctor", "--json"], capture_output=True, text=True)
    (test,) = (each for each in json.loads(done.stdout)["onnxruntime"]["providers"] if each["name"].startswith("CUDA"))
    assert (test["with_help"] or test["self_test"])["failure"] is None, test


def test_a_fault_that_onnxruntimes_cpu_shares_is_reproduced_and_has_no_workaround(tmp_path):
    model, feeds = CASES["slice_reverse_to_int64_max"]()
    with on_cuda(model) as session:
        diff = session.diff(feeds)
        written, found = diff.culprits[0].repro(tmp_path / "bug"), diff.workaround()
    code, output = run_alone(written.script, tmp_path)
    assert (code, "on the CPU: 'part' is float32[2, 6]" in output) == (1, True), output
    assert "No workaround was found" in str(found)


def test_a_fault_is_reproduced_and_worked_around_without_gpuonnx(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feeds = CASES["broadcast_min_rank9"]()
    Path("model.onnx").write_bytes(model.SerializeToString())
    with on_cuda("model.onnx") as session:
        diff = session.diff(feeds)
        written, found = diff.culprits[0].repro(tmp_path / "bug"), diff.workaround()
    assert written.reproduced, written
    code, output = run_alone(written.script, tmp_path)
    assert (code, "on the CPU: right" in output) == (1, True), output
    assert_near(pasted(found, feeds, tmp_path)[0], gpuonnx.Session(model, "cpu").run(None, feeds)[0])


def test_a_captured_graph_is_replayed_on_each_sample():
    model, samples = reported_cases.graph_capture_replay()
    with on_cuda(model, provider_options=CAPTURE) as session:
        diffs = list(session.diff(samples=samples).samples.values())
    for diff in diffs:
        assert_passes(diff)
    assert "first to capture its graph" in str(diffs[0])
    assert all("as a replay of the graph that an earlier run captured" in str(diff) for diff in diffs[1:])


@pytest.mark.parametrize("how", [{"provider_options": CAPTURE}, {"io_binding": True}])
def test_bound_runs_follow_new_values_and_new_shapes(how):
    model = model_of([op("Exp", "x", "y")], {"x": rand(0, 2, 3)}, dims={"x": ["n", 3]})
    with on_cuda(model, **how) as session:
        samples = [rand(seed, rows, 3) for seed, rows in enumerate([2, 2, 5, 2, 5, 2, 5])]
        outputs = [session.run(None, {"x": x})[0] for x in samples]
    for x, y in zip(samples, outputs, strict=True):
        np.testing.assert_allclose(y, np.exp(x), rtol=1e-5)


def test_a_value_frozen_into_the_captured_graph_is_found_reproduced_and_worked_around(tmp_path):
    """Slice reads its bounds on the host, so a replay keeps those of the first run."""
    samples = [{"x": rand(at, 8), "start": ints(at), "end": ints(at + 3)} for at in (0, 4)]
    model = model_of([op("Slice", "x start end", "part"), op("Exp", "part", "y")], samples[0])
    with on_cuda(model, io_binding=True) as session:
        assert session.diff(samples=samples).ok
    with on_cuda(model, provider_options=CAPTURE) as session:
        diff = session.diff(samples=samples)
    assert diff.samples[0].ok, diff
    (finding,) = diff.samples[1].culprits
    assert "It is right without graph capture" in finding.message
    assert finding.repro(tmp_path / "bug").reproduced
    assert diff.workaround().provider_options == {"enable_cuda_graph": "0"}


def test_gpu_time_goes_to_the_node_that_launched_the_work_and_not_to_the_copy_that_waits():
    feeds, size = {"x": rand(0, 1, 8192)}, 8192
    nodes = [
        op("Expand", "x shape", "wide"),
        op("MatMul", "wide wide", "product"),
        op("ReduceMax", "product axes", "largest"),
        op("Celu", "largest", "slow"),
        op("Neg", "slow", "y"),
    ]
    model = model_of(nodes, feeds, {"shape": ints(size, size), "axes": ints(0)})
    with on_cuda(model, provider_options={"use_tf32": 0}) as session:
        profile = session.profile(feeds)
    times = profile.nodes.set_index("node").gpu_ms
    assert (times[profile.nodes.query("placement == 'gpu'").node] > 0).all()
    assert times["MatMul_product"] > 0.8 * times.sum() > 10 * profile.transfers.ms.sum(skipna=False)
    assert "gemm" in profile.passes.set_index("node").kernel["MatMul_product"].lower()


@pytest.mark.parametrize("name", ["minilm", "resnet-50"])
def test_a_real_model_has_gpu_times_and_a_measured_arena(name, tmp_path):
    model, feeds = MODELS[name]()
    with on_cuda(model) as session:
        profile = session.profile(feeds)
    products = profile.nodes.query("op_type in ('MatMul', 'Conv')")
    assert (products.gpu_ms > 0).all() and not profile.transfers.ms.isna().any()
    assert profile.memory().peak_live <= profile.arena.in_use <= profile.arena.reserved
    assert "The simulation reserves" in repr(profile)
    profile.to_html(tmp_path / "profile.html")
    assert profile.plot().axes[0].get_xlabel() == "ms"
