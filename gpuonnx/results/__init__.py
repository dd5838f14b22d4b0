"""Diff, Trace and Finding: the public faces of a run."""
