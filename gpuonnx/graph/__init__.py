"""Models as plain nodes: loading, naming, inputs and one-node extraction. No GPU."""
