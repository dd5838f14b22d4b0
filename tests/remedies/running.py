"""Runs what gpuonnx wrote, without gpuonnx."""

import subprocess
import sys

import onnx

_WITHOUT_GPUONNX = "import runpy, sys; sys.modules['gpuonnx'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


def run_alone(script, cwd):
    """The exit code and the output, from a process in which gpuonnx cannot be imported."""
    command = [sys.executable, "-c", _WITHOUT_GPUONNX, str(script)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    return done.returncode, done.stdout + done.stderr


def stored(folder, prefix):
    tensors = map(onnx.load_tensor, sorted((folder / "test_data_set_0").glob(f"{prefix}_*.pb")))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


def everything_in(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())
