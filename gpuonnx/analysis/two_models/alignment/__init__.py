"""Finds the tensors that two models have in common."""
