"""Finds unwritten elements, stray writes and races in a kernel."""
