"""A PyTorch model as the reference. Importing any module here imports torch."""
