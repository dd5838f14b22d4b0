"""Varies a node that the provider fails on, to find the smallest change that makes it run."""
