"""Figures made from plain results. No widget code."""
