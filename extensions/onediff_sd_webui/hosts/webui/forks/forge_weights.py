"""The layers of Forge and Forge Neo that unpack a GGUF weight, or convert their parameters on their first call."""

import torch
from torch import Tensor, nn


def unpacks_gguf(layer: nn.Module) -> bool:
    """Its fetch gives a plain weight, and the rest of its code is that of any other layer."""
    return hasattr(layer._parameters.get("weight"), "gguf_cls") and _names(layer, "dequantize_tensor")


def settle(model: nn.Module) -> None:
    """Makes the conversions that its layers would make in the first step, where no graph could hold them.

    A layer converts to its input's dtype, which is almost always the model's. Only exact conversions are made
    here, so a layer that gets another dtype still computes with its own values.
    """
    if not isinstance(dtype := getattr(model, "computation_dtype", None), torch.dtype):
        return
    for layer in (each for each in model.modules() if _names(each, "tensor2parameter")):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.dtype == dtype or not _is_plain(weight):
                continue
            converted = weight.to(dtype)
            if torch.equal(converted.float(), weight.float()):
                setattr(layer, name, nn.Parameter(converted, False) if type(converted) is Tensor else converted)


def _is_plain(weight: Tensor) -> bool:
    return weight.is_floating_point() and (type(weight) is nn.Parameter or getattr(weight, "gguf_cls", True) is None)


def _names(layer: nn.Module, function: str) -> bool:
    code = getattr(type(layer).forward, "__code__", None)
    return code is not None and function in code.co_names
