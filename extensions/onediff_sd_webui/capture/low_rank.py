"""LoRA layers as peft makes them. A graph sees a plain layer, and is given a copy of its weight with the LoRAs merged.

So adapters, ranks and strengths are no part of any graph, and cost nothing on a step that does not change them.
"""

import collections
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..graph.nodes import Ineligible, is_weight

STRENGTHS = "scaling"  # a layer's attribute, by adapter. No guard watches it, since each call reads it anew.
_PEFT = "peft.tuners.lora.layer"
_SHARE_OF_FREE_VRAM = 0.5


class Update(NamedTuple):
    """A weight gains `strength * up @ down`. The two are slots among the region's tensors."""

    down: int
    up: int
    layer: Any
    adapter: str

    @property
    def strength(self) -> float:
        return float(self.layer.scaling[self.adapter])


Updates = Mapping[int, tuple[Update, ...]]  # by the weight's slot


def is_lora_layer(module: nn.Module) -> bool:
    return STRENGTHS in vars(module) and isinstance(module, getattr(sys.modules.get(_PEFT), "LoraLayer", ()))


def uses_strengths(code: CodeType) -> bool:
    """Such as the code behind diffusers' argument `scale`."""
    return STRENGTHS in code.co_names and any("lora" in each.lower() for each in (*code.co_names, code.co_filename))


def state_of_loras(layers: Iterable[Any]) -> tuple[Any, ...]:
    return tuple((*each.scaling.values(), *each.active_adapters, each.disable_adapters) for each in layers)


class LoraCollector:
    """Notes, during a recording, which LoRAs each weight is used with."""

    def __init__(self, slot_of: Callable[[Tensor], int | None], has_room: Callable[[], bool]) -> None:
        self._updates: dict[int, tuple[Update, ...]] = {}
        self._calls: collections.Counter[int] = collections.Counter()
        self._slot_of, self._has_room = slot_of, has_room

    def updates_for(self, graph: fx.Graph, weight_slots: list[int]) -> Updates:
        """Those since the last piece."""
        updates, calls, self._updates, self._calls = self._updates, self._calls, {}, collections.Counter()
        for slot, weight in zip(weight_slots, filter(is_weight, graph.nodes), strict=True):
            if slot in updates and len(weight.users) > calls[slot]:
                raise Ineligible("it uses a weight both with a LoRA and without it")
        return updates

    def plain_call(self, layer: Any, x: Tensor) -> tuple[Any, tuple[Any, ...]] | None:
        """The torch call that stands for the layer's. None if its LoRAs cannot be merged."""
        base, peft = layer.base_layer, sys.modules[_PEFT]
        if type(layer) not in (peft.Linear, peft.Conv2d) or not _is_plain(base):
            return None
        if layer.merged and layer.disable_adapters:  # its call takes them out of the weight
            return None
        is_idle = layer.merged or layer.disable_adapters
        names = [] if is_idle else [name for name in layer.active_adapters if name in layer.lora_A]
        if names and not (self._has_room() and all(_only_adds_a_matmul(layer, name) for name in names)):
            return None
        found: list[Any] = [
            (self._slot_of(layer.lora_A[name].weight), self._slot_of(layer.lora_B[name].weight), layer, name)
            for name in names
        ]
        slot, updates = self._slot_of(base.weight), tuple(Update(*each) for each in found)
        if slot is None or any(None in each for each in found):
            return None
        if updates:
            if self._updates.setdefault(slot, updates) != updates:
                return None
            self._calls[slot] += 1
        if isinstance(base, nn.Linear):
            return functional.linear, (x, base.weight, base.bias)
        return torch.conv2d, (x, base.weight, base.bias, base.stride, base.padding, base.dilation, base.groups)


def _is_plain(layer: nn.Module) -> bool:
    is_plain_conv = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
    return type(layer) is nn.Linear or is_plain_conv


def _only_adds_a_matmul(layer: Any, name: str) -> bool:
    """Unlike DoRA and the other variants."""
    down, up, dropout = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if layer.use_dora.get(name) or name in getattr(layer, "lora_variant", ()):
        return False
    geometry = ("kernel_size", "stride", "padding", "dilation")
    return (
        all(_is_plain(each) and each.bias is None for each in (down, up))
        and all(getattr(down, side, None) == getattr(layer.base_layer, side, None) for side in geometry)
        and (type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training))
        and isinstance(layer.scaling[name], (int, float))
    )


def has_room_for_copies(modules: Iterable[Any], held_bytes: int) -> bool:
    layers = filter(is_lora_layer, modules)
    weights = [each.base_layer.weight for each in layers if not each.merged and _is_plain(each.base_layer)]
    if not weights or not weights[0].is_cuda:
        return True
    device = weights[0].device
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return bool(sum(each.nbytes for each in weights) <= _SHARE_OF_FREE_VRAM * (free + held_bytes))
