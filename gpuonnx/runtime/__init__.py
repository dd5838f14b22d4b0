"""The one node-by-node loop, and what it leaves behind."""
