import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from gpuonnx import demo
from gpuonnx.cli import main
from tests import ROOT
from tests.support import cases
from tests.support.graphs import one_node, rand

DEMO = str(demo.MODEL)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, feeds):
    onnx.save(model, "model.onnx")
    np.savez("inputs.npz", **feeds)
    return ["diff", "model.onnx", "--inputs", "inputs.npz"]


def test_the_demo_finds_the_flawed_softmax_without_onnxruntime():
    script = "import sys, runpy; sys.modules['onnxruntime'] = None; runpy.run_module('gpuonnx', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True, check=True)
    assert "Found 1 culprit" in done.stdout
    assert "mismatch: Softmax node '/attention/Softmax'" in done.stdout
    assert "Reference: onnx.reference" in done.stdout


def test_the_demo_model_is_what_its_script_makes():
    script = runpy.run_path(ROOT / "assets" / "make_attention.py")
    assert script["attention_model"]() == onnx.load(DEMO)


def test_a_clean_model_exits_0(capsys):
    assert main(["diff", DEMO, "--dim", "batch=2", "--seed", "3"]) == 0
    assert "generated (seed 3): tokens int64[2, 30]" in capsys.readouterr().out


def test_a_culprit_exits_1_and_json_is_strict(capsys):
    assert main([*saved(*cases.layernorm_decomposed_fp16_outlier()), "--json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [(found["node"], found["verdict"]) for found in report["culprits"]] == [("Pow_squared", "overflow")]
    assert (report["ok"], report["coverage"], len(report["nodes"])) == (False, 1, 7)
    assert not report["inputs"]["generated"]


def test_a_node_that_the_cpu_rejects_too_exits_2_and_is_shown(capsys):
    assert main(saved(*one_node("Softmax", rand(0, 2, 3), axis=7))) == 2
    assert "axis is 7" in capsys.readouterr().out


def test_nothing_checked_exits_2(capsys):
    assert main(["diff", DEMO, "--provider", "cpu"]) == 2
    assert capsys.readouterr().out.startswith("Nothing was checked")


def test_inputs_may_be_npy_or_json(capsys):
    arguments = saved(*one_node("Neg", rand(0, 2)))[:-1]
    np.save("x.npy", np.float64([1, 2]))
    Path("x.json").write_text('{"x0": [1, 2.5]}', encoding="utf-8-sig")
    assert main([*arguments, "x.json"]) == main([*arguments, "x.npy"]) == 0
    assert capsys.readouterr().err == "gpuonnx: note: The input 'x0' was converted from float64 to float32.\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.onnx"], "Cannot read the model missing.onnx"),
        ([DEMO, "--inputs", "missing.npz"], "Cannot read inputs from missing.npz"),
        ([DEMO, "--inputs", "pickled.npy"], "Cannot read inputs from pickled.npy"),
        ([DEMO, "--inputs", "text.npz"], "not written by numpy"),
        ([DEMO, "--inputs", "inputs.txt"], "must be .npz"),
        ([DEMO, "--adapter", "no such"], "No adapter matches"),
        ([DEMO, "--shape", "tokens=1x2"], "the model needs [batch, 30]"),
    ],
)
def test_bad_input_exits_2_with_one_message(capsys, arguments, cause):
    np.save("pickled.npy", np.array([{}]))
    Path("text.npz").write_text("1, 2, 3")
    Path("inputs.txt").write_text("1, 2, 3")
    assert main(["diff", *arguments]) == 2
    errors = capsys.readouterr().err
    assert cause in errors
    assert "Traceback" not in errors


def test_a_reader_that_leaves_early_gets_no_traceback():
    command = [sys.executable, "-u", "-m", "gpuonnx", "adapters"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()


def test_adapters_are_listed(capsys):
    assert main(["adapters"]) == 0
    assert capsys.readouterr().out.count("[default]") == 1
