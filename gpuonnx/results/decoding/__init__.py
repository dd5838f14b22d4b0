"""The result of a decoding loop."""
