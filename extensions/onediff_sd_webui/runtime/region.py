"""A part of the model that graphs answer for, whenever its guards hold."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from ..capture.collectives import with_finished_tensors
from ..capture.forwards import StandIn
from ..capture.patches import Patched, PatchFinder, packages_of
from ..engines.registry import EAGER
from ..graph.ambient import is_traced_by_dynamo
from ..graph.nodes import Ineligible
from .blocks import exposed_in, into_blocks
from .executable import Executable
from .job import Job
from .overflow import looking_once, may_look_once
from .recording import thread
from .refusals import as_refusal
from .rehearsal import Arguments
from .router import Found, Router
from .routes import Halt, Route, Scope


class Region(StandIn):
    """Sends each call one of four ways: along a route, to be recorded, to its layers' regions, or to eager."""

    __slots__ = ("_divide", "_division", "_exposed", "_lock", "job", "name", "patches", "router", "scope")

    def __init__(
        self,
        name: str,
        module: nn.Module | None,
        function: Callable[..., Any] | None,
        patches: PatchFinder,
        divide: Callable[["Region"], None],  # gives its layers regions of their own
    ) -> None:
        super().__init__(module, function)
        self.name, self.scope = name, Scope.MODEL
        self.job: Job | None = None  # without one, it passes its calls through
        self.patches, self._divide = patches, divide
        self._division: Patched | None = None  # the latest
        self._exposed: tuple[list[nn.Module], set[str]] | None = None  # with the packages of the model's own code
        self.router = Router(name, self, patches)
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced_by_dynamo():
            return super().__call__(*args, **kwargs)
        if (copy := self.shallow_copy_in(sys._getframe(1))) is not None:
            return type(copy).forward(copy, *args, **kwargs)
        job = self.job
        if thread.has_eager_regions and thread.recording is not None and self.scope is Scope.BLOCK:
            thread.recording.enter_block(self.module)  # type: ignore[arg-type]
        if job is None or thread.has_eager_regions:
            return self.__wrapped__(*args, **kwargs)
        is_heard = (referee := job.referee) is not None and (referee.hears_parts or referee.model is self.module)
        answer = functools.partial(referee.call, self) if referee is not None and is_heard else self.answer
        if not job.settings.modes:
            return answer(job, args, kwargs)
        director = getattr(job.memory.between_steps, "director", None)
        if director is None or (self.scope is Scope.LAYER and job.is_transformer):
            result = answer(job, args, kwargs)
        else:
            run = functools.partial(answer, job, args, kwargs)
            result = director.call_region(self.name, self.scope in (Scope.BLOCK, Scope.LAYER), run, (args, kwargs))
        if self.module is job.memory.model():
            job.tell_of_idle_modes()
        return result

    @property
    def executables(self) -> list[Executable]:
        return [executable for route in self.router.outcomes.routes for executable in route.executables]

    @property
    def is_divided(self) -> bool:
        return self._division is not None

    def has_changed(self) -> bool:
        """Since it was last called or asked: whether it computes something else, other than through its weights."""
        with self._lock:
            if self._division and self._division.persists:
                has_ended = not self._division.persists()
                self._division = None if has_ended else self._division
                return has_ended
            try:
                return self.router.guards is not None and self.router.guards.has_changed()
            except Patched as patched:
                self._note_division(patched)
                return True

    def wake(self) -> None:
        """For a new job. Whatever made the region back off or divide may be gone by now."""
        self.router.backoff.end()
        self._division = self._exposed = None

    def forget(self) -> None:
        with self._lock:
            self.router, self._division = Router(self.name, self, self.patches), None

    def forget_graphs(self, keys: Collection[str]) -> None:
        with self._lock:
            self.router.outcomes.drop_graphs(keys)

    def step_anew(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Within a call of the whole model whose result is not used. The modes forget what they have seen."""
        state = vars(job.memory.between_steps)
        for name in job.settings.modes:
            state.pop(name, None)
        if "begin" in state:  # a director's
            state["begin"](*state["given"])
        return self(*args, **kwargs)

    def answer(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Without the referee and the director."""
        if job.lineup.engine == EAGER:
            return self.__wrapped__(*args, **kwargs)
        if (division := self._division) and division.persists and division.persists():
            return self._run_divided(job, division, args, kwargs)
        with self._lock:
            try:
                if self.scope is Scope.TRANSFORMER:
                    raise into_blocks(self.module)  # type: ignore[arg-type]
                outcome = (found := self.router.look_up(job, self.scope, args, kwargs)).outcome
            except Exception as error:
                outcome = as_refusal(error)
            if type(route := outcome) is Route:
                try:
                    result = route.run(job, found.call, found.reachable)
                except Exception as error:  # graphs are pure, so eager can still answer, or raise an error of its own
                    outcome = self.router.after_failure(job, found, error)
                else:
                    if type(result) is Halt:
                        return self._record(job, found, args, kwargs, result)
                    self.router.backoff.strikes = 0
                    return result
            if outcome is None:
                return self._record(job, found, args, kwargs)
            found = None  # type: ignore[assignment]  # it holds tensors that the call may drop from a list
        assert isinstance(outcome, Ineligible)
        if finished := with_finished_tensors(args, kwargs):
            return self.answer(job, *finished)
        job.memory.channels_last.restore(self.name)
        if isinstance(outcome, Patched):
            self._note_division(outcome)
            return self._run_divided(job, outcome, args, kwargs)
        job.count_eager_call(self.name, outcome)
        return self._run_own_code(job, outcome, args, kwargs)

    def _record(self, job: Job, found: Found, args: Any, kwargs: Any, halt: Halt | None = None) -> Any:
        graph_runs, divisions = job.report.graph_runs, list[Patched]()

        def divide(division: Patched) -> None:
            self._division = None
            self._note_division(division)
            divisions.append(division)
            self._lock.release()  # the foreign code may wait for a call on another thread

        try:
            result = self.router.record(job, found, (args, kwargs), halt, divide)
        finally:
            if divisions:
                self._lock.acquire()
        if divisions and self.scope is Scope.MODEL and job.report.graph_runs == graph_runs:
            job.count_eager_call(self.name, divisions[0], quietly=True)
        return result

    def _run_own_code(self, job: Job, reason: Ineligible, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _run_divided(self, job: Job, division: Patched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph_runs = job.report.graph_runs
        if job.may_overflow and (given := self._arguments_if_repeatable(job, args, kwargs)):
            run = functools.partial(self._run_own_code, job, division)
            result = looking_once(job, given, run, lambda: self.step_anew(job, args, kwargs))
        else:
            result = self._run_own_code(job, division, args, kwargs)
        if self.scope is Scope.MODEL and job.report.graph_runs == graph_runs:
            job.count_eager_call(self.name, division)
        return result

    def _arguments_if_repeatable(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """Those of a whole step that runs no foreign code."""
        if self.module is None or self.scope in (Scope.BLOCK, Scope.LAYER) or not may_look_once(job):
            return None
        self._exposed = self._exposed or (exposed_in(self.module), packages_of(self.module.modules()))
        modules, packages = self._exposed
        with contextlib.suppress(Ineligible):
            if not any(self.patches.cause_in(each, packages, each is self.module) for each in modules):
                return Arguments(job.host, self.module, args, kwargs)
        return None

    def _note_division(self, division: Patched) -> None:
        before, self._division = self._division, division
        if self.job and (division.persists or not before or before.layers != division.layers):
            self._divide(self)
            self.job.report_layers({f"{self.name}.{path}".rstrip("."): why for path, why in division.layers.items()})
