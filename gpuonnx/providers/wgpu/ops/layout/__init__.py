"""Operators that reshape, copy, pad or generate tensors."""
