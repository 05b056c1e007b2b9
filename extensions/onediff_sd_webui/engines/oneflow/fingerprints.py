"""Tells which weights differ from those that a worker was sent, by their values alone."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprints:
    def __init__(self) -> None:
        self._prints: list[Tensor] = []
        self._vouched_for: object = None

    def changed(self, weights: Sequence[Tensor], version: Hashable) -> list[int]:
        """Their positions, which the caller must now send. With a `version`, the host vouches for unseen writes."""
        state = version, [(id(x), x.data_ptr(), None if x.is_inference() else x._version) for x in weights]
        if not weights or (version is not None and state == self._vouched_for):
            return []
        parts = [_fingerprint(weight) for weight in weights]
        before, self._prints = self._prints, list(torch.cat(parts).cpu().split([len(part) for part in parts]))
        self._vouched_for = state
        return [at for at, now in enumerate(self._prints) if not before or not torch.equal(now, before[at])]


def _fingerprint(weight: Tensor) -> Tensor:
    """The sums of the bits in each row and each column: a change to any one value shows, and so does a swap of two.

    In those, changed signs cancel in pairs. So the sums of the rows' values are added.
    """
    values = weight.detach().reshape(len(weight) if weight.dim() else 1, -1)
    bits = values.view(_INTEGERS[weight.element_size()])
    sums = [bits.sum(axis, dtype=bits.dtype) for axis in (0, 1)]
    return torch.cat([*sums, values.sum(1, dtype=values.dtype).view(bits.dtype)]).long()
