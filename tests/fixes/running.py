"""Runs what gpuonnx wrote, without gpuonnx."""

import subprocess
import sys

import numpy as np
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


def pasted(workaround, feeds, folder):
    """The outputs that a workaround's lines give in a process of their own."""
    np.savez(folder / "feeds.npz", **feeds)
    ending = 'import numpy\nnumpy.savez("outputs.npz", *session.run(None, dict(numpy.load("feeds.npz"))))'
    (folder / "pasted.py").write_text(f"{workaround.code}\n{ending}", encoding="utf-8")
    code, output = run_alone(folder / "pasted.py", folder)
    assert code == 0, output
    with np.load(folder / "outputs.npz") as outputs:
        return list(outputs.values())


def normalized(x, eps):
    centered = x.astype(np.float64) - x.astype(np.float64).mean(-1, keepdims=True)
    return centered / np.sqrt((centered**2).mean(-1, keepdims=True) + eps)
