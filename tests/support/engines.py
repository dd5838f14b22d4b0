"""One node on onnxruntime or onnx.reference directly, with none of gpuonnx's corrections."""

import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.support.graphs import one_node


def on_onnxruntime(kind, *inputs, **options):
    import onnxruntime

    model, feeds = one_node(kind, *inputs, **options)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def on_onnx_reference(kind, *inputs, **options):
    model, feeds = one_node(kind, *inputs, **options)
    return ReferenceEvaluator(model).run(None, feeds)[0]


def assert_near(got, want, tolerance=2e-5):
    """For results of about unit size. Those in float16 get the room of their own rounding."""
    tolerance = max(tolerance, 2e-3) if got.dtype == np.float16 else tolerance
    assert got.shape == want.shape
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), tolerance, tolerance)
