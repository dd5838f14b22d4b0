"""Operators over time: recurrent layers, linear attention and Fourier transforms."""
