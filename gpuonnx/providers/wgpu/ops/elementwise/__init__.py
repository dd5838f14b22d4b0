"""Arithmetic, activations, logic and casts."""
