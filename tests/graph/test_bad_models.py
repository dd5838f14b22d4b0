"""A file that is not a valid model gets one line that names the cause."""

import gzip
import pickle
import zipfile
from pathlib import Path

import onnx
import onnxruntime
import pytest
import safetensors.numpy
from onnx import helper

import gpuonnx
from gpuonnx.cli import main
from tests.support.graphs import model_of, op
from tests.support.odd_models import FEEDS, WEIGHTS, clean, link, repointed, saved_apart

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 90387606\n"
PAGE = b"\r\n<!DOCTYPE html><html><head><title>404</title></head><body>Not found</body></html>"


@pytest.fixture
def refusal(capfd, caplog):
    def of(path):
        capfd.readouterr()
        assert main(["diff", str(path)]) == 2
        printed = capfd.readouterr()
        (line,) = (printed.out + printed.err).splitlines()
        assert not caplog.records  # outside pytest, these go to stderr
        return line

    return of


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(Trap()))


def ort_format(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry("session.save_model_format", "ORT")
    onnxruntime.InferenceSession(clean().SerializeToString(), options)


def edited(edit):
    model = clean()
    edit(model.graph)
    return model


def without_standard_opset():
    model = clean()
    model.opset_import[0].domain = "ai.onnx.ml"
    return model


CASES = {
    "Cannot read the model": lambda path: None,
    "is a folder": Path.mkdir,
    "is empty": b"",
    "Git LFS pointer": POINTER,
    "HTML or XML page": PAGE,
    "is text, and not an ONNX model. It begins b'Entry not found'": b"Entry not found",
    "PyTorch checkpoint": checkpoint,
    "a pickle": pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(Trap(), 2),
    "Python pickle": pickle.dumps(Trap()),
    ".ort format": ort_format,
    "safetensors": safetensors.numpy.save(WEIGHTS),
    "an archive": gzip.compress(clean().SerializeToString()),
    "a cycle leads through 'Abs_y', 'Neg_a'": model_of([op("Neg", "y", "a"), op("Abs", "a", "y")], FEEDS),
    "reads the tensor 'ghost', which nothing produces": model_of([op("Neg", "ghost", "y")], FEEDS),
    "Nothing produces the output 'y'": model_of([op("Neg", "x", "a")], FEEDS),
    "'y' is redeclared": model_of([op("Neg", "x", "y"), op("Abs", "x", "y")], FEEDS),
    "imports no opset for them": without_standard_opset(),
    "'w' of shape [3, 4] holds no values": edited(lambda graph: graph.initializer[0].ClearField("raw_data")),
    "'w' of shape [3, 4, 5] cannot be read": edited(lambda graph: graph.initializer[0].dims.append(5)),
    "'b' of shape [4, -1] has a negative size": edited(lambda graph: graph.initializer[1].dims.append(-1)),
    "'axis' of the node 'Relu_y' has no type": edited(lambda graph: graph.node[2].attribute.add(name="axis", i=1)),
    "has the type INT, but must have FLOAT": model_of([op("Elu", "x", "y", alpha=1)], FEEDS),
    "99": edited(lambda graph: graph.input[0].type.CopyFrom(helper.make_tensor_type_proto(99, []))),
}


@pytest.mark.parametrize("cause", CASES)
def test_the_cause_is_named(cause, refusal, tmp_path):
    path, case = tmp_path / "model.onnx", CASES[cause]
    if callable(case):
        case(path)
    else:
        path.write_bytes(case.SerializeToString() if isinstance(case, onnx.ModelProto) else case)
    assert cause in refusal(path).replace(str(path), "")


def test_a_model_cut_at_any_byte_is_refused():
    content = clean().SerializeToString()
    for length in range(1, len(content)):
        with pytest.raises(gpuonnx.ModelError, match="cut short"):
            gpuonnx.Session(content[:length])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "'w' is stored in 'weights.bin', but there is no such file"),
        (b"", "cut short: it has 0 bytes, and needs at least 48"),
        (bytes(60), "'b' is stored in 'weights.bin', but that file is cut short"),
        (POINTER, "Git LFS pointer"),  # long enough to be taken for the weights
        (PAGE, "HTML or XML page"),
    ],
)
def test_bad_external_data(content, cause, refusal, tmp_path):
    path = saved_apart(tmp_path)
    (tmp_path / "weights.bin").unlink()
    if content is not None:
        (tmp_path / "weights.bin").write_bytes(content)
    assert cause in refusal(path)


def test_external_data_of_another_length(refusal, tmp_path):
    assert "length of 4 bytes" in refusal(repointed(saved_apart(tmp_path), length="4"))


@pytest.mark.parametrize("location", ["../other.bin", "..\\other.bin", "a/../../other.bin", "{}", "C:x", "link.bin"])
def test_external_data_outside_the_folder_is_refused(location, refusal, tmp_path):
    path, other = saved_apart(tmp_path / "model"), tmp_path / "other.bin"
    (path.parent / "weights.bin").rename(other)
    if location == "link.bin":
        link(path.parent / location, other)
    assert "leads outside the model's folder" in refusal(repointed(path, location=location.format(other)))
