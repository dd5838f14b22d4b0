"""Reads, checks and generates feeds."""
