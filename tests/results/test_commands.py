import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx.cli import main
from gpuonnx.demo.lab import write_notebook
from tests.results.format_1 import TRACE
from tests.results.test_samples import CALM, LOUD, MODEL


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    onnx.save(MODEL, "model.onnx")
    np.savez("calm.npz", **CALM)
    np.savez("loud.npz", **LOUD)


def test_a_diff_of_several_files_is_saved_and_shown(capsys):
    assert main(["diff", "model.onnx", "--inputs", "calm.npz", "--inputs", "loud.npz", "--save", "run"]) == 1
    printed = capsys.readouterr().out
    assert "overflow in sample 'loud.npz'" in printed
    assert main(["show", "run", "--html", "page.html"]) == 1
    assert capsys.readouterr().out == printed
    assert Path("page.html").is_file()
    assert main(["show", "run", "--sample", "calm.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sample"] == "calm.npz"
    assert main(["diff", "model.onnx", "--samples", "2"]) == 0
    assert "Clean: 'seed 0', 'seed 1'" in capsys.readouterr().out
    assert main(["show", str(TRACE), "--html", "page.html"]) == 1


def test_compare_exits_0_1_or_2(capsys):
    assert main(["diff", "model.onnx", "--inputs", "calm.npz", "--save", "run"]) == 0
    np.savez("right.npz", y=CALM["x"])
    np.savez("wrong.npz", y=-CALM["x"])
    assert [main(["compare", "run", other]) for other in ("right.npz", "wrong.npz", "calm.npz")] == [0, 1, 2]
    capsys.readouterr()
    assert main(["compare", "run", "wrong.npz", "--json", "--html", "page.html"]) == 1
    assert json.loads(capsys.readouterr().out)["partings"][0]["nodes"] == ["Mul_square", "Sqrt_y"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("show model.onnx", "not a run that gpuonnx saved"),
        ("compare calm.npz missing", "Cannot read missing"),
        ("diff model.onnx --save no/run", "does not exist"),
        ("diff model.onnx --samples 2 --inputs calm.npz", "repeat --inputs"),
        ("profile model.onnx --inputs calm.npz --inputs loud.npz", "once"),
    ],
)
def test_bad_input_exits_2_with_one_message(capsys, arguments, cause):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_lab_opens_a_saved_run():
    (cell,) = json.loads(write_notebook(TRACE).read_text(encoding="utf-8"))["cells"]
    names = {}
    exec(cell["source"], names)
    assert isinstance(names["result"], gpuonnx.Trace)
