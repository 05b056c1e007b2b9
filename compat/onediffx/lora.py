"""LoRAs through diffusers and peft. "Fused" means active here: graphs merge the active ones themselves."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Sequence
from typing import Any

from peft.tuners.lora import LoraLayer
from torch import nn

__all__ = [
    "delete_adapters",
    "get_active_adapters",
    "load_and_fuse_lora",
    "load_lora_and_optionally_fuse",
    "set_and_fuse_adapters",
    "unfuse_lora",
    "update_graph_with_constant_folding_info",
]


@dataclasses.dataclass
class _Adapters:
    """Those that were loaded through this module. A pipeline's others are left as they are."""

    loaded: list[str] = dataclasses.field(default_factory=list)
    active: dict[str, float] = dataclasses.field(default_factory=dict)


_by_pipeline: weakref.WeakKeyDictionary[Any, _Adapters] = weakref.WeakKeyDictionary()  # so that none stays on one


def load_and_fuse_lora(
    pipeline: Any, pretrained_model_name_or_path_or_dict: Any, adapter_name: str | None = None, **others: Any
) -> None:
    load_lora_and_optionally_fuse(pipeline, pretrained_model_name_or_path_or_dict, adapter_name, fuse=True, **others)


def load_lora_and_optionally_fuse(
    pipeline: Any,
    pretrained_model_name_or_path_or_dict: Any,
    adapter_name: str | None = None,
    *,
    fuse: bool,
    lora_scale: float | None = None,
    offload_device: Any = None,
    use_cache: bool = False,
    **others: Any,
) -> None:
    """`offload_device` and `use_cache` have no effect."""
    ours, source = _adapters_of(pipeline), pretrained_model_name_or_path_or_dict
    taken = {name for layer in _layers(pipeline) for name in layer.scaling}
    name = adapter_name or next(each for number in itertools.count() if (each := f"default_{number}") not in taken)
    if name in ours.loaded:
        delete_adapters(pipeline, name)
    before = _others_active(pipeline)
    # diffusers empties a dict that it is given.
    pipeline.load_lora_weights(
        dict(source) if isinstance(source, dict) else os.fspath(source), adapter_name=name, **others
    )
    ours.loaded.append(name)
    if fuse:
        ours.active[name] = 1.0 if lora_scale is None else lora_scale
    _activate(pipeline, before)


def set_and_fuse_adapters(
    pipeline: Any,
    adapter_names: Sequence[str] | str | None = None,
    adapter_weights: Sequence[float] | float | None = None,
) -> None:
    ours = _adapters_of(pipeline)
    names = _known(ours, list(ours.active) if adapter_names is None else adapter_names)
    given = 1.0 if adapter_weights is None else adapter_weights
    weights = [given] * len(names) if isinstance(given, (int, float)) else list(given)
    if len(weights) != len(names):
        raise ValueError(f"there are {len(names)} adapter_names, but {len(weights)} adapter_weights")
    ours.active = dict(zip(names, weights, strict=True))
    _activate(pipeline, _others_active(pipeline))


def unfuse_lora(pipeline: Any) -> None:
    set_and_fuse_adapters(pipeline, [])


def delete_adapters(self: Any, adapter_names: Sequence[str] | str | None = None, safe_delete: bool = True) -> None:
    ours = _adapters_of(self)
    names, before = _known(ours, ours.loaded if adapter_names is None else adapter_names), _others_active(self)
    self.delete_adapters(names)
    _activate(self, before)


def get_active_adapters(self: Any) -> list[str]:
    return list(_adapters_of(self).active)


def update_graph_with_constant_folding_info(*_: Any, **__: Any) -> None:
    """Graphs hold no weights, so there is nothing to update."""


def _adapters_of(pipeline: Any) -> _Adapters:
    """Without those that `unload_lora_weights` or a deletion has removed since."""
    ours = _by_pipeline.setdefault(pipeline, _Adapters())
    present = {name for layer in _layers(pipeline) for name in layer.scaling}
    ours.loaded = [name for name in ours.loaded if name in present]
    ours.active = {name: weight for name, weight in ours.active.items() if name in present}
    return ours


def _known(ours: _Adapters, given: Sequence[str] | str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in ours.loaded:
            raise ValueError(f"no LoRA was loaded as {name!r}; these were: {', '.join(ours.loaded) or 'none'}")
    return names


def _layers(pipeline: Any) -> list[Any]:
    parts = (each for each in pipeline.components.values() if isinstance(each, nn.Module))
    return [layer for part in parts for layer in part.modules() if isinstance(layer, LoraLayer)]


def _others_active(pipeline: Any) -> list[str]:
    active = {name: None for layer in _layers(pipeline) for name in layer.active_adapters if name in layer.scaling}
    ours = _adapters_of(pipeline)
    return [name for name in active if name not in ours.loaded]


def _activate(pipeline: Any, others: list[str]) -> None:
    active = _adapters_of(pipeline).active
    for layer in _layers(pipeline):
        layer.set_adapter([*others, *active])
        for name, weight in active.items():
            layer.set_scale(name, weight)
