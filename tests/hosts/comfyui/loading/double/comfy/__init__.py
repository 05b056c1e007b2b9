"""A double of ComfyUI 0.33: one small model, and the ways to load it. `contract.py` holds both to the same facts."""
