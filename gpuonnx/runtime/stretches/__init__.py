"""Runs stretches of consecutive nodes at once, ahead of the executor."""
