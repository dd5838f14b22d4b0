"""No output replaces a model, its data, an input or another output."""

import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpuonnx
from gpuonnx import cli
from tests.fixes.running import everything_in
from tests.support.graphs import model_of, op, rand


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    feeds = {"x": rand(0, 2, 32)}
    model = model_of([op("MatMul", "x w", "y")], feeds, {"w": rand(1, 32, 32)})
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    np.savez("in.npz", **feeds)
    Path("set").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(feeds["x"], "x"), "set/input_0.pb")
    with suppress(OSError):
        Path("link").symlink_to("m.onnx")
        Path("here").symlink_to(".")
    os.link("in.npz", "hard")
    gpuonnx.Session("m.onnx").diff(samples=2).save("r.gpuonnx")


def skip_without_symlinks(words):
    if ("link" in words or "here/" in words) and not Path("link").is_symlink():
        pytest.skip("Wine makes no symbolic links, and Windows only with a privilege")


@pytest.mark.parametrize(
    "command",
    [
        "diff m.onnx --inputs in.npz --save m.onnx",
        "diff m.onnx --inputs in.npz --html in.npz",
        "diff m.onnx --inputs in.npz --html hard",
        "diff m.onnx --inputs set --save set/input_0.pb",
        "diff m.onnx --save m.data",
        "diff m.onnx --save link",
        "diff link --html m.onnx",
        "diff m.onnx --save run --html run",
        "diff m.onnx --save run --html here/run",
        "diff m.onnx --save bugs --repro bugs",
        "diff m.onnx --html bugs/culprit-1/report.md --repro bugs",
        "profile m.onnx --trace m.onnx",
        "profile m.onnx --trace out --html out",
        "float16 m.onnx --inputs in.npz --output in.npz",
        "float16 m.onnx --output out --html out",
        "float16 m.onnx --html m.data",
        "show r.gpuonnx --html r.gpuonnx",
        "show r.gpuonnx --html m.onnx",
        "compare r.gpuonnx in.npz --sample seed_0 --html in.npz",
        "compare r.gpuonnx set --sample seed_0 --html set/input_0.pb",
        "compare in.npz set --model m.onnx --html m.data",
    ],
)
def test_a_command_refuses_before_any_work(tmp_path, capsys, command):
    skip_without_symlinks(command)
    before = everything_in(tmp_path)
    assert cli.main([word.replace("seed_0", "seed 0") for word in command.split()]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "Choose another path" in printed.err) == ("", True), printed.err
    assert everything_in(tmp_path) == before


@pytest.mark.parametrize("target", ["m.onnx", "m.data", "in.npz", "link", "hard"])
def test_no_method_writes_over_what_was_read(tmp_path, target):
    skip_without_symlinks(target)
    session = gpuonnx.Session("m.onnx")
    diff, profile, half = session.diff("in.npz"), session.profile("in.npz"), session.float16("in.npz")
    comparison, before = gpuonnx.compare(diff, diff.reference), everything_in(tmp_path)
    writers = [diff.save, diff.to_html, diff.workaround, diff.trace.save, diff.reference.to_html, comparison.to_html]
    for write in [*writers, profile.to_html, profile.to_chrome_trace, half.save, half.diff.save]:
        with pytest.raises(gpuonnx.FileError, match="that file is also"):
            write(target)
    assert everything_in(tmp_path) == before


def test_an_output_is_replaced_only_by_its_own_kind():
    diff = gpuonnx.Session("m.onnx").diff()
    diff.save("run")
    diff.save("run")
    with pytest.raises(gpuonnx.FileError, match="also the saved run"):
        diff.to_html("run")
    assert gpuonnx.load("run").ok
    Path("run").unlink()
    diff.to_html("run")
    assert Path("run").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_a_loaded_run_is_replaced_only_by_the_whole_of_itself():
    loaded = gpuonnx.load("r.gpuonnx")
    for write in (loaded.to_html, loaded.trace.save, loaded.samples["seed 1"].save):
        with pytest.raises(gpuonnx.FileError, match="the run that was loaded"):
            write("r.gpuonnx")
    loaded.save("r.gpuonnx")
    assert len(gpuonnx.load("r.gpuonnx").samples) == 2


def test_a_reproducer_does_not_replace_the_one_that_is_being_read(tmp_path, capsys):
    patch = {"y": lambda y: y + 1}
    gpuonnx.Session("m.onnx").diff(patch=patch).culprits[0].repro("bugs/culprit-1")
    before = everything_in(tmp_path)
    with pytest.raises(gpuonnx.FileError, match="also the model"):
        gpuonnx.Session("bugs/culprit-1/model.onnx").diff(patch=patch).culprits[0].repro("bugs/culprit-1")
    assert cli.main(["diff", "bugs/culprit-1/model.onnx", "--repro", "bugs"]) == 2
    assert (capsys.readouterr().out, everything_in(tmp_path)) == ("", before)
