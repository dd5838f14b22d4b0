"""Adapters, buffers, shaders and dispatch. No ONNX."""
