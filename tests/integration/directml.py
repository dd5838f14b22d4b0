"""The real DirectML, on Windows Python under Wine. `.ci/windows` runs each class as a part; plain pytest runs none."""

import json
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import gpuonnx
from gpuonnx import demo
from gpuonnx.analysis.diff.judge import Judge
from tests.decoding.test_workers import running_workers
from tests.fixes.running import pasted, run_alone
from tests.providers.ort import test_isolation as isolation
from tests.support.cases import CASES
from tests.support.decoders import decoder_only, greedy
from tests.support.engines import assert_near
from tests.support.graphs import assert_as_node_by_node, blamed
from tests.support.pe_files import write_pe

# Without a device_id, onnxruntime wants DXCore, which is a stub in Wine.
on_directml = partial(gpuonnx.Session, provider="ort:dml", adapter=0)

# The culprits of each case that has any. A wrong value may be Wine's and not DirectML's.
FAULTS = {
    "averagepool_asymmetric_pads_ceil_mode": [("AveragePool_y", "mismatch")],
    "broadcast_min_rank9": [("Min_y", "error")],
    "layernorm_decomposed_fp16_outlier": [("Pow_squared", "overflow")],
    "min_max_propagate_nan": [("Max_floor", "mismatch")],
    "pow_negative_base_whole_exponent": [("Pow_y", "mismatch")],
    # In these two, the values are those of a float16 sum that stops at 65,504.
    "residual_layernorm_fp16_large_activations": [("LayerNormalization_y", "mismatch")],
    "softmax_fp16_long_flat_row": [("Softmax_y", "mismatch")],
    "split_inside_fusable_block": [("Mul_gated", "mismatch")],  # a group is named by its last node
}


@cache
def diff_of(name):
    model, feeds = CASES[name]()
    with on_directml(model) as session:
        return session.diff(feeds)


def command(*arguments):
    """The exit code and output of the installed wheel's command line."""
    line = [sys.executable, "-P", "-m", "gpuonnx", *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace")
    return done.returncode, done.stdout if done.returncode < 2 else done.stdout + done.stderr


class TestDemo:
    def test_it_goes_on_to_the_adapter_that_opens_and_finds_the_flaw(self):
        """wgpu lists Wine's device first under D3D12, and can open it only through Vulkan."""
        code, output = command("demo")
        assert code == 0, output
        assert "mismatch: Softmax node '/attention/Softmax'" in output
        assert "(software adapter, Vulkan), since " in output

    def test_an_adapter_that_is_named_is_not_replaced(self):
        with pytest.raises(gpuonnx.AdapterError, match=r"(?s)D3D12\) cannot be opened.*also has.*Vulkan"):
            gpuonnx.Session(demo.MODEL, adapter="d3d12")


class TestDoctor:
    def test_directml_passes_and_a_stale_copy_beside_an_application_is_named(self, tmp_path):
        shutil.copy(Path(onnxruntime.__path__[0], "capi", "onnxruntime.dll"), tmp_path)
        stale = write_pe(tmp_path / "DirectML.dll", "1.8.0")
        code, output = command("doctor", "--json", "--timeout", 300, "--app", shutil.copy(sys.executable, tmp_path))
        assert code == 0, output
        facts = json.loads(output)
        assert facts["app"]["libraries"][1]["taken"]["path"] == str(stale)
        assert f"would load {stale} (1.8.0), which is older than Python's (1.15" in facts["warnings"][-1]
        assert [adapter["backend"] for adapter in facts["adapters"] if adapter["default"]] == ["Vulkan"]
        # Without DXCore, it starts only with a device_id.
        [test] = [each["with_help"] for each in facts["onnxruntime"]["providers"] if each["name"].startswith("Dml")]
        assert test["failure"] is None
        [loaded] = [library for library in test["libraries"] if library["kind"] == "DirectML"]
        assert (Path(loaded["path"]).parent.name, loaded["version"][:4]) == ("capi", "1.15")


class TestWorker:
    """The worker's own tests, with DirectML where they use another provider."""

    @pytest.fixture
    def webgpu(self):
        return on_directml

    @pytest.fixture(autouse=True)
    def _directml_for_azure(self, monkeypatch):
        real = gpuonnx.Session

        def session(model, provider):
            return on_directml(model) if provider == "ort:azure" else real(model, provider)

        monkeypatch.setattr(gpuonnx, "Session", session)


for _name, _test in vars(isolation).items():
    if _name.startswith("test_"):
        setattr(TestWorker, _name, staticmethod(_test))


class TestDecoding:
    def test_workers_give_the_same_result(self, monkeypatch):
        with on_directml(decoder_only()) as session:
            alone, judged = session.decode([1, 2, 3], 6, workers=0), []
            conclude = Judge.conclude
            monkeypatch.setattr(Judge, "conclude", lambda judge: (judged.append(judge), conclude(judge))[1])
            shared = session.decode([1, 2, 3], 6, workers=2)
        assert shared.ok and list(shared.steps.token) == greedy([1, 2, 3], 6) and len(judged) == 1
        assert shared.table.equals(alone.table) and not running_workers()


class TestReproducers:
    @pytest.mark.parametrize(
        ("name", "shown"),
        [
            ("broadcast_min_rank9", "80070057"),
            ("pow_negative_base_whole_exponent", "are wrong"),
            ("split_inside_fusable_block", "are wrong"),
        ],
    )
    def test_a_fault_shows_in_a_process_without_gpuonnx(self, tmp_path, name, shown):
        written = diff_of(name).culprits[0].repro(tmp_path / "a földer")
        assert written.reproduced, written
        code, output = run_alone(written.script, tmp_path)
        assert (code, shown in output, "on the CPU: right" in output) == (1, True, True), output

    def test_the_workaround_for_graph_fusion_is_one_config_entry(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        model, feeds = CASES["split_inside_fusable_block"]()
        Path("model.onnx").write_bytes(model.SerializeToString())
        found = diff_of("split_inside_fusable_block").workaround()
        assert "ep.dml.disable_graph_fusion" in found.code, found
        assert (found.on_cpu, found.optimization) == ([], None), found
        assert_near(pasted(found, feeds, tmp_path)[0], gpuonnx.Session(model, "cpu").run(None, feeds)[0])

    def test_a_saved_run_on_directml_opens_again(self, tmp_path):
        diff = diff_of("pow_negative_base_whole_exponent")
        diff.save(tmp_path / "run.gpuonnx")
        loaded = gpuonnx.load(tmp_path / "run.gpuonnx")
        assert repr(loaded) == repr(diff)
        np.testing.assert_array_equal(loaded.trace["y"], diff.trace["y"])


class TestHardCases:
    @pytest.mark.parametrize("name", CASES)
    def test_only_the_known_faults_are_found(self, name):
        diff = diff_of(name)
        print(diff)
        assert blamed(diff) == FAULTS.get(name, []), diff

    @pytest.mark.parametrize("name", [name for name, case in CASES.items() if len(case()[0].graph.node) > 1])
    def test_stretches_give_the_verdicts_of_node_by_node(self, name):
        model, feeds = CASES[name]()
        with on_directml(model) as session:
            assert_as_node_by_node(session, feeds)

    def test_a_refusal_is_put_in_words_and_names_the_parameter(self):
        message = diff_of("broadcast_min_rank9").culprits[0].message
        assert "80070057" in message and "parameter is incorrect" in message.lower()
        assert "tid(" not in message and "caller:" not in message
        assert "rank 8" in message

    def test_a_fault_of_graph_fusion_is_named_as_such(self):
        assert "graph fusion" in diff_of("split_inside_fusable_block").culprits[0].message

    @pytest.mark.parametrize("name", ["pow_negative_base_whole_exponent", "min_max_propagate_nan"])
    def test_the_second_opinion_goes_on_to_vulkan(self, name):
        opinion = diff_of(name).culprits[0].message.partition("Second opinion: ")[2]
        assert "Vulkan" in opinion and "right on the same inputs" in opinion
