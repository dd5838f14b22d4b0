"""Checks for your own kernels, in a notebook or a test."""

from gpuonnx.testing.check import CheckFailed, CheckSummary, check_kernel

__all__ = ["CheckFailed", "CheckSummary", "check_kernel"]
