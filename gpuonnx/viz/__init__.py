"""Widgets, the HTML report and plots."""
