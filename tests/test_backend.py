"""The onnx.backend adapter, driven by ONNX's own test runner."""

import re
import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import gpuonnx
from gpuonnx import backend
from tests.support.graphs import model_of, op, rand

CASES = ["gemm_all_attributes", "lstm_with_peepholes", "top_k", "attention_4d_gqa", "loop11", "sequence_insert_at_back"]


@pytest.fixture(scope="module")
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return onnx.backend.test.BackendTest(backend, __name__).test_cases["OnnxBackendNodeModelTest"]


@pytest.mark.filterwarnings("ignore:.*fell back to the CPU")
@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("case", CASES)
def test_onnx_runs_its_tests_on_the_backend(node_tests, case, device):
    result = unittest.TestResult()
    node_tests(f"test_{case}_{device}").run(result)
    assert (result.testsRun, result.errors, result.failures, result.skipped) == (1, [], [], [])


def test_inputs_by_position_or_name_and_outputs_by_either():
    x, w = rand(0, 3), rand(1, 3)
    prepared = backend.prepare(model_of([op("Add", "x w", "y")], {"x": x, "w": w}, weights={"w": w}))
    for inputs in ([x], {"x": x}, x):
        outputs = prepared.run(inputs)
        assert outputs["y"] is outputs[0]
        np.testing.assert_array_equal(outputs.y, x + w)


@pytest.mark.parametrize(("device", "result"), [("CUDA", 2), ("CUDA:0", 2), ("CPU", -2)])
def test_the_device_decides_whether_kernels_run(device, result):
    wrong_neg = gpuonnx.kernel("", "Neg")(lambda ctx, x: x)
    assert backend.run_node(op("Neg", "x", "y"), [np.float32(2)], device, kernels=[wrong_neg]).y == result


def test_run_node_takes_an_opset_and_omitted_inputs():
    x = np.zeros((1, 2, 2), np.float32)
    assert backend.run_node(op("Softmax", "x", "y"), [x]).y.max() == 0.5
    assert backend.run_node(op("Softmax", "x", "y"), [x], opset_version=11).y.max() == 0.25
    assert backend.run_node(op("Clip", "x - high", "y"), [x, np.float32(-1)]).y.max() == -1


@pytest.mark.parametrize(
    ("inputs", "device", "message"),
    [([1.0], "TPU", "no device 'TPU'"), ([1.0], "CUDA:x", "no device"), ([1.0, 2.0], "CUDA", "needs 'x'")],
)
def test_mistakes_are_explained(inputs, device, message):
    with pytest.raises(gpuonnx.InputError, match=re.escape(message)):
        backend.run_node(helper.make_node("Neg", ["x"], ["y"]), inputs, device)
