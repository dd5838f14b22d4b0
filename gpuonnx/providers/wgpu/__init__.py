"""The provider that runs WGSL kernels through wgpu."""
