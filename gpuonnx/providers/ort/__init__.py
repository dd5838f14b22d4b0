"""Any ONNX Runtime execution provider, run in a process of its own."""
