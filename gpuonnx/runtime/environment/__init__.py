"""The packages and GPU libraries of this machine, as plain data."""
