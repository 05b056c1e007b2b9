"""Tells from a LoRA file's header whether it was made for another model family. The WebUI would merge what it can."""

import functools
import os
import re
from typing import NamedTuple

import safetensors
from torch import nn

_IN_A_UNET = re.compile(r"(input|output|middle|down|up|mid)_block")
_IN_A_TRANSFORMER = re.compile(r"(double|single|joint|transformer)_blocks")
_READS_THE_PROMPT = re.compile(r"attn2[._](processor\.)?to_k[._](lora_down|lora_A|lora\.down|hada_w1_b)")


class _Made(NamedTuple):
    for_a_unet: bool = False
    for_a_transformer: bool = False
    prompt_widths: frozenset[int] = frozenset()  # 768 in SD1, 1024 in SD2 and 2048 in SDXL


def is_misfit(file: str, denoiser: nn.Module) -> bool:
    """False where the file does not tell."""
    try:
        made = _read(file, os.path.getmtime(file))
    except (OSError, safetensors.SafetensorError):
        return False
    if not hasattr(denoiser, "input_blocks"):
        return made.for_a_unet
    keys = (layer for name, layer in denoiser.named_modules() if name.endswith("attn2.to_k"))
    return made.for_a_transformer or not made.prompt_widths <= {layer.in_features for layer in keys}


@functools.lru_cache(maxsize=64)
def _read(file: str, _changed_at: float) -> _Made:
    with safetensors.safe_open(file, "pt") as tensors:
        names = list(tensors.keys())
        in_a_unet = list(filter(_IN_A_UNET.search, names))
        widths = frozenset(
            tensors.get_slice(name).get_shape()[-1] for name in filter(_READS_THE_PROMPT.search, in_a_unet)
        )
    return _Made(bool(in_a_unet), not in_a_unet and any(map(_IN_A_TRANSFORMER.search, names)), widths)
