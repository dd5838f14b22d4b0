"""The JavaScript unit tests, and the bundler."""

import shutil
import subprocess

import pytest

from gpuonnx.viz.bundle import STATIC, script, style
from tests import ROOT


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node.js")
def test_the_javascript_unit_tests():
    files = sorted((ROOT / "tests" / "js").glob("*.test.js"))
    result = subprocess.run(["node", "--test", *files], capture_output=True, encoding="utf-8")
    assert files and result.returncode == 0, result.stdout + result.stderr


def test_the_bundles_hold_every_module_and_style_sheet():
    bundles = [script(entry) for entry in ("explorer/widget", "explorer/report", "profile/app")]
    assert not any("\nimport " in bundle or "\nexport " in bundle for bundle in bundles)
    for path in STATIC.rglob("*.js"):
        definition = f'modules["{path.relative_to(STATIC).with_suffix("").as_posix()}"] ='
        assert max(bundle.count(definition) for bundle in bundles) == 1, path
    assert all(path.read_text(encoding="utf-8") in style() for path in STATIC.rglob("*.css"))
