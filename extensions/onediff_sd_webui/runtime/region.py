"""A part of the model that graphs answer for, whenever its guards hold."""

import functools
import sys
import threading
import time
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from ..cache.measurements import timed
from ..capture.edits import Containers
from ..capture.forwards import StandIn, is_own_forward
from ..capture.guards import Guards, refuse_gradients
from ..capture.observer import innermost_layer
from ..capture.patches import Patched, PatchFinder, innermost
from ..capture.structure import flatten_call, layouts_of
from ..capture.unused import without_unused
from ..capture.vouched import ChangedForm
from ..engines.diagnosis import EngineFailure
from ..engines.registry import ENGINES
from ..graph.ambient import another_tracer_is_active, autocast_state, is_traced_by_dynamo
from ..graph.nodes import Ineligible, Unsettled
from ..modes.base import Outgrown
from ..reporting import count
from .backoff import Backoff
from .blocks import into_blocks
from .executable import Executable
from .job import Job
from .outcomes import MAX_NEVER_REUSED, Outcome, Outcomes, Signature
from .recording import Recording, thread
from .refusals import NOT_FINITE, WRITES_STATE, NotFinite, WritesState, as_refusal
from .routes import Halt, RegionCall, Route, Scope
from .timing import Timing

MAX_UNUSED_BRANCHES = 8  # as when a step's number is read
EAGER_CALLS_AFTER_A_FAILURE = 8
_EVER_NEW = "a plain argument takes a new value on every call; pass it as a tensor"


class Found(NamedTuple):
    """What the guards made of a call."""

    call: RegionCall
    signature: Signature
    reachable: list[Tensor]
    outcome: Outcome | None  # None: this kind of call has yet to be recorded


class Region(StandIn):
    """Sends each call one of four ways: along a route, to be recorded, to its layers' regions, or to eager."""

    __slots__ = (
        *("_backoff", "_changes_seen", "_divide", "_division", "_guards", "_lock", "_met_a_nan", "_outcomes"),
        *("_patches", "job", "name", "scope"),
    )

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
        self._patches, self._divide = patches, divide
        self._division: Patched | None = None  # the latest
        self._guards: Guards | None = None
        self._changes_seen = 0
        self._outcomes, self._backoff = Outcomes(), Backoff()
        self._met_a_nan = False
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced_by_dynamo():
            return super().__call__(*args, **kwargs)
        if (copy := self.shallow_copy_in(sys._getframe(1))) is not None:
            return type(copy).forward(copy, *args, **kwargs)
        job = self.job
        if job is None or thread.has_eager_regions:
            return self.__wrapped__(*args, **kwargs)
        if not job.settings.modes or (director := getattr(job.memory.between_steps, "director", None)) is None:
            return self._answer(job, args, kwargs)
        if self.scope is Scope.LAYER and job.is_transformer:
            return self._answer(job, args, kwargs)
        run = functools.partial(self._answer, job, args, kwargs)
        return director.call_region(self.name, self.scope in (Scope.BLOCK, Scope.LAYER), run, (args, kwargs))

    @property
    def executables(self) -> list[Executable]:
        return [executable for route in self._outcomes.routes for executable in route.executables]

    def look_up(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        """Run the guards."""
        if self.scope is Scope.TRANSFORMER:
            raise into_blocks(self.module)  # type: ignore[arg-type]
        if self._backoff.calls_left:
            self._backoff.pass_a_call()
        if another_tracer_is_active():
            raise Ineligible("a tracer or another torch mode is active")
        if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
            raise Ineligible("a hook is registered for all modules")
        token, given = job.host.token(), job.host.graph_arguments(self.module, args, kwargs)
        guards = self._guards or self._new_guards(job)
        reachable = guards.check()
        if guards.changes != self._changes_seen:
            self._changes_seen = guards.changes
            self._outcomes.drop_all()
            self._backoff.strike(Ineligible("its attributes keep changing from call to call"), 1, guards.reading)
        args, kwargs = without_unused(self.__wrapped__, *given)
        objects: list[Any] = []
        inputs, outline = flatten_call(args, kwargs, objects)
        if objects:
            guards.watch_arguments(objects)
        refuse_gradients(inputs, reachable)
        ambient = *autocast_state().items(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        signature = Signature((token, job.choices, layouts_of(inputs), ambient, torch.get_default_dtype()), outline)
        call = RegionCall(self.name, self.scope, args, kwargs, outline, inputs, objects)
        outcome = self._outcomes.find(job, signature) or self._refusal_before_recording(job, guards, signature, call)
        return Found(call, signature, reachable, outcome)

    def has_changed(self) -> bool:
        """Since it was last called or asked: whether it computes something else, other than through its weights."""
        with self._lock:
            if self._division and self._division.persists:
                has_ended = not self._division.persists()
                self._division = None if has_ended else self._division
                return has_ended
            try:
                return self._guards is not None and self._guards.has_changed()
            except Patched as patched:
                self._note_division(patched)
                return True

    def wake(self) -> None:
        """For a new job. Whatever made the region back off or divide may be gone by now."""
        self._backoff.end()
        self._division = None

    def forget(self) -> None:
        with self._lock:
            self._guards, self._changes_seen, self._outcomes, self._division = None, 0, Outcomes(), None

    def forget_graphs(self, keys: Collection[str]) -> None:
        with self._lock:
            self._outcomes.drop_graphs(keys)

    def _answer(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (division := self._division) and division.persists and division.persists():
            return self._run_divided(job, division, args, kwargs)
        with self._lock:
            start = time.perf_counter()
            try:
                outcome = (found := self.look_up(job, args, kwargs)).outcome
            except Exception as error:
                outcome = as_refusal(error)
            if type(route := outcome) is Route:
                try:
                    result = self._run(job, route, found, start)
                except Exception as error:  # graphs are pure, so eager can still answer, or raise an error of its own
                    outcome = self._after_failure(job, found, error)
                else:
                    if type(result) is Halt:
                        return self._record(job, found, args, kwargs, result)
                    self._backoff.strikes = 0
                    return result
            if outcome is None:
                return self._record(job, found, args, kwargs)
            found = None  # type: ignore[assignment]  # it holds tensors that the call may drop from a list
        assert isinstance(outcome, Ineligible)
        job.memory.channels_last.restore(self.name)
        if isinstance(outcome, Patched):
            self._note_division(outcome)
            return self._run_divided(job, outcome, args, kwargs)
        job.count_eager_call(self.name, outcome)
        return self._run_own_code(job, outcome, args, kwargs)

    def _run_own_code(self, job: Job, reason: Ineligible, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def _run_divided(self, job: Job, division: Patched, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        graph_runs = job.report.graph_runs
        result = self._run_own_code(job, division, args, kwargs)
        if self.scope is Scope.MODEL and job.report.graph_runs == graph_runs:
            job.count_eager_call(self.name, division)
        return result

    def _note_division(self, division: Patched) -> None:
        before, self._division = self._division, division
        if self.job and (division.persists or not before or before.layers != division.layers):
            self._divide(self)
            self.job.report_layers({f"{self.name}.{path}".rstrip("."): why for path, why in division.layers.items()})

    def _new_guards(self, job: Job) -> Guards:
        is_forward = self.module is not None and is_own_forward(self.module, self)
        self._guards = Guards(job.host, self._patches, self.module, None if is_forward else self.function)
        return self._guards

    def _refusal_before_recording(
        self, job: Job, guards: Guards, signature: Signature, call: RegionCall
    ) -> Ineligible | None:
        if len(unused := self._outcomes.never_reused_like(signature)) >= MAX_NEVER_REUSED:
            if isinstance(unused[-1], Patched):
                return unused[-1]
            return (Patched if guards.has_loras else Ineligible)(_EVER_NEW)  # their scale is an input to each block
        if self._met_a_nan and any(bool(each.isnan().any()) for each in call.inputs):
            raise NotFinite(NOT_FINITE)
        guards.refuse_patches()
        try:
            guards.refuse_unrecordable(call.inputs)
            if self.scope is Scope.MODEL and job.skips_steps and guards.calls_the_host:
                raise Patched("its layers are fetched, so only whole blocks can be skipped")
            if self.scope is Scope.MODEL and not call.objects and any(x.edits_arguments for x in self._outcomes.routes):
                Containers(call.args, call.kwargs).refuse_tensors()  # since even its recording would hold them
        except Ineligible as refusal:
            self._outcomes.add(signature, reason := as_refusal(refusal))
            return reason
        return None

    def _run(self, job: Job, route: Route, found: Found, start: float) -> Any:
        alone = None if route.first.graph_break else route.first.executable  # a break must not run only to be timed
        if not alone or (alone.timing.is_complete if alone.timing else not job.settings.times or alone.is_approximate):
            return route.run(job, found.call, found.reachable)
        guard_seconds, devices = time.perf_counter() - start, [each.device for each in found.call.inputs]
        if alone.timing is None:
            count("extra_calls")  # now, before a capture takes its memory
            alone.timing = Timing(timed(lambda: self._run_eagerly(job, found.call), devices)[1])
        result, seconds = timed(lambda: route.run(job, found.call, found.reachable), devices)
        alone.timing.samples.append(guard_seconds + seconds)
        return result

    def _run_eagerly(self, job: Job, call: RegionCall) -> Any:
        args, kwargs = job.host.graph_arguments(self.module, call.args, call.kwargs)  # a forward may empty its lists
        job.memory.channels_last.restore()
        try:
            thread.has_eager_regions = True
            return self.__wrapped__(*args, **kwargs)
        finally:
            thread.has_eager_regions = False

    def _after_failure(self, job: Job, found: Found, error: Exception) -> Ineligible | None:
        if isinstance(error, (EngineFailure, Outgrown, ChangedForm)):  # another engine, or a new plan, takes over
            self._outcomes.drop(found.signature)
            return None
        self._backoff.begin(EAGER_CALLS_AFTER_A_FAILURE, refusal := as_refusal(error))
        job.memory.free()
        ENGINES.free_memory()
        return refusal

    def _after_halt(self, job: Job, found: Found, route: Route, halt: Halt) -> Ineligible | None:
        """Why the rest of the call runs eagerly. None if it is to be recorded, as a branch of the route."""
        if halt.failure:
            return Unsettled(self._after_failure(job, found, halt.failure) or f"its graph stopped ({halt.failure})")
        is_restless = len(route.unused_branches) >= MAX_UNUSED_BRANCHES
        return Ineligible("a value that it reads keeps changing what follows") if is_restless else None

    def _record(self, job: Job, found: Found, args: Any, kwargs: Any, halt: Halt | None = None) -> Any:
        assert self._guards is not None
        divisions: list[Patched] = []

        def on_foreign(cause: str, frame: FrameType) -> None:
            divisions.append(self._divide_for(found, cause, frame))
            self._lock.release()  # that code may wait for a call on another thread

        owner = self.module if self.module is not None else innermost(self.function)
        kind = getattr(owner, "__qualname__", type(owner).__qualname__)
        recording, trunk = Recording(job, self._guards, found.call, kind, on_foreign), found.outcome
        if halt and isinstance(trunk, Route):
            recording.resume(halt, self._after_halt(job, found, trunk, halt))
        outer, job.report.compiling, graph_runs = job.report.compiling, self.name, job.report.graph_runs
        try:
            recorded = recording.run(self.__wrapped__, args, kwargs)
            if divisions:
                if self.scope is Scope.MODEL and job.report.graph_runs == graph_runs:
                    job.count_eager_call(self.name, divisions[0], quietly=True)
                return recording.eager_result(recorded)
            try:
                route, result = recording.finish(recorded)
            except Exception as error:
                self._note_refusal(job, found.signature, as_refusal(error))
                return recording.eager_result(recorded)
        finally:
            job.report.compiling = outer
            if divisions:
                self._lock.acquire()
        count("graph_calls")
        self._met_a_nan = False
        if halt and isinstance(trunk, Route):
            trunk.add_branch(halt, route)
        else:
            self._keep(job, found, recording, route)
        return result

    def _divide_for(self, found: Found, cause: str, frame: FrameType) -> Patched:
        """A recording has met this foreign code."""
        layer = innermost_layer(frame, Recording.run.__code__) or self.module
        paths = (path for path, each in self._guards.snapshot.modules if each is layer)  # type: ignore[union-attr]
        division = Patched(cause, {next(paths, ""): cause})
        if layer is not None and not any(map(callable, found.call.objects)):
            self._patches.note(layer, cause, frame.f_back or frame)
        if layer is None or not self._patches.knows(layer):  # then it comes with these arguments
            self._outcomes.add(found.signature, division, was_costly=True)
        self._division = None
        self._note_division(division)
        return division

    def _keep(self, job: Job, found: Found, recording: Recording, route: Route) -> None:
        if recording.has_computed:
            count("extra_calls")
        # A GPU takes less time for a step than Python does for a recording.
        was_costly = recording.has_computed or not all(each.is_cpu for each in found.call.inputs)
        if recording.has_new_numbers and not was_costly:
            self._backoff.end()
            self._outcomes.forgive()
        job.report.replaced_graphs += self._outcomes.add(found.signature, route, was_costly=was_costly)

    def _note_refusal(self, job: Job, signature: Signature, refusal: Ineligible) -> None:
        # Many models set something up on their first call, which is not worth a notice.
        is_settling = str(refusal) == WRITES_STATE and not self._backoff.strikes
        if isinstance(refusal, NotFinite):
            self._met_a_nan = True
        elif isinstance(refusal, WritesState):
            self._outcomes.drop_all()
            self._backoff.strike(refusal, 3, self._guards.reading)  # type: ignore[union-attr]
        elif isinstance(refusal, Unsettled):
            self._backoff.strike(refusal, 3)
        elif not isinstance(refusal, Patched):  # which the next call finds before it records
            self._outcomes.add(signature, refusal, was_costly=True)
        job.count_eager_call(self.name, refusal, quietly=is_settling or isinstance(refusal, Patched))
