"""Runs If, Loop, Scan and function bodies as plain nodes."""
