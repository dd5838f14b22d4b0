"""Saved results. docs/saving.md describes the file."""
