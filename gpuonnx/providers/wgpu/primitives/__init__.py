"""The general shaders that built-in operators are made from."""
