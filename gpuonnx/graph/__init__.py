"""ONNX models as plain nodes. No GPU."""
