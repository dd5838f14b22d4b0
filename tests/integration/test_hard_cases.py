"""Inputs on which GPU providers have gone wrong."""

import numpy as np
import onnxruntime
import pytest

import gpuonnx
from tests.support.cases import CASES
from tests.support.graphs import blamed

OVERFLOWS = {"layernorm_decomposed_fp16_outlier": [("Pow_squared", "overflow")]}
# Where onnxruntime itself is wrong.
KNOWN = {"slice_reverse_to_int64_max": [np.array(0)]}


@pytest.mark.parametrize("name", CASES)
def test_the_diff_finds_no_fault(name, each_reference):
    model, feeds = CASES[name]()
    diff = gpuonnx.Session(model).diff(feeds)
    assert blamed(diff) == OVERFLOWS.get(name, []), diff
    assert diff.coverage == 1, diff


@pytest.mark.parametrize("name", [name for name in CASES if name not in OVERFLOWS])
def test_the_values_are_those_of_onnxruntime(name):
    model, feeds = CASES[name]()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = KNOWN.get(name) or onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for got, want in zip(gpuonnx.Session(model).run(None, feeds), expected, strict=True):
        if want.dtype.kind != "f":
            np.testing.assert_array_equal(got, want, strict=True)
            continue
        # These two subtract nearly equal numbers, so their inputs' size sets the error.
        cancels = name in ("matmul_fp32_needs_full_mantissa", "layernorm_decomposed_large_mean")
        rtol = 16 * np.finfo(want.dtype).eps
        atol = 3e-4 if cancels else rtol * np.nanmedian(np.abs(want[want != 0]).astype(float)) if want.any() else 0
        np.testing.assert_allclose(got, want, rtol, atol, strict=True)
