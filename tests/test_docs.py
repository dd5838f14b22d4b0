import importlib
import inspect
import re
import runpy
import shlex
import shutil
from functools import cached_property
from importlib.metadata import distribution

import numpy as np
import pytest

import gpuonnx
from gpuonnx import cli, demo
from tests import ROOT

pytestmark = pytest.mark.slow

PAGES = ["README.md", "CHANGELOG.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
MODULES = ["gpuonnx", "gpuonnx.backend", "gpuonnx.demo", "gpuonnx.testing"]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)
    return [content for language, content in found if language in languages]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    """A page's blocks run in order, with the demo as model.onnx and inputs.npz, and WebGPU for DirectML."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(demo.MODEL, "model.onnx")
    np.savez("inputs.npz", **gpuonnx.Session(demo.MODEL, "cpu").trace().feeds)
    source = "\n".join(blocks(page, "python")).replace("ort:dml", "ort:webgpu")
    if re.search(r"^[^#\n]*ort:webgpu", source, re.MULTILINE):
        request.getfixturevalue("webgpu")
    if "import torch" in source:
        pytest.importorskip("torch")
    exec(compile(source, page, "exec"), {})


def test_the_readme_shows_what_its_command_prints(webgpu, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"), ".")
    buzz = sum(np.sin(2 * np.pi * 120 * k * np.arange(576) / 16000) / (5 * k) for k in range(1, 30))
    np.savez("buzz.npz", input=buzz[None].astype(np.float32), state=np.zeros((2, 1, 128), np.float32), sr=16000)
    assert cli.main(shlex.split(blocks("README.md", "")[0])[1:]) == 1
    printed = capsys.readouterr().out
    assert [line for line in blocks("README.md", "text")[0].splitlines() if line not in printed] == []


def test_the_commands_are_understood():
    lines = [line for page in PAGES for block in blocks(page, "", "sh") for line in block.splitlines()]
    commands = [found[1] for line in lines if (found := re.search(r"(?:^|uv run )gpuonnx ([^#|>]*)", line))]
    assert len(commands) > 5
    for command in commands:
        cli.build_parser().parse_args(shlex.split(command))


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors + [f"{repeated}-1" for repeated in anchors if anchors.count(repeated) > 1]


@pytest.mark.parametrize("page", PAGES)
def test_the_paths_exist(page):
    paths = re.findall(r"[` ]((?:gpuonnx|tests|docs|benchmarks|\.ci)/[\w/.]*)", text_of(page))
    assert [path for path in paths if not (ROOT / path.rstrip(".")).exists()] == []


def test_the_pages_that_the_source_cites_exist():
    sources = [path.read_text(encoding="utf-8") for path in ROOT.glob("gpuonnx/**/*.py")]
    assert {page for source in sources for page in re.findall(r"docs/[\w-]+\.md", source)} <= set(PAGES)


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert text_of("docs/api.md") == script["current_page"](), "run docs/make_api.py"


def test_the_readme_lists_each_page():
    assert [page for page in PAGES[1:] if f"]({page})" not in text_of("README.md")] == []


def public_names():
    """What the public modules export, and the methods and properties that we give those classes."""
    for module in map(importlib.import_module, MODULES):
        yield module.__name__, module
        for name in module.__all__:
            member = getattr(module, name)
            if callable(member):
                yield f"{module.__name__}.{name}", member
            for base in member.__mro__ if inspect.isclass(member) else ():
                for part, value in vars(base).items() if base.__module__.startswith("gpuonnx") else ():
                    if part[0] != "_" and (inspect.isroutine(value) or isinstance(value, property | cached_property)):
                        yield f"{name}.{part}", value


def test_each_public_name_has_a_docstring():
    def is_documented(member):
        is_made_up = inspect.isclass(member) and str(member.__doc__).startswith(f"{member.__name__}(")  # by dataclass
        return member.__doc__ and not is_made_up

    assert [name for name, member in public_names() if not is_documented(member)] == []


def test_public_errors_share_a_base():
    errors = [member for _, member in public_names() if inspect.isclass(member) and issubclass(member, Exception)]
    assert [error for error in errors if not issubclass(error, gpuonnx.Error)] == []
    assert gpuonnx.ModelError in errors
