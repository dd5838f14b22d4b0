"""Diff, Trace, Stepper and Finding: the public faces of a run."""
