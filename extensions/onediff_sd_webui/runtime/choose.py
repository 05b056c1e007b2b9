"""Chooses the engine for a recording: the one that was named, a stand-in while that one builds, or `auto`'s pick."""

import functools
from collections.abc import Callable
from typing import Any

from ..cache import machine
from ..cache.about import About
from ..cache.measurements import Times, winner
from ..cache.store import make_key
from ..engines.base import Engine, Standing, Task
from ..engines.builds import Build
from ..engines.diagnosis import Finding, WorkerLost, finding_for, is_out_of_memory, is_the_machines_fault
from ..engines.registry import AUTO, ENGINES, REPLAY
from .executable import Executable, Verified
from .job import Job
from .refusals import Inexact, ModeDeclined, NotFinite


class Choice:
    def __init__(
        self,
        job: Job,
        task: Task,
        prepare: Callable[[Engine], Verified | None],  # raises where the engine's graph is rejected
        run: Callable[[Executable], Any],  # makes the recorded call
    ) -> None:
        self._job, self._task, self._prepare, self._run = job, task, prepare, run
        self._prepared: dict[str, Verified | None] = {}
        self._failures: dict[str, Finding] = {}
        self._awaited: Build | None = None
        self._obstacle: Finding | None = None
        self._notice: str | None = None
        self._inexactness = ""

    def make(self) -> Verified:
        """Raises Ineligible where eager should answer."""
        name, task = self._job.settings.engine, self._task
        if name != AUTO and task.mode_passes and not ENGINES[name].takes_mode_passes:
            modes, able = " and ".join(task.mode_passes), [n for n in ENGINES if ENGINES[n].takes_mode_passes]
            self._notice = f"auto is used instead of {name}, because {modes} runs only on {' and '.join(able)}"
            name = AUTO
        elif name != AUTO and not self._suits(ENGINES[name]):
            name, self._notice = REPLAY, f"{name} compiles only whole models, so blocks run on replay"
        chosen = (None if name == AUTO else self._named(ENGINES[name])) or self._auto()
        chosen.executable.notices = [self._notice] if self._notice else []
        chosen.executable.obstacle, chosen.executable.awaited = self._obstacle, self._awaited
        return chosen

    def _named(self, engine: Engine) -> Verified | None:
        """None if it cannot run."""
        if found := self._on(engine):
            return found
        if self._why_not(engine) is None:
            stand_in = self._on(ENGINES[REPLAY])  # first, since a build needs the layouts that this call shows
            build = ENGINES.builds.find(engine.key(self._task))
            if build is None or self._job.may_switch_to(build):
                build = engine.start(self._task)
            while self._job.waits and not build.finished.wait(0.1):
                pass
            del self._prepared[engine.name]  # so that it is looked for again
            if found := self._on(engine):
                return found
            if self._why_not(engine) is None:
                self._notice = f"{engine.name} is being built; until then, replay makes the images"
                self._awaited = build
                return stand_in
        self._obstacle = self._why_not(engine)
        self._notice = f"auto is used instead of {engine.name}, because {self._obstacle}"
        return None

    def _auto(self) -> Verified:
        task, measurements = self._task, self._task.graphs.measurements
        usable = {name: engine for name, engine in ENGINES.items() if self._suits(engine)}
        is_open = self._job.lineup.engine == AUTO  # or else a verdict has made replay the usual one
        standings = {name: each.standing(task) for name, each in usable.items() if is_open or each.is_slow}
        rivals = [ENGINES[name] for name, standing in standings.items() if standing is Standing.RIVAL]
        usual = next((name for name, standing in standings.items() if standing is Standing.FAVOURITE), REPLAY)
        key = make_key(task.key, AUTO, usual, machine.identity(task.device))
        times = measurements.recall(key)
        may_time = self._job.settings.times and not measurements.is_in_doubt(key)
        if may_time and any(each.name not in (times or ()) and self._on(each) for each in rivals):
            entrants = filter(None, map(self._on, (ENGINES[usual], *rivals)))
            contenders: dict[str, Any] = {each.engine: functools.partial(self._run, each) for each, _ in entrants}
            decide = functools.partial(_winner, usual)
            times = measurements.take(key, About(task.subject, AUTO), contenders, task.device, decide)
            self._job.memory.derived.release()  # the losers' too
            ENGINES.release([each.key(task) for each in rivals], but=_winner(usual, times))
        best = _winner(usual, times)
        chosen = (self._named(ENGINES[best]) if best in standings else None) or self._on(ENGINES[REPLAY])
        assert chosen is not None
        chosen.executable.rivals = [each.key(task) for each in rivals if each.is_slow]
        return chosen

    def _suits(self, engine: Engine) -> bool:
        task = self._task
        return (engine.takes_blocks or not task.is_block) and (engine.takes_mode_passes or not task.mode_passes)

    def _why_not(self, engine: Engine) -> Finding | None:
        build = ENGINES.builds.find(engine.key(self._task))
        return self._failures.get(engine.name) or (build and build.failure) or engine.why_not(self._task)

    def _on(self, engine: Engine) -> Verified | None:
        """None if the engine has nothing that this job may run. Only `replay` raises, as the last resort."""
        if engine.name not in self._prepared:
            self._prepared[engine.name] = None
            build = ENGINES.builds.find(key := engine.key(self._task))
            if build and (build.failure or not self._job.may_switch_to(build)):
                return None
            try:
                if engine.is_slow or not engine.why_not(self._task):
                    self._prepared[engine.name] = self._prepare(engine)
            except Exception as error:
                if isinstance(error, Inexact):
                    self._inexactness = str(error)
                elif isinstance(error, ModeDeclined) and self._inexactness:  # which is why this engine was asked
                    raise Inexact(self._inexactness) from None
                if engine.name == REPLAY or is_out_of_memory(error) or isinstance(error, (NotFinite, ModeDeclined)):
                    raise
                if not (engine.is_slow and isinstance(error, WorkerLost)):  # which is built again
                    self._failures[engine.name] = finding_for(error)
                    engine.release([key])
                    if build and not is_the_machines_fault(error):
                        build.failure = finding_for(error)
        return self._prepared[engine.name]


def _winner(usual: str, times: Times | None) -> str:
    return winner(usual, times) if times else usual
