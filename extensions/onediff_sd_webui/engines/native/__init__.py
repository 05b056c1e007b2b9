"""The `native` engine's own kernels: C++ for a CPU, and Triton for a GPU. One build serves every graph."""
