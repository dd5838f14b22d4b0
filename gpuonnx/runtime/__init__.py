"""The node-by-node executor, its records, and the provider interface."""
