"""Compares a decoding loop on a provider with one on the CPU."""
