"""onnxruntime's own operators, from their specifications, so that its CPU kernels are not the only witness."""
