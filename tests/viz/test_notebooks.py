import base64
import json
import sys

import nbclient
import nbformat
import pytest

from gpuonnx import cli, demo
from gpuonnx.demo.lab import write_notebook
from tests import ROOT
from tests.support.hub import downloaded

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def executed(path):
    """The outputs of each code cell."""
    notebook = nbformat.read(path, 4)
    nbclient.execute(notebook, cwd=path.parent)
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_every_notebook_runs_and_shows_a_widget(path, request, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if "MiniLM" in path.read_text(encoding="utf-8"):
        downloaded("minilm")
    if "DistilGPT2" in path.read_text(encoding="utf-8"):
        downloaded("distilgpt2-weights")
    if "ort:webgpu" in path.read_text(encoding="utf-8"):
        request.getfixturevalue("webgpu")
    if "import torch" in path.read_text(encoding="utf-8"):
        pytest.importorskip("torch")
    cells = executed(path)
    assert "application/vnd.jupyter.widget-view+json" in cells[0][-2].data
    assert all(cells)


def test_a_progress_bar_is_drawn_in_the_cell_and_leaves_nothing_behind():
    source = """
import gpuonnx.demo, gpuonnx.runtime.progress
gpuonnx.runtime.progress._DELAY_SECONDS = 0
trace = gpuonnx.Session(gpuonnx.demo.MODEL, "cpu").trace()"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    client, drawn = nbclient.NotebookClient(notebook), []
    process = client.process_message
    client.process_message = lambda message, *rest: (drawn.append(str(message["content"])), process(message, *rest))[1]
    client.execute()
    assert any("0/28" in content for content in drawn)
    assert [output.data for output in notebook.cells[0].outputs] == [{"text/plain": ""}]


def test_the_notebook_for_a_model_keeps_its_summary_and_plot_for_readers_without_a_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tmp_path / "it's here.onnx"
    model.write_bytes(demo.MODEL.read_bytes())
    _, (*_, static), _ = executed(write_notebook(model))
    assert "Found no culprit. Checked 28 of 28 data nodes." in static.data["text/html"]
    assert f'src="data:image/png;base64,{static.data["image/png"]}"' in static.data["text/html"]
    assert base64.b64decode(static.data["image/png"]).startswith(b"\x89PNG")


def test_lab_never_overwrites_a_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = write_notebook(None)
    assert write_notebook(None) == first
    first.write_text("my notes")
    second = write_notebook(None)
    assert (first.read_text(), second.name) == ("my notes", "gpuonnx-demo-2.ipynb")
    assert json.loads(second.read_bytes()) == json.loads(demo.NOTEBOOK.read_bytes())


def test_lab_says_what_is_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["lab", "absent.onnx"]) == 2
    assert "Cannot read the model absent.onnx" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    assert cli.main(["lab"]) == 2
    assert "pip install jupyterlab" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
