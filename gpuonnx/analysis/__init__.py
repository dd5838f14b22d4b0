"""Bounds and verdicts, from plain data. The way to compute a node again is passed in."""
