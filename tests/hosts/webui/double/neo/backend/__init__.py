"""A double of Forge Neo 2.29's model code: its layers, and a transformer in its manner."""
