"""Operators that interpolate."""
