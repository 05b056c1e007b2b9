"""The `oneflow` engine: an nn.Graph in a worker with a private Python. OneFlow is never imported in the host."""
