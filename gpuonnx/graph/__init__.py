"""Models as plain nodes: loading, naming, inputs and one-node extraction. No GPU."""

from gpuonnx.graph.deferring import import_deferring

# sympy takes half a second to import, and serves only arithmetic on symbolic dimensions, which we never do.
import_deferring("onnx_ir", ["sympy", "onnx_ir._symbolic_shapes"])
