"""Compares two different graphs of one model, layer by layer."""
