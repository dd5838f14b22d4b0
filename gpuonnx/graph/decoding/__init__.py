"""The inputs of a language model, step by step."""
