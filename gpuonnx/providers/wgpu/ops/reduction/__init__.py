"""Reductions, and the softmax and normalization layers built on them."""
