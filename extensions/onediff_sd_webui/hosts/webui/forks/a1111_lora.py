"""The built-in Lora extension merges inside each layer's forward, which a graph skips. This runs its merge instead."""

import itertools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from modules import shared
from torch import nn

BOOKKEEPING = frozenset(
    {"network_current_names", "network_weights_backup", "network_bias_backup", "fp16_weight", "fp16_bias"}
)
_PATCHED_LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm, nn.MultiheadAttention)


def _networks() -> Any:
    """Lora's main module, or None if that extension is switched off."""
    module = sys.modules.get("networks")
    return module if hasattr(module, "network_apply_weights") else None


def owns(namespace: dict[str, Any]) -> bool:
    networks = _networks()
    return networks is not None and namespace is vars(networks)


def _wanted(networks: Any) -> tuple[Any, ...]:
    return tuple((net.name, net.te_multiplier, net.unet_multiplier, net.dyn_dim) for net in networks.loaded_networks)


def active() -> list[tuple[str, float]]:
    networks = _networks()
    return [] if networks is None else [(net.name, net.unet_multiplier) for net in list(networks.loaded_networks)]


def _is_functional() -> bool:
    return bool(getattr(shared.opts, "lora_functional", False))


def unmerged_networks() -> tuple[Any, ...] | None:
    """With the setting "use old method", LoRAs are side computations, and so part of what is computed."""
    networks = _networks()
    return _wanted(networks) if networks is not None and _is_functional() else None


def has_unmerged_network(layer: nn.Module) -> bool:
    networks = _networks()
    if networks is None or not _is_functional() or isinstance(layer, nn.MultiheadAttention):
        return False
    return any(vars(layer).get("network_layer_name") in net.modules for net in networks.loaded_networks)


class Merger:
    def __init__(self, modules: Sequence[nn.Module], note_seconds: Callable[[float], None]) -> None:
        self._note_seconds = note_seconds
        self._layers = [
            each for each in modules if isinstance(each, _PATCHED_LAYERS) and "network_layer_name" in vars(each)
        ]
        self._attributes = [vars(layer) for layer in self._layers]

    def __call__(self) -> None:
        networks = _networks()
        if networks is None:
            return
        functional = _is_functional()
        if functional and not networks.loaded_networks:
            return  # as the host does
        wanted = () if functional else _wanted(networks)
        # Ask the layers themselves: any eager call since the last one may have merged something else.
        merged = list(map(dict.get, self._attributes, itertools.repeat("network_current_names"), itertools.repeat(())))
        if merged.count(wanted) == len(merged):
            return
        start = time.perf_counter()
        with torch.no_grad():
            for layer in self._layers:
                if functional and not isinstance(layer, nn.MultiheadAttention):
                    networks.network_restore_weights_from_backup(layer)
                    networks.network_reset_cached_weight(layer)
                else:
                    networks.network_apply_weights(layer)
        self._note_seconds(time.perf_counter() - start)
