"""LoRA layers as peft makes them. A graph sees a plain layer, and is given a copy of its weight with the LoRAs merged.

So adapters, ranks and strengths are no part of any graph, and cost nothing on a step that does not change them.
"""

import collections
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from ..graph.ambient import plain_torch
from ..graph.nodes import Ineligible, Unsettled, is_weight

STRENGTHS = "scaling"  # a layer's attribute, by adapter. No guard watches it, since each call reads it anew.
_PEFT = "peft.tuners.lora.layer"
_SHARE_OF_FREE_VRAM = 0.5


class Update(NamedTuple):
    """A weight gains `strength * up @ down`. The two are slots among the region's tensors."""

    down: int
    up: int
    layer: Any
    adapter: str
    factor: float  # by which the region's own code scales it for the call

    @property
    def strength(self) -> float:
        return float(self.layer.scaling[self.adapter]) * self.factor


Updates = Mapping[int, tuple[Update, ...]]  # by the weight's slot


def is_lora_layer(module: nn.Module) -> bool:
    return STRENGTHS in vars(module) and isinstance(module, getattr(sys.modules.get(_PEFT), "LoraLayer", ()))


def state_of_loras(layers: Iterable[Any]) -> tuple[Any, ...]:
    return tuple((*each.scaling.values(), *each.active_adapters, each.disable_adapters) for each in layers)


class LoraCollector:
    """Notes, during a recording, which LoRAs each weight is used with."""

    def __init__(
        self, layers: Iterable[nn.Module], slot_of: Callable[[Tensor], int | None], has_room: Callable[[], bool]
    ) -> None:
        self._at_the_start: dict[Any, Any] = {
            each: dict(vars(each)[STRENGTHS]) for each in filter(is_lora_layer, layers)
        }
        self._updates: dict[int, tuple[Update, ...]] = {}
        self._calls: collections.Counter[int] = collections.Counter()
        self._slot_of, self._has_room = slot_of, has_room
        self._users: set[str] = set()  # the functions that have used the strengths

    @property
    def has_scaled(self) -> bool:
        return bool(self._users and self._at_the_start)

    def note_code(self, code: CodeType) -> None:
        if STRENGTHS in code.co_names and any("lora" in each.lower() for each in (*code.co_names, code.co_filename)):
            self._users.add(code.co_name)

    def layers_to_pin(self) -> list[nn.Module]:
        """After the call: all, unless the region's code at most scaled their strengths, as for diffusers' `scale`."""
        pairs = [(layer.scaling.get(name), was) for layer, at in self._at_the_start.items() for name, was in at.items()]
        if not all(now is was or (isinstance(now, (int, float)) and math.isclose(now, was)) for now, was in pairs):
            raise Unsettled("it changes the strength of a LoRA")
        is_known = self._users <= {"scale_layer", "unscale_layer"} and all(was for _, was in pairs)
        return list(self._at_the_start) if self._users and not is_known else []

    def factors(self, layer: Any) -> dict[str, float]:
        """By which the region's code has scaled this layer's adapters."""
        before = self._at_the_start.get(layer, {})
        scaled = {name: layer.scaling[name] for name in before if layer.scaling[name] is not before[name]}
        if any(now and not before[name] for name, now in scaled.items()):
            raise Ineligible("it switches a LoRA on")
        return {name: now / before[name] for name, now in scaled.items() if before[name]}

    def updates_for(self, graph: fx.Graph, weight_slots: list[int]) -> Updates:
        """Those since the last piece."""
        updates, calls, self._updates, self._calls = self._updates, self._calls, {}, collections.Counter()
        for slot, weight in zip(weight_slots, filter(is_weight, graph.nodes), strict=True):
            if slot in updates and len(weight.users) > calls[slot]:
                raise Ineligible("it uses a weight both with a LoRA and without it")
        return updates

    def plain_call(self, layer: Any, x: Tensor) -> tuple[Any, tuple[Any, ...]] | None:
        """The torch call that stands for the layer's. None if its LoRAs cannot be merged."""
        base, names = layer.base_layer, mergeable_adapters(layer)
        if names is None or not _is_plain(base) or (names and not self._has_room()):
            return None
        factors = self.factors(layer)
        slots: list[Any] = [
            [self._slot_of(each[name].weight) for each in (layer.lora_A, layer.lora_B)] for name in names
        ]
        updates = tuple(Update(*at, layer, name, factors.get(name, 1)) for at, name in zip(slots, names, strict=True))  # type: ignore[call-arg]
        if (slot := self._slot_of(base.weight)) is None or any(None in each for each in slots):
            return None
        if updates:
            if self._updates.setdefault(slot, updates) != updates:
                return None
            self._calls[slot] += 1
        if isinstance(base, nn.Linear):
            return functional.linear, (x, base.weight, base.bias)
        return torch.conv2d, (x, base.weight, base.bias, base.stride, base.padding, base.dilation, base.groups)


def mergeable_adapters(layer: Any) -> list[str] | None:
    """Those that a call would add. None if it would do anything else."""
    peft = sys.modules[_PEFT]
    if type(layer) not in (peft.Linear, peft.Conv2d) or (layer.merged and layer.disable_adapters):
        return None
    is_idle = layer.merged or layer.disable_adapters
    names = [] if is_idle else [name for name in layer.active_adapters if name in layer.lora_A]
    return names if all(_only_adds_a_matmul(layer, name) for name in names) else None


def with_loras(weight: Tensor, layer: Any, factors: Mapping[str, float]) -> Tensor:
    """A copy of a linear layer's weight that has just been fetched, with these adapters merged."""
    for name, factor in factors.items():
        up, down = (each[name].weight.to(weight) for each in (layer.lora_B, layer.lora_A))
        with plain_torch():
            weight = weight.addmm(up, down, alpha=layer.scaling[name] * factor)
    return weight


def call_scaled(
    layer: Any, factors: Mapping[str, float], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    own = layer.scaling
    try:
        layer.scaling = {name: strength * factors.get(name, 1) for name, strength in own.items()}
        return function(*args, **kwargs)
    finally:
        layer.scaling = own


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
