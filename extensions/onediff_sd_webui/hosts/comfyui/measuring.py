"""Repeats a node's work with and without OneDiff, and compares time, memory and values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...cache.measurements import timed
from ..trials import cost_in_words, is_faster, memory_of, peak_bytes, speed_in_words

Work = Callable[[], Tensor]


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
    stages = {"timing with OneDiff": fast, "warming up": warm_up, "timing without OneDiff": plain}
    costs, results = [], []
    for number, (words, work) in enumerate(stages.items()):
        show(f"Measuring: {words} ({number + 1} of {len(stages)})…", number / len(stages))
        # Each stage draws the same random numbers, and whatever runs later draws those that it would have.
        with torch.random.fork_rng([device] if device.type == "cuda" else []), peak_bytes(device) as peak:
            result, seconds = timed(work, [device])
        costs.append(Cost(seconds, peak[0]))
        results.append(result.to("cpu", torch.float32))
    difference = (results[0] - results[-1]).norm() / results[-1].norm().clamp_min(1e-20)
    return Gain(costs[0], costs[-1], float(difference), device)
