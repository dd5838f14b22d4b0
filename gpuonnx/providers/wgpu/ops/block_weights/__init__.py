"""onnxruntime's operators on weights that are quantized in blocks, and its mixtures of experts."""
