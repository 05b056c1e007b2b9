"""Finds the route for a call of a region, and records one where there is none.

A kind of call is its inputs' shapes, strides, dtypes and devices, its other arguments, autocast, the gradient mode and
a token from the host. Weights' values are no part of it, since each call reads them afresh. A change that the guards
see drops all routes, and a region that changes on every call runs eagerly until it has stayed the same for two calls.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as module_globals

from ..capture.forwards import StandIn, is_own_forward
from ..capture.guards import Guards, refuse_gradients
from ..capture.observer import innermost_layer
from ..capture.patches import Patched, PatchFinder, innermost
from ..capture.structure import flatten_call, layouts_of
from ..capture.unused import without_unused
from ..capture.vouched import ChangedForm
from ..engines.diagnosis import EngineFailure
from ..engines.registry import ENGINES
from ..graph.ambient import another_tracer_is_active, autocast_state
from ..graph.nodes import Ineligible, Unsettled
from ..modes.base import Outgrown
from ..reporting import count
from .backoff import Backoff
from .job import Job
from .outcomes import MAX_NEVER_REUSED, Outcome, Outcomes, Signature
from .recording import Recording
from .refusals import NOT_FINITE, WRITES_STATE, NotFinite, Settling, WritesState, as_refusal
from .routes import Halt, RegionCall, Route, Scope

MAX_UNUSED_BRANCHES = 8  # as when a step's number is read
EAGER_CALLS_AFTER_A_FAILURE = 8
_EVER_NEW = "a plain argument takes a new value on every call; pass it as a tensor"


class Found(NamedTuple):
    """What the guards made of a call."""

    call: RegionCall
    signature: Signature
    reachable: list[Tensor]
    outcome: Outcome | None  # None: this kind of call has yet to be recorded


class Router:
    """What one region has learned: its guards, and an outcome for each kind of call. The region's lock covers it."""

    def __init__(self, name: str, stand_in: StandIn, patches: PatchFinder) -> None:
        self.guards: Guards | None = None
        self.outcomes, self.backoff = Outcomes(), Backoff()
        self.name, self._stand_in, self._patches = name, stand_in, patches
        self._changes_seen = 0
        self._met_a_nan = False
        self._own_division: str | None = None  # why the model's own code divides it, for all kinds of call

    def look_up(self, job: Job, scope: Scope, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        """Run the guards."""
        if self.backoff.calls_left:
            self.backoff.pass_a_call()
        if self._own_division:
            raise Patched(self._own_division)
        if another_tracer_is_active():
            raise Ineligible("a tracer or another torch mode is active")
        if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
            raise Ineligible("a hook is registered for all modules")
        token, given = job.host.token(), job.host.graph_arguments(self._stand_in.module, args, kwargs)
        guards = self.guards or self._new_guards(job)
        reachable = guards.check()
        if guards.changes != self._changes_seen:
            self._changes_seen = guards.changes
            self.outcomes.drop_all()
            self.backoff.strike(Ineligible("its attributes keep changing from call to call"), 1, guards.reading)
        args, kwargs = without_unused(self._stand_in.__wrapped__, *given)
        objects: list[Any] = []
        inputs, outline = flatten_call(args, kwargs, objects, guards.stored and [x.box() for x in guards.stored])
        if objects:
            guards.watch_arguments(objects)
        refuse_gradients(inputs, reachable)
        ambient = *autocast_state().items(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        signature = Signature((token, job.choices, layouts_of(inputs), ambient, torch.get_default_dtype()), outline)
        call = RegionCall(self.name, scope, args, kwargs, outline, inputs, objects, guards.stored)
        outcome = self.outcomes.find(job, signature)
        if (
            type(outcome) is Route
            and outcome.assumptions is not None
            and not outcome.assumptions.hold(inputs, reachable)
        ):
            self.backoff.strike(Ineligible("its thread, or what its tensors share or require, keeps changing"))
            outcome = None
        if outcome is None and guards.leave_stores_alone():
            self.outcomes.drop_all()
            return self.look_up(job, scope, *given)
        return Found(
            call, signature, reachable, outcome or self._refusal_before_recording(job, guards, signature, call)
        )

    def after_failure(self, job: Job, found: Found, error: Exception) -> Ineligible | None:
        if isinstance(error, (EngineFailure, Outgrown, ChangedForm)):  # another engine, or a new plan, takes over
            self.outcomes.drop(found.signature)
            return None
        self.backoff.begin(EAGER_CALLS_AFTER_A_FAILURE, refusal := as_refusal(error))
        job.memory.free()
        ENGINES.free_memory()
        return refusal

    def _after_halt(self, job: Job, found: Found, route: Route, halt: Halt) -> Ineligible | None:
        """Why the rest of the call runs eagerly. None if it is to be recorded, as a branch of the route."""
        if halt.failure:
            return Unsettled(self.after_failure(job, found, halt.failure) or f"its graph stopped ({halt.failure})")
        is_restless = len(route.unused_branches) >= MAX_UNUSED_BRANCHES
        return Ineligible("a value that it reads keeps changing what follows") if is_restless else None

    def record(
        self, job: Job, found: Found, run: tuple[Any, Any], halt: Halt | None, divide: Callable[[Patched], None]
    ) -> Any:
        """Makes the call, with the arguments in `run`. `divide` is called before any foreign code runs in it."""
        assert self.guards is not None
        divisions: list[Patched] = []

        def on_foreign(cause: str, frame: FrameType | None) -> None:
            divisions.append(self._division_for(found, cause, frame))
            divide(divisions[0])

        owner = self._stand_in.module if self._stand_in.module is not None else innermost(self._stand_in.function)
        kind = getattr(owner, "__qualname__", type(owner).__qualname__)
        recording, trunk = Recording(job, self.guards, found.call, kind, on_foreign), found.outcome
        if halt and isinstance(trunk, Route):
            recording.resume(halt, self._after_halt(job, found, trunk, halt))
        outer, job.report.compiling = job.report.compiling, self.name
        try:
            recorded = recording.run(self._stand_in.__wrapped__, *run)
            if divisions:
                return recording.eager_result(recorded)
            try:
                try:
                    route, result = recording.finish(recorded)
                finally:
                    if len(self.guards.stored) != len(found.call.stored):  # which all signatures must now include
                        self.outcomes.drop_all()
                        found = found._replace(signature=found.signature._replace(arguments=recording.call.outline))
            except Exception as error:
                self._note_refusal(job, found.signature, as_refusal(error))
                return recording.eager_result(recorded)
        finally:
            job.report.compiling = outer
        count("graph_calls")
        self._met_a_nan = False
        if halt and isinstance(trunk, Route):
            trunk.add_branch(halt, route)
        else:
            self._keep(job, found, recording, route)
        return result

    def _division_for(self, found: Found, cause: str, frame: FrameType | None) -> Patched:
        """A recording has met the foreign code in this frame, or else a reason in the model's own."""
        if frame is None:
            self._own_division = cause
            return Patched(cause)
        layer = innermost_layer(frame, Recording.run.__code__) or self._stand_in.module
        paths = (path for path, each in self.guards.snapshot.modules if each is layer)  # type: ignore[union-attr]
        division = Patched(cause, {next(paths, ""): cause})
        if layer is not None and not any(map(callable, found.call.objects)):
            self._patches.note(layer, cause, frame.f_back or frame)
        if layer is None or not self._patches.knows(layer):  # then it comes with these arguments
            self.outcomes.add(found.signature, division, was_costly=True)
        return division

    def _keep(self, job: Job, found: Found, recording: Recording, route: Route) -> None:
        if recording.has_computed:
            count("extra_calls")
        # A GPU takes less time for a step than Python does for a recording.
        was_costly = recording.has_computed or not all(each.is_cpu for each in found.call.inputs)
        was_costly |= bool(recording.call.stored) and recording.has_new_numbers  # such as a count of its calls
        if recording.has_new_numbers and not was_costly:
            self.backoff.end()
            self.outcomes.forgive()
        job.report.replaced_graphs += self.outcomes.add(found.signature, route, was_costly=was_costly)

    def _note_refusal(self, job: Job, signature: Signature, refusal: Ineligible) -> None:
        # Many models set something up on their first call, which is not worth a notice.
        is_settling = isinstance(refusal, Settling) or (str(refusal) == WRITES_STATE and not self.backoff.strikes)
        if isinstance(refusal, NotFinite):
            self._met_a_nan = True
        elif isinstance(refusal, WritesState):
            self.outcomes.drop_all()
            self.backoff.strike(refusal, 3, self.guards.reading)  # type: ignore[union-attr]
        elif isinstance(refusal, Unsettled):
            self.backoff.strike(refusal, 3)
        elif not (isinstance(refusal, Patched) and refusal.persists):  # which the next call finds before it records
            self.outcomes.add(signature, refusal, was_costly=True)
        job.count_eager_call(self.name, refusal, quietly=is_settling or isinstance(refusal, Patched))

    def _new_guards(self, job: Job) -> Guards:
        is_forward = self._stand_in.module is not None and is_own_forward(self._stand_in.module, self._stand_in)
        self.guards = Guards(
            job.host, self._patches, self._stand_in.module, None if is_forward else self._stand_in.function
        )
        return self.guards

    def _refusal_before_recording(
        self, job: Job, guards: Guards, signature: Signature, call: RegionCall
    ) -> Ineligible | None:
        if len(unused := self.outcomes.never_reused_like(signature)) >= MAX_NEVER_REUSED:
            if isinstance(unused[-1], Patched):
                return unused[-1]
            return (Patched if guards.has_loras else Ineligible)(_EVER_NEW)  # their scale is an input to each block
        if self._met_a_nan and any(bool(each.isnan().any()) for each in call.inputs):
            raise NotFinite(NOT_FINITE)
        guards.refuse_patches()
        try:
            guards.refuse_unrecordable(call.inputs)
            if call.scope is Scope.MODEL and job.skips_steps and guards.calls_the_host:
                raise Patched("its layers are fetched, so only whole blocks can be skipped")
            if call.scope is Scope.MODEL and not call.objects and any(x.edits_arguments for x in self.outcomes.routes):
                call.containers().refuse_large_tensors()  # since even its recording would hold them
        except Ineligible as refusal:
            self.outcomes.add(signature, reason := as_refusal(refusal))
            return reason
        return None
