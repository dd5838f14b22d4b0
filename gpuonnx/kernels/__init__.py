"""The kernel decorator, its `ctx`, and the built-in operators."""
