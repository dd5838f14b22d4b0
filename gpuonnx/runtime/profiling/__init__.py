"""Profiles a run node by node."""
