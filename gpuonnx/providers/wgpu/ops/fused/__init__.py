"""onnxruntime's fusions of standard operators."""
