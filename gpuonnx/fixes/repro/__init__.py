"""Writes a minimal reproducer of a culprit."""
