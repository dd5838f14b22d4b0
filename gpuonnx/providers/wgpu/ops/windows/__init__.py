"""Sliding-window operators: convolution and pooling."""
