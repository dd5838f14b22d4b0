"""What runs a node: the GPU through wgpu, or the CPU reference, behind one protocol."""
