"""onnxruntime's attention operators and rotary embeddings."""
