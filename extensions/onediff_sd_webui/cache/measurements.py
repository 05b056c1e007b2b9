"""Times contenders against each other. Each result stands, even a doubtful one, so that a seed keeps its pixels."""

import contextlib
import json
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import psutil
import torch

from .about import About

LEAST_ROUNDS, MOST_ROUNDS = 3, 9
ENOUGH_SECONDS = 3  # after which a race needs no more than its least rounds
LEAST_GAIN = 1.1  # a smaller one may be noise, and is not worth a change in the pixels
_BUSY_SHARE = 0.2  # of all cores
_CLOCK_TICKS = 0.05  # seconds; the system counts processor time coarsely

Times = dict[str, float]  # seconds, by contender
Contender = TypeVar("Contender")


class Measurements:
    def __init__(self, read: Callable[[str], str | None], save: Callable[[str, str, About], None]) -> None:
        self._read, self._save = read, save
        self.kept: dict[str, Any] = {}  # in case the folder cannot be written
        self._made_again: set[object] | None = None

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """Meanwhile no earlier result counts, because the user has asked for a measurement."""
        self._made_again = set()
        try:
            yield
        finally:
            self._made_again = None

    def must_choose_anew(self, model: object) -> bool:
        """Once for each model, while the user measures again."""
        if self._made_again is None or id(model) in self._made_again:
            return False
        self._made_again.add(id(model))
        return True

    def stored(self, key: str) -> Any:
        """What `keep` was given, or None."""
        if self._made_again is not None and key not in self._made_again:
            return None
        with contextlib.suppress(ValueError, RecursionError):
            return self.kept[key] if key in self.kept else json.loads(self._read(key) or "")
        return None

    def recall(self, key: str) -> Times | None:
        """None unless the result was clear."""
        with contextlib.suppress(TypeError, AttributeError):
            if (times := self.stored(key)) and all(seconds > 0 for seconds in times.values()):
                return dict(times)
        return None

    def is_in_doubt(self, key: str) -> bool:
        return bool(self.stored(key) == {})

    def leave_in_doubt(self, key: str, about: About) -> None:
        self.keep(key, about, {})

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
        start, load = time.perf_counter(), Load()
        for rounds in range(1, MOST_ROUNDS + 1):
            for name, work in contenders.items():  # in turns, so that a passing load meets them all
                samples[name].append(timed(work, [device])[1])
            if rounds >= LEAST_ROUNDS and time.perf_counter() - start > ENOUGH_SECONDS:
                break
        best, usual = ({name: pick(each) for name, each in samples.items()} for pick in (min, statistics.median_low))
        if load.was_high() or decide(best) != decide(usual):
            self.leave_in_doubt(key, about)
            return None
        return self.keep(key, about, best)

    def keep(self, key: str, about: About, result: dict[str, Any]) -> dict[str, Any]:
        self.kept[key] = result
        if self._made_again is not None:
            self._made_again.add(key)
        self._save(key, json.dumps(result), about)
        return result


class Load:
    """That of other programs on the processor, from now on."""

    def __init__(self) -> None:
        self._start, self._others = time.perf_counter(), _processor_seconds_of_others()

    def was_high(self) -> bool:
        allowed = _CLOCK_TICKS + _BUSY_SHARE * (psutil.cpu_count() or 1) * (time.perf_counter() - self._start)
        return _processor_seconds_of_others() - self._others > allowed


def winner(usual: Contender, times: Mapping[Contender, float]) -> Contender:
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
