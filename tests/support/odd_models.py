"""The clean model that the odd and the broken ones are made from."""

import numpy as np
import onnx
import pytest

from tests.support.graphs import model_of, op, rand

FEEDS = {"x": rand(0, 2, 3)}
WEIGHTS = {"w": rand(1, 3, 4), "b": rand(2, 4)}
EXPECTED = np.maximum(FEEDS["x"] @ WEIGHTS["w"] + WEIGHTS["b"], 0)


def clean():
    return model_of([op("MatMul", "x w", "m"), op("Add", "m b", "a"), op("Relu", "a", "y")], FEEDS, WEIGHTS)


def saved_apart(folder, model=None, name="model.onnx", **options):
    """With its weights in weights.bin."""
    folder.mkdir(parents=True, exist_ok=True)
    options = {"location": "weights.bin", "size_threshold": 0} | options
    onnx.save(model or clean(), folder / name, "protobuf", save_as_external_data=True, **options)
    return folder / name


def repointed(path, **entries):
    """Rewrite what the model says of its external data."""
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())
    return path


def parsed(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("needs the right to make symbolic links")
