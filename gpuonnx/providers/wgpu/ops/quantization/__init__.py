"""Quantization, and arithmetic on quantized values."""
