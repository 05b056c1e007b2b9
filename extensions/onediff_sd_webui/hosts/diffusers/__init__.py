"""diffusers' pipelines: loading, compiling and offloading them."""
