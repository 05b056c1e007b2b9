import comfy_kitchen as ck
from comfy_kitchen.tensor import QuantizedTensor

__all__ = ["QuantizedTensor", "ck"]
