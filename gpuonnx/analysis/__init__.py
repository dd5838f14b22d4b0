"""Bounds, verdicts and profiles, from plain data. It knows no provider."""
