"""The CPU reference: one node at a time, with or without onnxruntime."""
