"""Sees a write to any element of a weight, though one through `.data` or in inference mode leaves no other sign.

Each row of 4 kB is read as integers, and summed in 64 bits with a random odd factor for each position. A change to
one integer always shows. Several changes, such as flipped signs or a swap, cancel with a chance of about 2 ** -30.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.declared.digest import ROW, digest


def digest_of(weights: Sequence[Tensor]) -> Tensor:
    """Of their bits in the order of memory, so it says nothing about their shapes and strides."""
    sums: Tensor = digest(weights, factors_on(weights[0].device))
    return sums


@functools.cache
def factors_on(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # the host's own must not advance
    return (torch.randint(1 << 30, (ROW,), generator=generator, device="cpu") * 2 + 1).to(device, torch.int32)


def state_of(weight: Tensor | None) -> tuple[object, ...] | None:
    """What shows a change without reading the values."""
    return None if weight is None else (weight.data_ptr(), weight.stride(), weight.dtype, version_of(weight))


def version_of(weight: Tensor) -> int | None:
    return None if weight.is_inference() else weight._version
