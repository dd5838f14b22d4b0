"""The registry of providers, and the three that are built in."""
