"""Installs gpuonnx as users do, and uses it away from the checkout. Needs uv, git and a package index.

uv run pytest -n0 tests/integration/installs.py
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests import ROOT
from tests.support.decoders import decoder_only, greedy, word_tokenizer
from tests.viz.driving import Lab, chromium, command, find, run_cell

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
UV = os.environ.get("UV") or shutil.which("uv")

TOUR = """
import gpuonnx, sys
from gpuonnx import demo
assert gpuonnx.__file__.startswith(sys.prefix)
session = gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax])
diff = session.diff()
assert [finding.op_type for finding in diff.culprits] == ["Softmax"] and len(diff.table)
diff.plot().savefig("plot.png")
for result in (diff, diff.trace, session.step(), session.profile()):
    widget = result.explore()
    parts = getattr(widget, "children", [widget])  # a stepper has its buttons above the explorer
    assert any(len(part.get_state().get("_esm", "")) > 1000 for part in parts)
print(demo.MODEL.read_bytes().hex())
"""


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    (home := tmp_path / "Zoë's folder").mkdir()
    monkeypatch.chdir(home)
    for name in ("PYTHONPATH", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)


def run(*command, code=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, *requirements):
        self.folder = Path("my env").absolute()
        run(UV, "venv", "--no-project", "--python", sys.executable, self.folder)
        self._scripts = self.folder / ("Scripts" if os.name == "nt" else "bin")
        self.python = shutil.which("python", path=self._scripts)
        self.install(*requirements)

    def install(self, *requirements):
        run(UV, "pip", "install", "--python", self.python, *requirements)

    def gpuonnx(self, *arguments, code=0):
        return run(shutil.which("gpuonnx", path=self._scripts), *arguments, code=code)

    def tour(self):
        """Returns the reference that it used."""
        Path("model.onnx").write_bytes(bytes.fromhex(run(self.python, "-c", TOUR).stdout))
        demo = self.gpuonnx("demo")
        assert ("Found 1 culprit" in demo.stdout, demo.stderr) == (True, "")
        assert "/attention/Softmax" in Path("gpuonnx-demo.html").read_text(encoding="utf-8")
        assert self.gpuonnx("profile", "model.onnx", "--html", "profile.html").stderr == ""
        return json.loads(self.gpuonnx("diff", "model.onnx", "--json").stdout)["reference"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "--work-tree", ROOT, "add", "--all")
    run(*git, "commit", "--message", "All files")
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, which must therefore be whole too."""
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel, repository):
    tracked = run("git", "-C", repository, "ls-files", "gpuonnx").stdout.splitlines()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {*tracked, "gpuonnx/demo/attention.onnx", "gpuonnx/demo/demo.ipynb"}
    assert "gpuonnx/py.typed" in packed


def test_the_wheel_without_onnxruntime_and_with_the_oldest_dependencies(wheel):
    environment = Environment(wheel, *(f"{needed.replace('>=', '==')}.*" for needed in PROJECT["dependencies"]))
    assert environment.tour().startswith("onnx.reference")
    assert json.loads(environment.gpuonnx("doctor", "--json").stdout)["ok"]
    assert "onnxruntime-directml" in environment.gpuonnx("diff", "model.onnx", "--provider", "ort:dml", code=2).stderr
    run(UV, "pip", "uninstall", "--python", environment.python, "jupyterlab")  # ipywidgets 7 brings it along
    assert "pip install jupyterlab" in environment.gpuonnx("lab", code=2).stderr


def test_a_git_url_with_onnxruntime_and_jupyterlab(repository):
    environment = Environment(f"gpuonnx[onnxruntime,lab] @ git+{repository.as_uri()}")
    assert environment.tour().startswith("onnxruntime")
    assert "Nothing was checked" in environment.gpuonnx("diff", "model.onnx", "--provider", "ort:cpu", code=2).stdout
    with chromium() as browser, Lab(Path.cwd(), environment.python) as lab:
        page = browser.new_page()
        lab.open(page, "gpuonnx-demo.ipynb")
        command(page, "notebook:run-all-cells")
        expect(page.locator(".gx-explorer .gx-node-name").first).to_have_text("/attention/Softmax", timeout=120_000)


def test_decoding_text_with_the_newest_tokenizers(wheel):
    """transformers holds the tests' own environment to an older one."""
    environment = Environment(wheel, "tokenizers>=1")
    Path("model.onnx").write_bytes(decoder_only().SerializeToString())
    word_tokenizer().save("tokenizer.json")
    decoded = environment.gpuonnx("decode", "model.onnx", "--prompt", "w1 w2", "--tokens", 4, "--workers", 2)
    assert " ".join(f"w{token}" for token in greedy([1, 2], 4)) in decoded.stdout
    assert environment.gpuonnx("--version").stdout == f"gpuonnx {PROJECT['version']}\n"


def test_the_widgets_in_a_browser_with_colabs_ipywidgets(wheel):
    environment = Environment(f"{wheel}[lab]", "ipywidgets==7.7.*")
    with chromium() as browser, Lab(Path.cwd(), environment.python) as lab:
        session = (
            "import gpuonnx, gpuonnx.demo as demo\nsession = gpuonnx.Session(demo.MODEL, kernels=[demo.flawed_softmax])"
        )
        lab.write("old.ipynb", f"{session}\nsession.diff()", "session.profile()", "session.step()")
        lab.open(page := browser.new_page(), "old.ipynb")
        explorer, profile, stepper = (run_cell(page, at) for at in range(3))
        find(explorer, "relu")
        expect(explorer.locator(".gx-tensor-name")).to_have_text("/feed_forward/Relu_output")
        expect(profile.locator("aside")).to_contain_text("Alive here")
        stepper.get_by_role("button", name="Run", exact=True).click()
        expect(stepper.locator(".gx-headline")).to_contain_text("Paused after '/attention/Softmax'")
        stepper.get_by_role("button", name="Replace", exact=True).click()
        expect(stepper.locator(".gx-tensor-head")).to_contain_text("You replaced this tensor")
        stepper.get_by_role("button", name="Close").click()
        expect(stepper.locator("pre").last).to_be_visible()
        page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(explorer.get_by_role("alert")).to_be_visible()


def test_another_build_of_onnxruntime_is_left_alone_and_used(wheel):
    environment = Environment("onnxruntime-webgpu")

    def build():
        (package,) = environment.folder.glob("**/site-packages/onnxruntime")
        files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}

    before = build()
    environment.install(wheel)
    assert build() == before
    assert environment.tour().startswith("onnxruntime")


@pytest.mark.parametrize("platform", ["windows", "macos"])
@pytest.mark.parametrize("python", ["3.11", "3.13"])
def test_other_systems_need_no_compiler(platform, python):
    target = ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    assert "wgpu==" in run(UV, "pip", "compile", *target, "-", input="\n".join(PROJECT["dependencies"])).stdout
