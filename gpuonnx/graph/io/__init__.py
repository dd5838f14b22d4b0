"""Loads and saves models."""
