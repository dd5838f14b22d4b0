"""Runs a diff and gives each node its verdict."""
