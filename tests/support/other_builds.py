"""Other builds of onnxruntime, each in an environment of its own, with neither gpuonnx nor onnx.

Tests never install them: `python -m tests.support.other_builds UV` does, given the command that runs uv.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BUILDS = {
    "openvino": ["onnxruntime-openvino==1.24.1"],
    "qnn": ["onnxruntime==1.32.*", "onnxruntime-qnn==2.7.0"],
    "oldest": ["onnxruntime==1.24.4", "numpy<2"],
}
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuonnx-builds")


def python_with(build):
    """The interpreter's path. Skips the test if the build is not installed."""
    if not (FOLDER / build / "ready").exists():
        pytest.skip(f"needs {' '.join(BUILDS[build])}: run `uv run python -m tests.support.other_builds uv`")
    return str(FOLDER / build / "bin" / "python")


if __name__ == "__main__":
    uv = sys.argv[1:] or ["uv"]
    for build, packages in BUILDS.items():
        subprocess.run([*uv, "venv", "-q", "--allow-existing", "--python", sys.executable, FOLDER / build], check=True)
        subprocess.run([*uv, "pip", "install", "-q", "--python", FOLDER / build, *packages], check=True)
        (FOLDER / build / "ready").touch()
