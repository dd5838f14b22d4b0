"""`gpuonnx.doctor`, and the search for an application's DLLs."""
