"""Providers in another interpreter: an old onnxruntime, and two providers that compile."""

import json
import subprocess
import sys
import venv

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx.cli import main
from tests.support.graphs import assert_passes, blamed, model_of, one_node, op, rand
from tests.support.other_builds import python_with

pytestmark = pytest.mark.slow

HTP_FLOAT16 = {"enable_htp_fp16_precision": True, "soc_model": 60}


def small_network():
    nodes = [
        op("Conv", "x w b", "features", pads=[1, 1, 1, 1]),
        op("Sigmoid", "features", "gate"),
        op("Mul", "features gate", "gated"),
        op("Flatten", "gated", "flat"),
        op("MatMul", "flat dense", "logits"),
        op("Softmax", "logits", "y"),
    ]
    feeds = {"x": rand(1, 1, 3, 8, 8)}
    weights = {"w": rand(2, 4, 3, 3, 3, scale=0.2), "b": rand(3, 4), "dense": rand(4, 256, 10, scale=0.1)}
    return model_of(nodes, feeds, weights), feeds


def test_another_interpreter_runs_its_own_onnxruntime_and_numpy():
    python = python_with("oldest")
    assert subprocess.run([python, "-I", "-c", "import onnx"], capture_output=True).returncode
    words = np.array([["a", "é"]], object)
    feeds = {"x": rand(1, 3, 2).T, "one": np.float32(2)[...], "none": np.zeros((0, 3), bool), "words": words}
    model = model_of([op("Identity", name, f"{name}_") for name in feeds], feeds, outputs="x_ one_ none_ words_")
    with gpuonnx.Session(model, "ort:cpu", python=python) as session:
        for got, given in zip(session.run(None, feeds), feeds.values(), strict=True):
            np.testing.assert_array_equal(got, given, strict=True)
        trace = session.trace(feeds)
    assert repr(session).endswith("onnxruntime 1.24.4")
    assert [build["version"] for build in trace.environment["onnxruntime"]["builds"]] == ["1.24.4"]


def test_a_wrong_interpreter_gets_an_error_that_names_it(tmp_path):
    model, _ = one_node("Relu", rand(1, 2))
    venv.create(tmp_path / "bare")
    with pytest.raises(gpuonnx.ProviderError, match=r"(?s)bare.*python.* cannot load onnxruntime.*No module named"):
        gpuonnx.Session(model, "ort:cpu", python=tmp_path / "bare" / "bin" / "python")
    for not_a_program in (tmp_path / "bare", tmp_path / "missing", "", 3):
        with pytest.raises(gpuonnx.InputError, match="not a program"):
            gpuonnx.Session(model, "ort:cpu", python=not_a_program)
    with pytest.raises(gpuonnx.InputError, match="does not take python="):
        gpuonnx.Session(model, "cpu", python=sys.executable)


def test_openvino_is_clean_says_that_it_runs_on_the_cpu_and_keeps_out_of_the_cache(tmp_path):
    model, feeds = small_network()
    options = {"load_config": json.dumps({"CPU": {"CACHE_DIR": str(tmp_path)}}), "disable_dynamic_shapes": True}
    with gpuonnx.Session(model, "ort:openvino", python=python_with("openvino"), provider_options=options) as session:
        session.trace(feeds)
        assert not list(tmp_path.iterdir())
        diff = session.diff(feeds)
    assert len(list(tmp_path.glob("*.blob"))) == 1  # the whole model, as the user's own program caches it
    assert diff.ok
    assert diff.coverage > 0.8
    assert "OpenVINO's CPU device (software: it runs on the CPU)" in str(diff)


def test_qnn_in_float16_passes_a_healthy_model_and_names_a_planted_fault():
    model, feeds = small_network()
    with gpuonnx.Session(model, "ort:qnn", python=python_with("qnn"), provider_options=HTP_FLOAT16) as session:
        healthy = session.diff(feeds)
        planted = {
            name: session.diff(feeds, patch={name: lambda x: x * 1.05}) for name in ("features", "gate", "logits")
        }
    assert_passes(healthy)
    assert "float16" in set(healthy.table.computed_in)
    assert "simulator (software" in healthy.device
    for name, diff in planted.items():
        assert [diff.trace._record.graph.producers[name].name] == [node for node, _ in blamed(diff)]


def test_qnn_runs_as_installed_and_a_model_that_it_leaves_to_the_cpu_is_said_to_run_there():
    feeds = {"x": rand(1, 2, 8)}
    for shape, is_left in (([2, 8], False), (["batch", 8], True)):  # QNN takes no dynamic shapes
        model = model_of([op("Relu", "x", "y")], feeds, dims={"x": shape})
        with gpuonnx.Session(model, "ort:qnn", python=python_with("qnn")) as session:
            diff = session.diff(feeds)
        assert_passes(diff)
        assert ("In the whole model, onnxruntime leaves 1 node on the CPU" in str(diff)) == is_left


@pytest.fixture(scope="module")
def dropped_nan():
    """A real fault: OpenVINO's Max drops a NaN."""
    model, feeds = one_node("Max", np.float32([np.nan, 1, 2]), np.float32([0, np.nan, 1]))
    config = {"session.use_deterministic_compute": True}
    with gpuonnx.Session(model, "ort:openvino", python=python_with("openvino"), session_config=config) as session:
        return session.diff(feeds)


def test_the_reproducer_runs_in_the_other_interpreter(dropped_nan, tmp_path):
    repro = dropped_nan.culprits[0].repro(tmp_path / "bug")
    assert repro.reproduced
    assert "onnxruntime 1.24.1 on the CPU" in repro.output
    assert "'session.use_deterministic_compute', '1'" in repro.script.read_text()
    assert "needs numpy onnxruntime-openvino==1.24.1" in repro.report.read_text().replace("_", "-")
    assert python_with("openvino") not in repro.script.read_text() + repro.report.read_text()


def test_keeping_a_node_on_the_cpu_is_reported_as_unavailable_where_it_has_no_effect(dropped_nan):
    workaround = dropped_nan.workaround()
    assert not workaround
    assert "Keeping a node on the CPU is unavailable" in workaround.message
    assert "keep 1 node" not in workaround.message


def test_a_saved_run_never_chooses_the_interpreter(tmp_path):
    """The interpreter is a script here, which leaves a mark whenever it runs."""
    mark, wrapper = tmp_path / "mark", tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\ntouch {mark}\nexec {python_with("openvino")} "$@"\n')
    wrapper.chmod(0o755)
    model, feeds = one_node("Max", np.float32([np.nan, 1]), np.float32([0, np.nan]))
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **feeds)
    files = f"{tmp_path}/m.onnx --inputs {tmp_path}/in.npz --save {tmp_path}/run"
    assert main(f"diff {files} --provider ort:openvino --python {wrapper} --session-config a.b=1".split()) == 1
    mark.unlink()
    culprit = gpuonnx.load(tmp_path / "run").culprits[0]
    repro = culprit.repro(tmp_path / "bug")
    assert "Not run" in repro.message
    assert "'a.b', '1'" in repro.script.read_text()
    with pytest.raises(gpuonnx.InputError, match="holds no code to run"):
        culprit.repro(tmp_path / "small", shrink=True)
    assert not mark.exists()


def test_nodes_that_openvino_refuses_only_as_gpuonnx_runs_them_are_not_blamed():
    """It cannot load an Unsqueeze whose axes are fed: those of a body's constant, or of a Scan's stack."""
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    rows (float[2, 3] x) => (float[2, 1, 3] y) {
        [scan] y = Scan <num_scan_inputs = 1, body = body (float[3] row) => (float[1, 3] tall) {
            axes = Constant <value = int64[1] {0}> ()
            [exp] grown = Exp(row)
            [lift] tall = Unsqueeze(grown, axes)
        }> (x)
    }""")
    with gpuonnx.Session(model, "ort:openvino", python=python_with("openvino")) as session:
        diff = session.diff()
    assert diff.ok
    reasons = diff.table.set_index("node").reason
    assert reasons["scan/iteration 0/lift"].startswith(
        "the unoptimized model runs with it, but alone it cannot be loaded"
    )
    assert "initialization: [OpenVINO-EP] Exception while Loading" in reasons["scan/iteration 0/lift"]
    assert reasons["scan/iteration 0/(layer 0)"].startswith("it is no node of the model")


def test_a_fault_of_only_the_session_that_uses_the_cache_names_the_cache(tmp_path, monkeypatch):
    """The fault is planted in the kept session's outputs."""
    model, feeds = one_node("Sigmoid", rand(1, 2, 8))
    options = {"cache_dir": str(tmp_path)}
    with gpuonnx.Session(model, "ort:openvino", python=python_with("openvino"), provider_options=options) as session:
        real = session._provider.run_original
        monkeypatch.setattr(
            session._provider, "run_original", lambda feeds, level=None: [real(feeds, level)[0] + (level is None)]
        )
        (finding,) = session.diff(feeds).culprits
    assert "a stale entry in your engine cache" in finding.message
