"""Arguments on which each CUDA kernel is tried: those of a layer of SDXL, and awkward ones."""

from typing import Any

import torch
from torch import Tensor

from ...kernels.tokens import SILU, TANH_GELU, Norm, Term

KERNELS = (
    "cuda_group_norm",
    "cuda_joined_group_norm",
    "cuda_layer_norm",
    "cuda_geglu",
    "cuda_add_biased",
    "cuda_joined_norms",
    "cuda_joined_terms",
    "digest",
)
CHANNELS_LAST = "channels_last"  # no kernel of ours, but it is tried and left out like one
TRIED = (*KERNELS, CHANNELS_LAST)
TYPICAL = (2, 640, 64, 64)
AWKWARD = ((3, 96, 7, 13), (1, 1280, 1, 5))


def arguments_for(kernel: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> tuple[Any, ...]:
    def random(*sides: int) -> Tensor:
        return torch.randn(sides, device=device).to(dtype)

    def image() -> Tensor:
        return random(batch, height, width, channels).permute(0, 3, 1, 2) + 1

    batch, channels, height, width = shape
    tokens = batch, height * width, channels
    match kernel:
        case "cuda_group_norm":
            added = random(channels), random(batch, channels, 1, 1)
            return image(), *added, 32, random(channels), random(channels), 1e-5, True
        case "cuda_joined_group_norm":
            return image(), image(), 32, random(2 * channels), random(2 * channels), 1e-6, False
        case "cuda_layer_norm":
            return random(*tokens), random(*tokens), random(channels), random(channels), 1e-5
        case "cuda_geglu":
            return (random(*tokens[:2], 2 * channels),)
        case "cuda_add_biased":
            return image(), random(channels), image()
        case "cuda_joined_norms":
            scale, shift = random(batch, 1, 2 * channels).chunk(2, -1)
            modulated = Norm(random(*tokens), 1e-6, True, scale=scale.float(), one=1.0, shift=shift)
            matrices = random(height * width, 2 * channels).float()
            rotated = Norm(random(*tokens), 1e-6, weight=random(channels), matrices=matrices, sign=-1.0)
            return [list(modulated), list(rotated)], 1
        case "cuda_joined_terms":
            gated = Term(random(*tokens), factor=random(batch, 1, channels), addend=random(*tokens))
            activated = Term(random(*tokens), TANH_GELU), Term(random(*tokens), SILU, random(*tokens))
            return [list(each) for each in (gated, *activated)], -1
    return image(), random(*tokens), random(channels)


def convolutions(dtype: torch.dtype, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """The image and the weight of a ResBlock's convolution at two levels of a UNet, in the plain layout."""
    batch, channels, height, width = TYPICAL
    shapes = (batch, channels // 2, height, width), (batch, channels, height // 2, width // 2)
    images = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    return [(x, x.new_empty(x.shape[1], x.shape[1], 3, 3).normal_(std=0.02)) for x in images]
