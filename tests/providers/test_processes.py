"""Telemetry and forks, each in a process of its own."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

DIFF = """
import sys, gpuonnx, gpuonnx.demo
diff = gpuonnx.Session(gpuonnx.demo.MODEL, "ort:webgpu").diff(patch={"hidden": lambda y: y + 1})
diff.culprits[0].repro(sys.argv[1])
"""
FORK = """
import multiprocessing, gpuonnx, gpuonnx.demo
session = gpuonnx.Session(gpuonnx.demo.MODEL)
session.diff()

def work(kind):
    try:
        return str((session if kind == "inherited" else gpuonnx.Session(gpuonnx.demo.MODEL, kind)).diff().culprits)
    except gpuonnx.AdapterError as error:
        return str(error)

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(*pool.map_async(work, ["inherited", "wgpu", "cpu"]).get(60), session.diff().ok, sep="\\n")
"""
FAKE_ONNXRUNTIME = """
import os, sys, types
from gpuonnx.providers.ort_import import import_onnxruntime
sys.modules["onnxruntime"] = types.SimpleNamespace(disable_telemetry_events=lambda: print("disabled"))
import_onnxruntime()
print(os.environ["ORT_DISABLE_TELEMETRY"])
"""


def run(script, *arguments, **variables):
    # onnxruntime also turns its telemetry off where a variable indicates a CI system or a test.
    kept = ("PATH", "VK_ICD_FILENAMES", "GPUONNX_ADAPTER", "SYSTEMROOT")
    environment = {name: os.environ[name] for name in kept if name in os.environ} | variables
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()


def test_no_process_starts_onnxruntimes_telemetry(webgpu, tmp_path):
    """Its uploader keeps a device id and a queue of events under the home folder."""
    (home := tmp_path / "home").mkdir()
    run(DIFF, str(tmp_path / "bug"), HOME=str(home))
    assert [path for path in home.rglob("*") if "onnxruntime" in str(path.relative_to(home)).lower()] == []


@pytest.mark.parametrize(("variables", "printed"), [({}, ["disabled", "1"]), ({"ORT_DISABLE_TELEMETRY": "0"}, ["0"])])
def test_telemetry_stays_on_only_for_those_who_ask(variables, printed):
    assert run(FAKE_ONNXRUNTIME, **variables) == printed


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_is_told_to_use_spawn():
    inherited, new, on_cpu, in_parent = run(FORK)
    assert '"spawn"' in inherited and inherited == new
    assert (on_cpu, in_parent) == ("[]", "True")
