"""Times contenders against each other. Only a clear result is kept, and then a seed keeps its pixels."""

import contextlib
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import psutil
import torch

from .about import About

LEAST_ROUNDS, MOST_ROUNDS = 3, 9
ENOUGH_SECONDS = 3  # after which a race needs no more than its least rounds
LEAST_GAIN = 1.1  # a smaller one may be noise, and is not worth a change in the pixels
FIRST_PAUSE = 60  # seconds after a doubtful result; each further one makes the pause four times as long
_BUSY_SHARE = 0.2  # of all cores
_CLOCK_TICKS = 0.05  # seconds; the system counts processor time coarsely

Times = dict[str, float]  # seconds, by contender


class Measurements:
    def __init__(self, read: Callable[[str], str | None], save: Callable[[str, str, About], None]) -> None:
        self._read, self._save = read, save
        self.kept: dict[str, Times] = {}  # in case the folder cannot be written
        self._doubts: dict[str, tuple[int, float]] = {}  # how many in a row, and when the pause ends

    def recall(self, key: str) -> Times | None:
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            times = self.kept.get(key) or json.loads(self._read(key) or "")
            if times and all(seconds > 0 for seconds in times.values()):
                return times
        return None

    def paused_until(self, key: str) -> float | None:
        """When to time again, if the last result was doubtful."""
        _, end = self._doubts.get(key, (0, -math.inf))
        return end if time.perf_counter() < end else None

    def take(
        self,
        key: str,
        about: About,
        contenders: Mapping[str, Callable[[], Any]],
        device: torch.device,
        decide: Callable[[Times], object],
    ) -> Times | None:
        """Each one's best time, since other work can only slow one down. None if that is doubtful.

        It is doubtful if the machine was busy, or if the median times would be decided otherwise.
        """
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        start, others = time.perf_counter(), _processor_seconds_of_others()
        for rounds in range(1, MOST_ROUNDS + 1):
            for name, work in contenders.items():  # in turns, so that a passing load meets them all
                samples[name].append(timed(work, [device])[1])
            if rounds >= LEAST_ROUNDS and time.perf_counter() - start > ENOUGH_SECONDS:
                break
        allowed = _CLOCK_TICKS + _BUSY_SHARE * (psutil.cpu_count() or 1) * (time.perf_counter() - start)
        was_busy = _processor_seconds_of_others() - others > allowed
        best, usual = ({name: pick(each) for name, each in samples.items()} for pick in (min, statistics.median_low))
        if was_busy or decide(best) != decide(usual):
            in_a_row, _ = self._doubts.get(key, (0, 0))
            self._doubts[key] = in_a_row + 1, time.perf_counter() + FIRST_PAUSE * 4**in_a_row
            return None
        return self.keep(key, about, best)

    def keep(self, key: str, about: About, times: Times) -> Times:
        self.kept[key] = times
        self._save(key, json.dumps(times), about)
        return times


def winner(usual: str, times: Times) -> str:
    """The usual contender, unless another is clearly faster."""
    fastest = min(times, key=times.__getitem__)
    return usual if times.get(usual, math.inf) < LEAST_GAIN * times[fastest] else fastest


def timed(work: Callable[[], Any], devices: Iterable[torch.device]) -> tuple[Any, float]:
    accelerators = {device for device in devices if device.type != "cpu"}
    _wait_for(accelerators)
    start = time.perf_counter()
    result = work()
    _wait_for(accelerators)
    return result, time.perf_counter() - start


def _wait_for(devices: Iterable[torch.device]) -> None:
    for device in devices:
        torch.zeros(1, device=device).item()  # works on every kind of device


def _processor_seconds_of_others() -> float:
    """A worker may be a contender, so it counts as our own."""
    system, process = psutil.cpu_times(), psutil.Process()
    total: float = sum(getattr(system, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
    for ours in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total -= sum(ours.cpu_times()[:2])
    return total
