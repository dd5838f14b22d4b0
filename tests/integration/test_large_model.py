"""A model over 2 GB. Its file is sparse, so it takes no room on disk."""

import tracemalloc

import numpy as np
import onnx

import gpuonnx
from tests.support.graphs import blamed, ints, model_of, op, rand

TABLES, ROWS, WIDTH = 18, 30_000, 1024
TABLE_BYTES = ROWS * WIDTH * 4
FEEDS = {"at": ints(-1)}


def large_model(folder):
    """The sum of the last rows of the tables, which are zero elsewhere."""
    nodes = [op("Gather", f"table{at} at", f"row{at}") for at in range(TABLES)]
    model = model_of([*nodes, op("Sum", " ".join(node.output[0] for node in nodes), "y")], FEEDS)
    with (folder / "weights.bin").open("wb") as file:
        for at in range(TABLES):
            file.seek((at + 1) * TABLE_BYTES - WIDTH * 4)
            file.write(rand(at, WIDTH).tobytes())
            table = model.graph.initializer.add(name=f"table{at}", dims=[ROWS, WIDTH], data_type=1, data_location=1)
            for key, value in {"location": "weights.bin", "offset": at * TABLE_BYTES, "length": TABLE_BYTES}.items():
                table.external_data.add(key=key, value=str(value))
        assert file.tell() > 2**31
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_a_fault_is_found_and_no_weight_is_copied(tmp_path):
    path = large_model(tmp_path)
    tracemalloc.start()
    try:
        session = gpuonnx.Session(path)
        diff = session.diff(FEEDS, patch={"row17": lambda row: row * 1.001})
        (y,) = session.run(None, FEEDS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (blamed(diff), diff.coverage) == ([("Gather_row17", "mismatch")], 1)
    np.testing.assert_allclose(y[0], sum(rand(at, WIDTH) for at in range(TABLES)), atol=1e-5)
    assert peak < TABLE_BYTES


def test_weights_that_do_not_fit_into_one_protobuf_are_fed_to_onnxruntime(webgpu, monkeypatch):
    monkeypatch.setattr("gpuonnx.graph.extract._MAX_EMBEDDED", 16)
    nodes = [op("Neg", "x", "n"), op("MatMul", "n w", "m"), op("Add", "m b", "y")]
    model = model_of(nodes, {"x": rand(0, 2, 3)}, {"w": rand(1, 3, 4), "b": rand(2, 4)})
    diff = webgpu(model).diff(patch={"n": lambda n: n * 2})  # a culprit has the other nodes run as a group
    assert (blamed(diff), diff.coverage) == ([("Neg_n", "mismatch")], 1)
