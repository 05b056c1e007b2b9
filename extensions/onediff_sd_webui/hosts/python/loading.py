"""The ways in which diffusers and accelerate keep a layer's weights: in fp8, packed, or on another device."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...capture.forwards import is_own_forward
from ...capture.low_rank import is_lora_layer
from ...capture.vouched import Vouched, Way, has_own_forward, is_quantised, weights_of

_WRAPPING_MODULES = ("accelerate.hooks", "diffusers.hooks.hooks")
_GGUF = "diffusers.quantizers.gguf.utils"
_CASTS, _ALIGNS, _OFFLOADS = "LayerwiseCastingHook", "AlignDevicesHook", "GroupOffloadingHook"
_KNOWN_HOOKS = frozenset(
    {_CASTS, _ALIGNS, _OFFLOADS}
    | {"LayerExecutionTrackerHook", "LazyPrefetchGroupOffloadingHook", "PeftInputAutocastDisableHook"}
)


def wrapped_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())[:1]
    in_diffusers = [(vars(link), key) for link in links for key in ("original_forward", "forward")]
    return [(vars(module), "_old_forward"), *in_diffusers]


def vouch_for(layer: nn.Module) -> Vouched | None:
    hooks = {} if has_own_forward(layer) else _known_hooks(layer)
    if hooks is None or not (hooks or is_quantised(layer)):
        return None
    if is_lora_layer(layer) or (is_quantised(layer) and not _can_be_unpacked(layer)):
        return Vouched(Way.CALL)
    aligns, offloads = hooks.get(_ALIGNS), hooks.get(_OFFLOADS)
    if _reaches_other_layers(layer, hooks):
        return Vouched(Way.AROUND)
    device = offloads.group.onload_device if offloads else aligns.execution_device if aligns else None
    device = None if device is None else torch.device(device)
    if is_quantised(layer):
        return Vouched(Way.FETCH, device=device, fetch=_unpack, release=_release, forward=_linear)
    if hooks.keys() - {_CASTS, _ALIGNS} or (aligns and aligns.offload):
        return Vouched(Way.FETCH, device=device, fetch=_fetch, release=_release)
    return Vouched(Way.CAST, hooks[_CASTS].compute_dtype if _CASTS in hooks else None, device)


def _hooks_of(layer: nn.Module) -> list[Any]:
    """The innermost first."""
    attributes = vars(layer)
    hooks = [*attributes["_diffusers_hook"].hooks.values()] if "_diffusers_hook" in attributes else []
    return [*hooks, attributes["_hf_hook"]] if "_hf_hook" in attributes else hooks


def _known_hooks(layer: nn.Module) -> dict[str, Any] | None:
    """By their classes' names. None if anything else lies between the layer's `forward` and its class's."""
    hooks = {type(hook).__name__: hook for hook in _hooks_of(layer)}
    wrappers, forward = 0, layer.forward
    while type(forward) is functools.partial and forward.func.__module__ in _WRAPPING_MODULES:
        wrappers, forward = wrappers + 1, getattr(forward, "__wrapped__", None)  # type: ignore[assignment]
    is_own = is_own_forward(layer, forward) and any(
        is_own_forward(layer, x.get(key)) for x, key in wrapped_forwards(layer)
    )
    return hooks if wrappers and is_own and hooks.keys() <= _KNOWN_HOOKS else None


def _reaches_other_layers(layer: nn.Module, hooks: dict[str, Any]) -> bool:
    aligns, group = hooks.get(_ALIGNS), getattr(hooks.get(_OFFLOADS), "group", None)
    if group and (any(each is not layer for each in group.modules) or (group.modules and layer._modules)):
        return True
    if aligns and (aligns.io_same_device or aligns.skip_keys or (aligns.place_submodules and aligns.offload)):
        return True
    return bool(layer._modules) and not hooks.keys() <= {_ALIGNS, _OFFLOADS}


def _load(layer: nn.Module) -> None:
    for hook in reversed(_hooks_of(layer)):
        hook.pre_forward(layer)


def _fetch(layer: nn.Module) -> tuple[Tensor, ...]:
    _load(layer)
    return tuple([each.data for each in weights_of(layer).values()])  # the release will give the layer's own other data


def _release(layer: nn.Module) -> None:
    for hook in _hooks_of(layer):
        hook.post_forward(layer, None)


def _can_be_unpacked(layer: nn.Module) -> bool:
    """With its own CUDA kernels, GGUF's layer multiplies by the packed weight."""
    gguf = sys.modules.get(_GGUF)
    return type(layer) is getattr(gguf, "GGUFLinear", None) and getattr(gguf, "ops", None) is None


def _unpack(layer: Any) -> tuple[Tensor, ...]:
    _load(layer)
    weights = {**weights_of(layer), "weight": sys.modules[_GGUF].dequantize_gguf_tensor(layer.weight)}
    return tuple([each.to(layer.compute_dtype).data for each in weights.values()])


def _linear(layer: Any, inputs: Tensor) -> Tensor:
    return functional.linear(inputs, layer.weight, layer.bias)
