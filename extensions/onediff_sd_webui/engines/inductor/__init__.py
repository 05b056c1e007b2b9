"""The `inductor` engine: `replay`, with the work between its library calls fused into kernels by TorchInductor."""
