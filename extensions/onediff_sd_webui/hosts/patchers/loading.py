"""How a graph holds a layer that is quantised, offloaded, under dynamic VRAM, or merges a LoRA on each call."""

import functools
from collections.abc import Mapping
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...capture.host import package_of
from ...capture.vouched import Duty, Vouched, Way, has_own_forward

FUNCTIONS: Mapping[str, Duty] = {
    "cast_bias_weight": Duty.FETCH,
    "uncast_bias_weight": Duty.RELEASE,
    "linear_input_act": Duty.CALL,
    "weights_manual_cast": Duty.FETCH,  # these three are Forge's
    "get_weight_and_bias": Duty.FETCH,
    "main_stream_worker": Duty.HOLD,
}
# What dynamic VRAM keeps on layers and blocks. Only the fetch of a layer with `_v` reads it.
BOOKKEEPING = frozenset(
    {"_pin_state", "_pins", "_prefetch", "_v_signature", "_v_weight", "_v_bias", "seed_key"}
    | {"weight_lowvram_function", "bias_lowvram_function", "_v_block", "_v_block_faulted", "_comfy_graph"}
)
_CASTS = ("comfy_cast_weights", "ldm_patched_cast_weights", "parameters_manual_cast")
_OFFLOADED = frozenset(f"prev_{name}" for name in _CASTS)
# With one of these a layer's weight lies in dynamic VRAM, or gets a LoRA on each call. Its parameter lacks that LoRA.
_FETCHING = frozenset({"_v", "weight_function", "bias_function", "forge_online_loras"})
_MULTIPLIES_IN_FULL = ("_full_precision_mm", "comfy_force_cast_weights", "forge_force_cast_weights")
_FLOAT_LAYOUTS = ("TensorCoreFP8", "TensorCoreMXFP8", "TensorCoreNVFP4")  # beside a plain input, they are dequantised
LENT = Vouched(Way.LEND, moving=("weight", "bias"), unread=_FETCHING)


def vouch_for(layer: nn.Module, package: str, device: str) -> Vouched | None:
    """`package` is the host's. None for a layer whose parameters are all that it computes with."""
    attributes, kind = vars(layer), cast(Any, type(layer))
    weight = attributes["_parameters"]["weight"]
    is_away = not _OFFLOADED.isdisjoint(attributes) or (weight.is_cpu and not device.startswith("cpu"))
    fetches = any(map(attributes.get, _FETCHING)) or (is_away and any(getattr(layer, x, False) for x in _CASTS))
    is_packed = type(weight) not in (nn.Parameter, Tensor) or not weight.is_floating_point()
    in_fp8 = weight.dtype.itemsize == 1 and _may_multiply_in_fp8(kind)
    if not (fetches or in_fp8 or (is_packed and not layer._modules)) or not has_own_forward(layer):
        return None
    is_known = all(package_of(each.__module__) in (package, "torch", "builtins") for each in kind.__mro__)
    if in_fp8 or not is_known or (is_packed and not _is_only_dequantised(layer, weight)):
        return Vouched(Way.CALL, rounds_input=in_fp8 or hasattr(weight, "_layout_cls") or weight.dtype is torch.int8)
    moving = LENT.moving if weight.dim() > 1 else ()  # some models read a norm's parameter themselves
    return LENT._replace(device=torch.device(device), moving=moving, unpacks=is_packed)


def _is_only_dequantised(layer: nn.Module, weight: Tensor) -> bool:
    """As on a card that cannot multiply in its format."""
    is_linear = hasattr(layer, "in_features") and weight.dim() == 2
    in_full = any(map(vars(layer).get, _MULTIPLIES_IN_FULL))
    return is_linear and in_full and str(getattr(weight, "_layout_cls", "")).startswith(_FLOAT_LAYOUTS)


@functools.lru_cache(maxsize=256)
def _may_multiply_in_fp8(kind: Any) -> bool:
    """By its code, since the attributes of such a layer differ from host to host."""
    methods = (each for base in kind.__mro__ for each in vars(base).values() if type(each) is FunctionType)
    return any("fp8_linear" in each.__code__.co_names for each in methods)
