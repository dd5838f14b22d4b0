"""Keeps captured tensors within a memory budget."""
