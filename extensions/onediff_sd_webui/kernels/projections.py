"""Linear layers that share their input. Each op also works without its derived value, which may not fit."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.ops import Kind, define
from .plans import planned


@define(Kind.DERIVED)
def stacked_weights(*weights: Tensor) -> Tensor:
    return torch.cat(weights)


@define(Kind.PRODUCT)
def merged_linear(
    x: Tensor,
    stacked: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    linear: Callable[..., Tensor] = functional.linear,
) -> Sequence[Tensor]:
    """`biases` may be empty."""
    if stacked is None:
        return [linear(x, weight, biases[i] if biases else None) for i, weight in enumerate(weights)]
    merged = linear(x, stacked, torch.cat(list(biases)) if biases else None)
    parts: Sequence[Tensor] = merged.split_with_sizes([weight.shape[0] for weight in weights], -1)
    return parts


@define(Kind.DERIVED)
def text_projections(text: Tensor, *weights: Tensor) -> Tensor:
    return torch.cat([text_projection(None, 0, text, weight).flatten() for weight in weights])


@planned
@define(Kind.PRODUCT)
def text_projection(kept: Tensor | None, start: int, text: Tensor, weight: Tensor) -> Tensor:
    if kept is None:
        return functional.linear(text.to(weight.dtype).contiguous(), weight)
    shape = (*text.shape[:-1], len(weight))
    return kept.narrow(0, start, math.prod(shape)).view(shape)  # on torch 2.1, a trace would not see a plain slice
