"""Models as text, and feeds as safetensors."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy

import gpuonnx
from tests.support.graphs import model_of, op, rand

FEEDS, WEIGHT = {"x": rand(0, 2, 32)}, rand(1, 32, 32)


def saved(path, **options):
    model = onnx.shape_inference.infer_shapes(model_of([op("MatMul", "x w", "y")], FEEDS, {"w": WEIGHT}))
    with warnings.catch_warnings(action="ignore"):
        onnx.save(model, path, **options)
    return path


@pytest.mark.parametrize("suffix", [".txtpb", ".textproto", ".prototxt", ".pbtxt", ".json", ".onnxjson", ".onnxtxt"])
@pytest.mark.filterwarnings("error")
def test_a_text_model_gives_what_onnx_reads(tmp_path, suffix):
    path = saved(tmp_path / f"m{suffix}")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))  # as Notepad saves it
    np.testing.assert_allclose(gpuonnx.Session(path).run(None, FEEDS)[0], FEEDS["x"] @ WEIGHT, atol=1e-3)
    path.write_bytes(path.read_bytes()[:150])
    with pytest.raises(gpuonnx.ModelError, match="is not a model in ONNX's"):
        gpuonnx.Session(path)


def test_onnxruntime_gets_a_text_model_with_its_external_data(webgpu, tmp_path):
    with webgpu(saved(tmp_path / "m.textproto", save_as_external_data=True, location="m.data")) as session:
        diff = session.diff(FEEDS)
        assert diff.ok and "agrees with this run" in repr(diff), diff
        assert list(session.profile(FEEDS).nodes.node) == ["MatMul_y"]


def test_a_binary_model_under_a_text_suffix_still_loads(tmp_path):
    assert gpuonnx.Session(saved(tmp_path / "m.json", format="protobuf")).diff(FEEDS).ok


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64, np.uint8, np.bool_])
def test_safetensors_feeds_keep_their_bits(tmp_path, dtype):
    feeds = {"x": np.abs(rand(0, 2, 3, scale=9)).astype(dtype), "scalar": np.array(3, dtype)}
    safetensors.numpy.save_file(feeds, path := tmp_path / "in.safetensors", metadata={"format": "pt"})
    session = gpuonnx.Session(model_of([op("Identity", "x", "y")], feeds))
    trace = session.trace(path)
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in trace.feeds.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in feeds.items()
    }
    assert set(gpuonnx.compare(trace, path).table.verdict) == {"same"}
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(gpuonnx.InputError, match="Cannot read inputs"):
        session.trace(path)
