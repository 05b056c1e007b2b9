"""Repeats a node's work with and without OneDiff, and compares time, memory and values."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...cache.measurements import timed
from ..trials import cost_in_words, is_faster, memory_of, peak_bytes, speed_in_words

Work = Callable[[], Tensor]
_ENOUGH_SECONDS, _MOST_REPETITIONS = 2.0, 7


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


class Gain(NamedTuple):
    fast: Cost
    plain: Cost
    difference: float  # between the results, relative to the plain one
    device: torch.device

    @classmethod
    def total(cls, gains: Sequence[Gain]) -> Gain:
        fast, plain = (
            Cost(sum(each.seconds for each in costs), max(each.peak_bytes for each in costs))
            for costs in ([gain.fast for gain in gains], [gain.plain for gain in gains])
        )
        return cls(fast, plain, max(gain.difference for gain in gains), gains[0].device)

    def lines(self) -> list[str]:
        ratio, memory = self.plain.seconds / self.fast.seconds, memory_of(self.device)
        where = "card" if self.device.type == "cuda" else "machine"
        differ = f"{self.difference:.2%}" if self.difference >= 1e-4 else "less than 0.01%"
        return [
            f"{f'Sped up on this {where}: ' if is_faster(ratio) else ''}{speed_in_words(ratio)}",
            f"With OneDiff: {cost_in_words(*self.fast, memory)}.",
            f"Without: {cost_in_words(*self.plain, memory)}.",
            f"The results differ by {differ}." if self.difference else "The results are identical.",
        ]


def measure(
    fast: Work, warm_up: Work, plain: Work, device: torch.device, show: Callable[[str, float | None], None]
) -> Gain:
    """For work that has just been done with OneDiff. `warm_up` also frees what OneDiff holds."""
    show("Measuring: timing with OneDiff (1 of 3)…", 0)
    found, fast_cost = _trial(fast, device)
    show("Measuring: warming up (2 of 3)…", 1 / 3)
    with _same_random_numbers(device):
        warm_up()
    show("Measuring: timing without OneDiff (3 of 3)…", 2 / 3)
    expected, plain_cost = _trial(plain, device)
    difference = (found - expected).norm() / expected.norm().clamp_min(1e-20)
    return Gain(fast_cost, plain_cost, float(difference), device)


def _trial(work: Work, device: torch.device) -> tuple[Tensor, Cost]:
    """Short work is repeated, since a single time would be mostly chance."""
    times: list[float] = []
    with peak_bytes(device) as peak:
        while sum(times) < _ENOUGH_SECONDS and len(times) < _MOST_REPETITIONS:
            with _same_random_numbers(device):
                result, seconds = timed(work, [device])
            result = result.to("cpu", torch.float32)
            times.append(seconds)
    return result, Cost(statistics.median(times), peak[0])


def _same_random_numbers(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Each repetition draws the same ones, and whatever runs later draws those that it would have."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
