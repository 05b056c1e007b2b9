"""Tells from a LoRA file's header whether it was made for another model family. The WebUI would merge what it can."""

import functools
import os
import re
from typing import NamedTuple
from weakref import WeakKeyDictionary

import safetensors
from torch import nn

_Sides = tuple[int, int]  # outputs and inputs
_Layout = tuple[set[int], dict[str, _Sides]]  # a UNet's prompt widths, and its layers by their names in a LoRA
_LAYOUTS = WeakKeyDictionary[nn.Module, _Layout]()  # kept, since the panel asks while the steps run
_IN_A_UNET = re.compile(r"(input|output|middle|down|up|mid)_block")
_IN_A_TRANSFORMER = re.compile(r"(double|single|joint|transformer)_blocks")
_READS_THE_PROMPT = re.compile(r"attn2[._](processor\.)?to_k[._](lora_down|lora_A|lora\.down|hada_w1_b)")
_FACTOR = re.compile(r"(.+?)[._](?:lora_(down|A)|lora_up|lora_B)\.weight")
_BY_ITS_PATH = re.compile(r"lora_unet_((?:input_blocks|output_blocks|middle_block)_.+)")


class _Made(NamedTuple):
    for_a_unet: bool = False
    for_a_transformer: bool = False
    prompt_widths: frozenset[int] = frozenset()  # 768 in SD1, 1024 in SD2 and 2048 in SDXL
    layers: tuple[tuple[str, _Sides], ...] = ()  # those in a UNet, by their names in the file


def is_misfit(file: str, denoiser: nn.Module) -> bool:
    """False where the file does not tell."""
    try:
        made = _read(file, os.path.getmtime(file))
    except (OSError, safetensors.SafetensorError):
        return False
    if not hasattr(denoiser, "input_blocks"):
        return made.for_a_unet
    prompt_widths, own = _LAYOUTS.get(denoiser) or _LAYOUTS.setdefault(denoiser, _layout_of(denoiser))
    if made.for_a_transformer or not made.prompt_widths <= prompt_widths:
        return True
    any_sides = set(own.values())
    return not all(
        own.get(path[1]) == sides if (path := _BY_ITS_PATH.fullmatch(name)) else sides in any_sides
        for name, sides in made.layers
    )


def is_damaged(file: str) -> bool:
    try:
        _read(file, os.path.getmtime(file))
    except (OSError, safetensors.SafetensorError):
        return file.lower().endswith(".safetensors")
    return False


def _layout_of(unet: nn.Module) -> _Layout:
    layers = dict(unet.named_modules())
    prompt_widths = {layer.in_features for path, layer in layers.items() if path.endswith("attn2.to_k")}
    return prompt_widths, {path.replace(".", "_"): sides for path, each in layers.items() if (sides := _sides_of(each))}


def _sides_of(layer: nn.Module) -> _Sides | None:
    found = vars(layer)
    return next(
        (
            (found[f"out_{x}"], found[f"in_{x}"])
            for x in ("features", "channels")
            if f"out_{x}" in found and f"in_{x}" in found
        ),
        None,
    )


@functools.lru_cache(maxsize=64)
def _read(file: str, _changed_at: float) -> _Made:
    with safetensors.safe_open(file, "pt") as tensors:
        names = list(tensors.keys())
        in_a_unet = list(filter(_IN_A_UNET.search, names))
        widths = frozenset(
            tensors.get_slice(name).get_shape()[-1] for name in filter(_READS_THE_PROMPT.search, in_a_unet)
        )
        factors = [
            (found, tensors.get_slice(name).get_shape()) for name in in_a_unet if (found := _FACTOR.fullmatch(name))
        ]
    inputs = {found[1]: shape[1] for found, shape in factors if found[2] and shape[1:]}
    layers = tuple(
        (found[1], (shape[0], inputs[found[1]]))
        for found, shape in factors
        if not found[2] and found[1] in inputs and shape
    )
    return _Made(bool(in_a_unet), not in_a_unet and any(map(_IN_A_TRANSFORMER.search, names)), widths, layers)
