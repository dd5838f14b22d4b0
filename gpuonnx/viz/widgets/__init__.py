"""The notebook widgets."""
