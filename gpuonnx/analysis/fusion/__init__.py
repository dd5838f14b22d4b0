"""Faults that show only when the model, or a part of it, runs as a whole."""
