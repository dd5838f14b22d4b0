"""Finds and confirms a change that makes the outputs right."""
