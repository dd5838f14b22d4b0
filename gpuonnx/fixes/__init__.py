"""Reproducers, workarounds and float16 conversion."""
