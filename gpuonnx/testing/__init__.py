"""Checks of your own models and kernels, in a notebook or a test."""

from gpuonnx.testing.check import CheckFailed, CheckSummary, check_kernel
from gpuonnx.testing.matches import MatchFailed, assert_matches

__all__ = ["CheckFailed", "CheckSummary", "MatchFailed", "assert_matches", "check_kernel"]
