"""Error metrics, error bounds, and comparing a node with the CPU reference."""
