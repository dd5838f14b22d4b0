import re
from pathlib import Path

import pytest

import gpuonnx

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("page", ["README.md", "docs/sessions.md", "docs/kernels.md"])
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


@pytest.mark.parametrize("page", ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))])
def test_the_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text(encoding="utf-8")):
        assert ((ROOT / page).parent / target).exists(), target


@pytest.mark.parametrize("name", gpuonnx.__all__)
def test_public_names_are_documented_and_errors_share_a_base(name):
    member = getattr(gpuonnx, name)
    assert member.__doc__
    if isinstance(member, type) and issubclass(member, Exception):
        assert issubclass(member, gpuonnx.Error)
