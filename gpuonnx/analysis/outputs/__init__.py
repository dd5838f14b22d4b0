"""Explains model outputs that are far off although no node is at fault."""
