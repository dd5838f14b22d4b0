"""Adapters, buffers, shaders and dispatch, on wgpu. No ONNX."""
