"""Times warm calls against the host's own, and drops what loses: captures, then the layout, the kernels, and all."""

import statistics
from collections.abc import Callable, Sequence

from ..cache.measurements import Load, winner
from ..engines.registry import AUTO, REPLAY
from ..reporting import count, stats
from .executable import Executable
from .job import Job
from .rehearsal import Lap
from .verdicts import ASIDE, Lineup, Verdict

LONGEST_STEP = 1.5  # seconds; where one takes more, a block is compared instead
_STEP_ROUNDS, _BLOCK_ROUNDS = 2, 4
_BLOCK_MARGIN = 1.03  # the few milliseconds of a block must show more than a tie


class TooLong(Exception):
    """The step is not worth repeating."""


def usual_for(executables: Sequence[Executable]) -> Lineup:
    """The lineup that has made these. Where `replay` stood in for another engine, it stays."""
    return Lineup(REPLAY if {each.engine for each in executables} == {REPLAY} else AUTO)


class Contest:
    """`run` repeats a call of the model or of one block, which `executables` have just answered."""

    def __init__(self, job: Job, run: Callable[[], Lap], executables: Sequence[Executable], is_step: bool) -> None:
        self._job, self._run, self._is_step = job, run, is_step
        self._usual = usual_for(executables)
        self._may_capture = bool(job.settings.capture_lasts) and any(x.may_be_captured for x in executables)
        self._has_a_layout = any(each.turns_images for each in executables)
        self._rounds, self._margin = (_STEP_ROUNDS, 1.0) if is_step else (_BLOCK_ROUNDS, _BLOCK_MARGIN)
        self._hosts: list[float] = []

    def verdict(self, longest: float = float("inf")) -> Verdict:
        """Raises TooLong if the first repetition takes more than `longest` seconds."""
        load, doubtful, best = Load(), Verdict(self._usual), dict[Lineup, float]()
        for contender in self._contenders():
            lineup, times = self._at_its_best(contender, longest)
            if not self._job.may_step_aside:  # so only the figure is wanted
                return Verdict(speedup=min(self._hosts) / min(times) if self._is_step and not load.was_high() else None)
            is_faster = [pick(times) <= self._margin * pick(self._hosts) for pick in (min, _typical)]
            if load.was_high() or (contender is self._usual and len(set(is_faster)) > 1):
                return doubtful
            best.update({lineup: min(times)} if all(is_faster) else {})
            if best and not (self._is_step and self._job.settings.times):
                break
        if not best:
            return Verdict(ASIDE)
        lineup = winner(next(iter(best)), best)
        return Verdict(lineup, min(self._hosts) / best[lineup] if self._is_step else None)

    def _contenders(self) -> list[Lineup]:
        if self._usual.engine == REPLAY:
            return [self._usual]
        return [self._usual, *[Lineup(channels_last=False)] * self._has_a_layout, Lineup(REPLAY)]

    def _at_its_best(self, lineup: Lineup, longest: float) -> tuple[Lineup, list[float]]:
        """With captures or without. A single block says nothing about those, since its card always waits."""
        plain = lineup._replace(captures=False)
        laps = self._laps(plain, 1)
        if lineup is self._usual and laps[0].whole > longest:
            raise TooLong
        laps = laps * (lineup is self._usual) + self._laps(plain, self._rounds - (lineup is self._usual))
        times = [each.whole for each in laps]
        self._hosts = self._hosts or [each.whole for each in self._laps(ASIDE, self._rounds)]
        if not (self._is_step and self._may_capture):
            return lineup, times
        if laps[-1].launching < laps[-1].whole / 2:  # the card never waits
            return plain, times
        if not self._captures_now(lineup):
            return lineup, times
        captured = [each.whole for each in self._laps(lineup, self._rounds)]
        return (lineup, captured) if min(captured) < min(times) else (plain, times)

    def _captures_now(self, lineup: Lineup) -> bool:
        before, self._job.captures_at_once = stats().captures, True
        try:
            self._laps(lineup, 1)
        finally:
            self._job.captures_at_once = False
        return stats().captures > before

    def _laps(self, lineup: Lineup, rounds: int) -> list[Lap]:
        self._job.follow(lineup)
        laps = []
        for _ in range(rounds):
            count("extra_calls")
            laps.append(self._run())
        return laps


def _typical(times: list[float]) -> float:
    """The first call of a kind may still set something up."""
    return statistics.median_low(times[1:])
