"""ComfyUI's model code, and the copies of it in reForge, Forge and Forge Neo."""
