"""A file's large weights are read past protobuf, which must not change what is loaded or refused."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import gpuonnx
from gpuonnx.graph.io import zero_copy as split_file
from gpuonnx.graph.io.load import load_graph
from tests.support.graphs import model_of, op, rand

KINDS = ["float32", "float16", "int64", "bool", "complex64", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.uint2]


def model_with(*weights):
    model = model_of([op("Relu", "x", "y")], {"x": rand(0, 2)})
    model.graph.initializer.extend(numpy_helper.from_array(w, f"w{at}") for at, w in enumerate(weights))
    return model


def loaded(source):
    try:
        return {name: (w.dtype, w.shape, w.tobytes()) for name, w in load_graph(source).weights.items()}
    except gpuonnx.ModelError as error:
        return str(error).replace(str(source) if not isinstance(source, bytes) else "The model", "")


def from_file_and_bytes(content, folder):
    (folder / "model.onnx").write_bytes(content)
    return loaded(folder / "model.onnx"), loaded(content)


def test_weights_of_every_kind_and_size_keep_their_values(tmp_path):
    shapes = [(), (3,), (0, 5), (33, 31), (129, 131)]
    weights = [np.asarray(np.abs(rand(1, *shape)) * 2 % 4).astype(kind) for kind in KINDS for shape in shapes]
    from_file, _ = from_file_and_bytes(model_with(*weights).SerializeToString(), tmp_path)
    assert list(from_file.values()) == [(w.dtype, w.shape, w.tobytes()) for w in weights]


def test_a_graph_that_is_written_in_two_parts_is_joined(tmp_path):
    more = onnx.ModelProto(graph={"initializer": [numpy_helper.from_array(rand(2, 50, 50), "late")]})
    content = model_with(rand(1, 40, 40)).SerializeToString() + more.SerializeToString()
    from_file, from_bytes = from_file_and_bytes(content, tmp_path)
    assert from_file == from_bytes
    assert list(from_file) == ["w0", "late"]


@pytest.mark.filterwarnings("ignore:The model.s opset")
def test_a_damaged_file_is_taken_as_protobuf_takes_it(tmp_path):
    weight = np.full((40, 40), 1.5, np.float32)
    content = model_with(weight, weight).SerializeToString()
    outside_data = [at for at, byte in enumerate(content.replace(weight.tobytes(), b"\xee" * 6400)) if byte != 0xEE]
    refused = 0
    for at in outside_data:
        for damaged in (content[:at], *(content[:at] + bytes([b]) + content[at + 1 :] for b in (0, 8, 0x4A, 0xFF))):
            from_file, from_bytes = from_file_and_bytes(damaged, tmp_path)
            assert from_file == from_bytes, (at, damaged[at : at + 1])
            refused += isinstance(from_file, str)
    assert 0 < refused < 5 * len(outside_data)


def test_weights_exist_only_once_while_a_file_is_read(tmp_path):
    weight = rand(1, 2048, 1024)
    onnx.save(model_with(weight), tmp_path / "model.onnx")
    tracemalloc.start()
    try:
        got = load_graph(tmp_path / "model.onnx").weights["w0"]
        assert tracemalloc.get_traced_memory()[1] == pytest.approx(weight.nbytes, rel=0.1)
    finally:
        tracemalloc.stop()
    assert got.flags.aligned and not got.flags.writeable


def test_a_weight_of_many_fields_is_left_to_protobuf(tmp_path, monkeypatch):
    words, reads, varint = np.array([f"word {at}" for at in range(20_000)], object), [], split_file._varint
    monkeypatch.setattr(split_file, "_varint", lambda file: reads.append(1) or varint(file))
    onnx.save(model_with(words), tmp_path / "model.onnx")
    assert load_graph(tmp_path / "model.onnx").weights["w0"].tolist() == words.tolist()
    assert 0 < len(reads) < 200
