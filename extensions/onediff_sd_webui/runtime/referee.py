"""Has `auto` follow the verdict on a model's step, and opens a hearing where there is none."""

import collections
import math
import re
import threading
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

from torch import Tensor, nn

from ..cache.about import About
from ..capture.canonical import tensors_in
from ..engines.registry import AUTO, EAGER, ENGINES
from ..graph.nodes import LATENTS
from ..modes.registry import MODES
from ..reporting import count, note_speedup
from .hearing import Hearing
from .job import Job, Measured
from .region import Region
from .verdicts import USUAL, Verdict, Verdicts, key_for

_MOST_HEARINGS = 3  # for one size in one job, of calls in which no graph ran


def appoint_referee(
    job: Job, name: str, model: nn.Module, blocks: Collection[nn.Module], regions: Callable[[], Iterable[Region]]
) -> None:
    if job.may_step_aside or job.settings.wants_a_figure:
        job.referee = Referee(job, name, model, blocks, regions)
    if job.settings.is_denoiser:
        note_speedup(None)


class Referee:
    """One job's. It gets each call of the whole model, and those of its parts only while `hears_parts`."""

    def __init__(
        self,
        job: Job,
        name: str,
        model: nn.Module,
        blocks: Collection[nn.Module],
        regions: Callable[[], Iterable[Region]],
    ) -> None:
        self.model, self.hears_parts = model, True
        self._name, self._blocks, self._regions = name, blocks, regions
        self._verdict: Verdict | None = None
        self._known: dict[Hashable, tuple[Verdict, Measured]] = {}
        self._hearing: Hearing | None = None
        self._hearings: collections.Counter[Hashable] = collections.Counter()
        self._latents_names = job.host.parameters[LATENTS]

    def call(self, region: Region, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_root = region.module is self.model
        if self._hearing is not None and self._hearing.thread != threading.get_ident():
            return region.answer(job, args, kwargs)
        if is_root or (self._hearing is None and self._verdict is None):
            self._look_up(job, is_root, args, kwargs)
        if (hearing := self._hearing) is not None:
            if not is_root:
                return hearing.call_part(region, args, kwargs)
            try:
                return hearing.call_model(region, args, kwargs)
            finally:
                self._hearing = None
        if self._verdict is not None and region.name in self._verdict.early:
            try:
                job.lineup = USUAL
                return region.answer(job, args, kwargs)
            finally:
                job.lineup = self._verdict.lineup
        if is_root and job.lineup.engine == EAGER:
            count("eager_calls")
        if is_root and job.settings.is_denoiser and job.measured:  # another model may have run since
            note_speedup(job.measured.speedup)
        return region.answer(job, args, kwargs)

    def _look_up(self, job: Job, is_root: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = next((kwargs[name] for name in self._latents_names if name in kwargs), None)
        if (latents := next(tensors_in((named, args, kwargs)), None)) is None:
            return
        # Where other code has replaced the model's `forward`, only the host knows the size.
        size = max(latents.numel(), 1) if is_root else _pixels_in(job)
        kind = is_root, size, latents.dtype, latents.device
        if kind not in self._known:
            self._recall_or_hear(job, kind, is_root, size, latents)
        elif self._known[kind][0] is not self._verdict:
            self._follow(job, *self._known[kind])

    def _recall_or_hear(self, job: Job, kind: Hashable, is_root: bool, size: int, latents: Tensor) -> None:
        settings, measured = job.settings, Measured("card" if latents.is_cuda else "machine")
        rewriting = [(name, level) for name, level in settings.modes.items() if not MODES[name].spans_steps]
        key = key_for(self.model, job.host, latents, is_root, rewriting, settings.alternatives)
        verdicts = Verdicts(settings.graphs.measurements, key, About(settings.subject, AUTO))
        job.report.keys.add(key)

        def adopt(verdict: Verdict) -> None:
            self._known[kind], measured.speedup = (verdict, measured), verdict.speedup
            self._follow(job, verdict, measured)

        def settle(verdict: Verdict) -> None:
            if job.may_step_aside:
                verdicts.keep(size, verdict)
            adopt(verdict)
            self._drop_what_lost(job, verdict)

        self._hearings[kind] += 1
        verdict = verdicts.find(size) if job.may_step_aside else None
        if verdict or self._hearings[kind] > _MOST_HEARINGS:
            adopt(verdict or Verdict())
        else:
            self._follow(job, Verdict(), measured)
            self._hearing, self.hears_parts = Hearing(job, self._blocks, settle), True

    def _follow(self, job: Job, verdict: Verdict, measured: Measured) -> None:
        self._verdict, self._hearing, self.hears_parts = verdict, None, bool(verdict.early)
        job.follow(verdict.lineup)
        job.measured = measured
        if job.settings.is_denoiser:
            job.report.measured = measured
            note_speedup(verdict.speedup)
        if verdict.lineup.engine == EAGER:
            job.report.stepped_aside[self._name] = measured.where
            job.tell(f"{self._name} is left to its own code, because OneDiff was not faster on this {measured.where}")

    def _drop_what_lost(self, job: Job, verdict: Verdict) -> None:
        lineup = verdict.lineup
        for region in self._regions():
            own = [each for each in region.executables if each.measured is job.measured]
            if region.name not in verdict.early:
                region.forget_graphs([each.key for each in own if not each.suits(lineup)])
        if lineup.engine == EAGER:
            job.memory.derived.release()
        if not lineup.captures:
            ENGINES.free_memory()


def _pixels_in(job: Job) -> int:
    subject = job.settings.subject
    return math.prod(map(int, re.findall(r"\d+", subject.size))) * max(subject.batch, 1)
