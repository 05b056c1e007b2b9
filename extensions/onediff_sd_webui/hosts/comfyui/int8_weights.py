"""Lets the mode int8 multiply by the weights of a checkpoint that is in int8 already, in comfy-kitchen's format."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...capture.vouched import ChangedForm, Int8Layer
from ...kernels.declared.int8 import HOSTS_GROUPS, LARGEST_BYTE, int8_rows
from ...kernels.int8_matmul import int8_matmul

_LAYOUT = "TensorWiseINT8Layout"
_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # comfy-kitchen's
_OTHER_WORK = "the host does more with a layer's input than to multiply it by an int8 weight"


def int8_layer(layer: Any) -> Int8Layer | None:
    is_linear = hasattr(layer, "in_features") and getattr(layer, "pre_quant_scale", None) is None
    group = _group_of(layer.weight) if is_linear else None
    return Int8Layer(group, layer.bias is not None, _multiply, _hosts_linear) if group in HOSTS_GROUPS else None


def _group_of(weight: Any) -> int | None:
    if getattr(weight, "_layout_cls", None) != _LAYOUT:
        return None
    notes = weight._params
    if getattr(notes, "transposed", False) or getattr(notes, "tiled", False):
        return None
    return notes.convrot_groupsize if getattr(notes, "convrot", False) else 1


class _Tokens:
    """Stands for the input in the layer's own code, which so fetches, patches and releases its weight as ever.

    It is no tensor, so any other use of it raises.
    """

    __slots__ = ("device", "dtype", "group", "layer", "ndim", "shape", "values")
    requires_grad = False

    def __init__(self, layer: Any, group: int, dtype: torch.dtype, values: Tensor) -> None:
        self.layer, self.group, self.dtype, self.values = layer, group, dtype, values
        self.shape, self.ndim, self.device = values.shape, values.ndim, values.device

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not functional.linear or kwargs:
            raise ChangedForm(_OTHER_WORK)
        return cls._times(*args)

    def _times(self, weight: Any, bias: Tensor | None = None) -> tuple[Tensor, ...]:
        """What the host has only lent is copied, since it is read after the release."""
        if type(weight) is Tensor:  # unpacked, for a LoRA
            values, scales = int8_rows(self.dtype, ((weight,),), None, LARGEST_BYTE, self.group)
        elif _group_of(weight) == self.group:
            values, own = weight._qdata.contiguous(), weight._params.scale
            scales = own.reshape(-1).expand(len(values)).to(self.device, torch.float32, copy=not self._keeps(own))
        else:
            raise ChangedForm(_OTHER_WORK)
        results = int8_matmul(self.values, values), scales
        return results if bias is None else (*results, bias.detach() if bias is self.layer.bias else bias.clone())

    def _keeps(self, scales: Tensor) -> bool:
        return scales is self.layer.weight._params.scale and scales.numel() > 1


def _multiply(layer: nn.Module, group: int, dtype: torch.dtype, values: Tensor) -> Any:
    return layer.forward(_Tokens(layer, group, dtype, values))


def _hosts_linear(x: Tensor, weight: Tensor, scales: Tensor, group: int) -> Any:
    return torch.ops.comfy_kitchen.int8_linear(x, weight, scales, None, _DTYPE_CODES[x.dtype], group > 1, group)
