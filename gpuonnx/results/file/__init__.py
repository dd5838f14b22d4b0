"""Saves and loads results."""
