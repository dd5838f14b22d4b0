import json
import zipfile

import numpy as np
import onnx
import pandas as pd
import pytest

import gpuonnx
from gpuonnx import cli
from tests.two_models.models import SAMPLES, changed, mlp, quantized


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quantized(mlp(outlier=1), "dynamic", tmp_path)
    for at, feeds in enumerate(SAMPLES):
        np.savez(f"{at}.npz", **feeds)
    return tmp_path


def test_a_saved_comparison_shows_the_same(folder):
    report = gpuonnx.compare_models("float.onnx", "int8.onnx", SAMPLES, impact_samples=2)
    assert "Impacts are from the first 2 samples." in repr(report)
    report.save("saved.gpuonnx")
    loaded = gpuonnx.load("saved.gpuonnx")
    assert (repr(loaded), loaded.to_dict(), loaded.culprits) == (repr(report), report.to_dict(), report.culprits)
    pd.testing.assert_frame_equal(loaded.layers, report.layers)
    for result, path in ((report, "a.html"), (loaded, "b.html")):
        result.to_html(path)
    assert (folder / "a.html").read_bytes() == (folder / "b.html").read_bytes()
    assert loaded.plot()._repr_png_() and loaded.explore().selected == "MatMul_h1"
    with pytest.raises(gpuonnx.InputError, match="holds neither model"):
        loaded.exclude(cosine=0.99)
    with pytest.raises(gpuonnx.InputError, match="comes from a diff"):
        report.culprits[0].repro("repro")
    with pytest.raises(gpuonnx.InputError, match="comparison of two models"):
        gpuonnx.compare("saved.gpuonnx", "saved.gpuonnx")
    for write in (report.save, report.to_html, loaded.save):
        with pytest.raises(gpuonnx.FileError, match="also the model"):
            write("float.onnx")


@pytest.mark.parametrize("change", [{"layers": []}, {"sample": "absent"}, {"tolerance": "high"}])
def test_a_damaged_file_is_refused(folder, change):
    gpuonnx.compare_models("float.onnx", "int8.onnx", SAMPLES[0]).save("saved.gpuonnx")
    with zipfile.ZipFile("saved.gpuonnx") as old, zipfile.ZipFile("bad.gpuonnx", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, json.dumps(json.loads(content) | change) if name == "layers.json" else content)
    with pytest.raises(gpuonnx.FileError, match="is damaged: its layers"):
        gpuonnx.load("bad.gpuonnx")


def test_a_goal_that_cannot_be_met_leaves_the_json_report(folder, capsys):
    onnx.save(changed(mlp(outlier=1), b2=lambda b: b + 10), "other.onnx")
    assert (
        cli.main(["compare-models", "other.onnx", "int8.onnx", "--inputs", "0.npz", "--cosine", "0.999", "--json"]) == 2
    )
    printed = capsys.readouterr()
    assert "With no layer quantized at all" in printed.err
    assert json.loads(printed.out)["ok"] is False


def test_the_command(folder, capsys):
    command = ["compare-models", "float.onnx", "int8.onnx", "--inputs", "0.npz", "1.npz", "--inputs", "2.npz"]
    assert cli.main([*command, "--cosine", "0.999", "--save", "saved.gpuonnx", "--html", "page.html"]) == 1
    printed = capsys.readouterr().out
    assert "on 3 samples" in printed and printed.endswith("nodes_to_exclude=['MatMul_h1']\n")
    assert cli.main(["show", "saved.gpuonnx"]) == 1 and printed.startswith(capsys.readouterr().out)
    assert cli.main([*command, "--tolerance", "0.5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"][0]["layer"] == "MatMul_h1"
    for path in ("float.onnx", "int8.onnx", "1.npz"):
        assert cli.main([*command, "--html", path]) == 2 and "Choose another path" in capsys.readouterr().err
    onnx.load("float.onnx")
