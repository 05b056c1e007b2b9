"""Copies of weights with peft's LoRAs merged into them."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from ..capture.low_rank import Update, Updates
from .digests import digest_of, state_of


class MergedWeights:
    """The copies for one region. The model's own weights are never written to."""

    def __init__(self) -> None:
        self._copies: dict[int, Tensor] = {}
        self._made_from: tuple[Any, ...] | None = None
        self._digest = torch.empty(0)
        self._checked_at: Hashable = None

    @property
    def bytes_held(self) -> int:
        return sum(each.nbytes for each in list(self._copies.values()))

    def copies(self, tensors: list[Tensor], updates: Updates, version: Hashable) -> dict[int, Tensor]:
        """By slot, for the weights and strengths as they are now."""
        bases = [tensors[slot] for slot in updates]
        factors = [tensors[slot] for layer in updates.values() for each in layer for slot in each[:2]]
        strengths = [each.strength for layer in updates.values() for each in layer]
        made_from = (updates, strengths, list(map(state_of, (*bases, *factors))))
        if version is None or (version, made_from) != (self._checked_at, self._made_from):
            digest = digest_of([*bases, _flatten_dense_tensors(factors)])  # peft writes through `.data`
            if made_from != self._made_from or not torch.equal(digest, self._digest):
                self._made_from = None
                self._copies = {slot: self._merge(tensors, slot, layer) for slot, layer in updates.items()}
            self._made_from, self._digest, self._checked_at = made_from, digest, version
        return self._copies

    def _merge(self, tensors: list[Tensor], slot: int, updates: Sequence[Update]) -> Tensor:
        weight = tensors[slot]
        wide = torch.promote_types(weight.dtype, torch.float32)
        total = weight.flatten(1).to(wide, copy=True)
        for each in updates:
            total.addmm_(*(tensors[at].flatten(1).to(wide) for at in (each.up, each.down)), alpha=each.strength)
        copy = self._copies.pop(slot, None)  # used again, since a CUDA graph holds its address
        if copy is None or (copy.shape, copy.dtype, copy.device) != (weight.shape, weight.dtype, weight.device):
            with torch.inference_mode(False):  # so that it has a version, by which derived weights follow it
                copy = torch.empty_strided(weight.shape, weight.stride(), dtype=weight.dtype, device=weight.device)
        return copy.copy_(total.view(weight.shape))
