"""Owns the transformed copies of weights that passes ask for, and keeps them fresh and within a budget."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..engines.kernels.scratch import release_scratch
from ..graph.ops import Op

SHARE_OF_MODEL = 0.4
SMALLEST_BUDGET = 512 << 20


@dataclass
class _Entry:
    source: weakref.ref[Tensor]
    state: tuple[Any, ...]
    sample: Tensor
    sampled_at: Hashable
    value: Tensor


class DerivedWeights:
    def __init__(self) -> None:
        self.budget = SMALLEST_BUDGET
        self._entries: dict[tuple[Op, int], _Entry] = {}
        self._lock = threading.Lock()

    @property
    def bytes_held(self) -> int:
        return sum(entry.value.nbytes for entry in list(self._entries.values()))

    def fit_to(self, weights: Sequence[Tensor]) -> None:
        self.budget = max(SMALLEST_BUDGET, int(SHARE_OF_MODEL * sum(weight.nbytes for weight in weights)))

    def fetch(self, wanted: Sequence[tuple[Op, Tensor, int]], version: Hashable) -> list[Tensor | None]:
        """`op(source)` for each (op, source, bytes), or None where it does not fit and the kernel must do without."""
        with self._lock:
            values = [self._kept(op, source, version) for op, source, _ in wanted]
            if any(value is None for value in values):
                self._entries = {key: entry for key, entry in self._entries.items() if _is_current(entry)}
                room = self.budget - self.bytes_held
                for position, (op, source, size) in enumerate(wanted):
                    if values[position] is None and size <= room:
                        values[position] = value = op(source)
                        entry = _Entry(weakref.ref(source), _state(source), _sample(source), version, value)
                        self._entries[op, id(source)] = entry
                        room -= size
            return values

    def release(self) -> None:
        with self._lock:
            self._entries = {}
        release_scratch()

    def _kept(self, op: Op, source: Tensor, version: Hashable) -> Tensor | None:
        entry = self._entries.get((op, id(source)))
        if entry is None:
            return None
        # A write through `.data`, or to an inference tensor, shows in nothing but the values.
        vouched_for = version is not None and version == entry.sampled_at
        if _is_current(entry) and (vouched_for or torch.equal(_sample(source), entry.sample)):
            entry.sampled_at = version
            return entry.value
        del self._entries[op, id(source)]
        return None


def _state(source: Tensor) -> tuple[Any, ...]:
    return source.data_ptr(), source.stride(), None if source.is_inference() else source._version


def _is_current(entry: _Entry) -> bool:
    source = entry.source()
    return source is not None and _state(source) == entry.state


def _sample(source: Tensor) -> Tensor:
    return source.take(_sample_positions(source.shape, source.device))


@functools.lru_cache(maxsize=256)
def _sample_positions(shape: torch.Size, device: torch.device) -> Tensor:
    """A diagonal walk that meets every output, every input and every tap, so a write to any one of those shows."""
    outputs, inputs, taps = shape[0], math.prod(shape[1:2]), math.prod(shape[2:])
    steps = torch.arange(max(outputs, inputs, taps), device=device)
    return (steps % outputs * inputs + steps % inputs) * taps + steps % taps
