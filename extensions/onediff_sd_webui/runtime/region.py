"""A piece of the model that graphs answer for, whenever its guards hold."""

import collections
import functools
import threading
import time
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_globals

from ..cache.measurements import timed
from ..capture.edits import Containers
from ..capture.forwards import StandIn, is_own_forward
from ..capture.guards import Guards, refuse_gradients
from ..capture.holes import Hole
from ..capture.patches import innermost
from ..capture.structure import Outline, flatten, layouts_of
from ..capture.unused import without_unused
from ..engines.diagnosis import EngineFailure
from ..engines.registry import ENGINES
from ..graph.ambient import another_tracer_is_active, autocast_state
from ..graph.nodes import Ineligible, Unsettled
from ..modes.base import Outgrown
from ..reporting import count
from .compile import Compilation
from .cutting import eager_regions, regions_are_eager
from .executable import Executable
from .job import Job
from .pieces import Call, Halt, Route
from .refusals import NOT_FINITE, WRITES_STATE, NewHoles, NotFinite, WritesState, as_refusal
from .timing import Timing

MAX_KINDS_OF_CALL = 64
MAX_SCALAR_KINDS = 8  # for calls that differ only in plain arguments, were costly to record, and never came again
MAX_FRUITLESS_RECORDINGS = 8  # in a row, before a region rests
MAX_IDLE_FORKS = 8  # that never came again, as when a step's number is read
MAX_FORKS = 64  # beyond it a route starts afresh, as after many lengths of prompt
REST_AFTER_FAILURE = 8  # calls
_CHANGING_STATE = "its attributes keep changing from call to call"


class _Signature(NamedTuple):
    circumstances: Hashable
    arguments: Outline


class Found(NamedTuple):
    call: Call
    signature: _Signature
    reachable: list[Tensor]
    outcome: Route | Ineligible | None  # None: this kind of call has yet to be recorded


class Region(StandIn):
    __slots__ = (
        "_fruitless",
        "_guards",
        "_is_block",
        "_keys_before_change",
        "_lock",
        "_met_a_nan",
        "_outcomes",
        "_rest",
        "_unrepaid",
        "blocks",
        "is_in_a_transformer",
        "job",
        "name",
    )

    def __init__(
        self, name: str, module: nn.Module | None, function: Callable[..., Any] | None, *, is_block: bool = False
    ) -> None:
        super().__init__(module, function)
        self.name = name
        self.job: Job | None = None  # without one, it passes its calls through
        self.blocks: frozenset[nn.Module] = frozenset()  # a transformer's, which its own graphs leave out
        self.is_in_a_transformer = False
        self._is_block = is_block
        self._unrepaid: set[_Signature] = set()
        self._guards: Guards | None = None
        self._outcomes: collections.OrderedDict[_Signature, Route | Ineligible] = collections.OrderedDict()
        self._keys_before_change: dict[_Signature, list[str]] = {}
        self._fruitless = 0
        self._met_a_nan = False
        self._rest = (0, Ineligible())
        self._lock = threading.RLock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        job = self.job
        if job is None or regions_are_eager():
            return self.__wrapped__(*args, **kwargs)
        director = getattr(job.memory.between_steps, "director", None)
        if director is None:
            return self._answer(job, args, kwargs)
        run = functools.partial(self._answer, job, args, kwargs)
        return director.call_region(self.name, self._is_block, run, (args, kwargs))

    def _answer(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            start = time.perf_counter()
            try:
                outcome = (found := self.look_up(job, args, kwargs)).outcome
            except Exception as error:
                outcome = as_refusal(error)
            if isinstance(route := outcome, Route):
                try:
                    result = self._run(job, route, found, guard_seconds=time.perf_counter() - start)
                except Exception as error:  # graphs are pure, so eager can still answer, or raise an error of its own
                    outcome = self._after_failure(job, found, error)
                else:
                    if type(result) is not Halt:
                        return result
                    return self._compile(job, found, args, kwargs, result, self._after_halt(job, found, route, result))
            if outcome is None:
                return self._compile(job, found, args, kwargs)
            found = None  # type: ignore[assignment]  # it holds tensors that the call may drop from a list
        assert isinstance(outcome, Ineligible)
        job.count_eager_call(self.name, outcome)
        job.report.unguarded_runs += 1
        job.memory.filters.restore(self.name)
        return self._fall_back(job, args, kwargs)

    def _fall_back(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.__wrapped__(*args, **kwargs)

    @property
    def executables(self) -> list[Executable]:
        """Safe to read from another thread in the middle of a call."""
        routes = (each for each in list(dict.values(self._outcomes)) if isinstance(each, Route))
        return [executable for route in routes for executable in route.executables]

    def look_up(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Found:
        """Run the guards."""
        calls_left, reason = self._rest
        if calls_left:
            self._rest = (calls_left - 1, reason)
            raise reason
        if another_tracer_is_active():
            raise Ineligible("a tracer or another torch mode is active")
        if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
            raise Ineligible("a hook is registered for all modules")
        token, guards = job.host.token(), self._current_guards(job)
        reachable, changed = guards.check()
        if changed:
            self._keys_before_change = {on: _keys(e) for on, e in self._outcomes.items() if isinstance(e, Route)}
            self._outcomes.clear()
            self._count_fruitless(Ineligible(_CHANGING_STATE))
        args, kwargs = without_unused(self.__wrapped__, *self._graph_arguments(job, args, kwargs))
        inputs, outline = flatten((args, kwargs), objects := list[Any]())
        circumstances = (
            token,
            job.settings.engine,
            tuple(job.settings.modes.items()),
            layouts_of(inputs),
            tuple(autocast_state().items()),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
        )
        signature = _Signature(circumstances, outline)
        call = Call(self.name, self._is_block, self.is_in_a_transformer, args, kwargs, outline, inputs, objects, token)
        refuse_gradients(inputs, reachable)

        outcome = self._outcomes.get(signature)
        if isinstance(outcome, Route) and _is_outdated(job, outcome):
            del self._outcomes[signature]
            outcome = None
        elif outcome is not None:
            self._outcomes.move_to_end(signature)
            self._unrepaid.discard(signature)
            if not isinstance(outcome, Route):  # which has first to run to its end
                self._fruitless = 0
        else:
            outcome = self._refusal_before_recording(guards, signature, call)
        return Found(call, signature, reachable, outcome)

    def wake(self) -> None:
        """Whatever made the region rest may be gone by now."""
        self._fruitless, self._rest = 0, (0, Ineligible())

    def forget(self) -> None:
        with self._lock:
            self._guards = None
            self._outcomes.clear()

    def forget_graphs(self, keys: Collection[str]) -> None:
        with self._lock:
            for signature, outcome in list(self._outcomes.items()):
                if isinstance(outcome, Route) and any(key in keys for key in _keys(outcome)):
                    del self._outcomes[signature]

    def _graph_arguments(self, job: Job, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        return job.host.graph_arguments(self.module, args, kwargs, bool(self._current_guards(job).holes))

    def _refusal_before_recording(self, guards: Guards, signature: _Signature, call: Call) -> Any:
        inputs, routes = call.inputs, [each for each in self._outcomes.values() if isinstance(each, Route)]
        self._unrepaid &= self._outcomes.keys()
        if sum(known.circumstances == signature.circumstances for known in self._unrepaid) >= MAX_SCALAR_KINDS:
            raise Ineligible("a plain argument takes a new value on every call; pass it as a tensor")
        if self._met_a_nan and any(bool(each.isnan().any()) for each in inputs):
            raise NotFinite(NOT_FINITE)
        try:
            guards.refuse_patches()
            guards.refuse_costly_holes(inputs)
            guards.refuse_offloaded_weights(inputs)
            if not self._is_block and any(each.edits_arguments for each in routes):
                Containers(call.args, call.kwargs).refuse_tensors()  # since even its recording would hold them
        except Unsettled:
            raise
        except Ineligible as refusal:
            return self._remember(signature, refusal.with_traceback(None))
        return None

    def _current_guards(self, job: Job) -> Guards:
        if self._guards is None:
            is_forward = self.module is not None and is_own_forward(self.module, self)
            self._guards = Guards(job.host, self.module, None if is_forward else self.function, self.blocks)
        return self._guards

    def _run(self, job: Job, route: Route, found: Found, guard_seconds: float) -> Any:
        run = functools.partial(route.run, job, found.call, self._current_guards(job), found.reachable)
        alone = None if route.first.hole else route.first.executable  # a hole must not run only to be timed
        devices = [each.device for each in found.call.inputs]
        if alone and job.settings.times and not (alone.timing or alone.modes or alone.shortcut):
            count("extra_calls")  # now, before a capture takes its memory
            alone.timing = Timing(timed(lambda: self._run_eagerly(job, found.call), devices)[1])
        if alone and alone.timing and not alone.timing.is_complete:
            result, seconds = timed(run, devices)
            alone.timing.samples.append(guard_seconds + seconds)
        else:
            result = run()
        if type(result) is not Halt:
            self._fruitless = 0
        return result

    def _run_eagerly(self, job: Job, call: Call) -> Any:
        args, kwargs = self._graph_arguments(job, call.args, call.kwargs)  # a forward may empty its lists
        job.memory.filters.restore()
        with eager_regions():
            return self.__wrapped__(*args, **kwargs)

    def _after_failure(self, job: Job, found: Found, error: Exception) -> Ineligible | None:
        if isinstance(error, (EngineFailure, Outgrown)):  # another engine, or a new plan, takes over
            self._outcomes.pop(found.signature, None)
            return None
        self._rest = (REST_AFTER_FAILURE, refusal := as_refusal(error))
        job.memory.free()
        ENGINES.free_memory()
        return refusal

    def _after_halt(self, job: Job, found: Found, route: Route, halt: Halt) -> Ineligible | None:
        """Why the rest of the call runs eagerly. None if it is to be recorded, as a fork of the route."""
        if halt.failure:
            return Unsettled(self._after_failure(job, found, halt.failure) or f"its graph stopped ({halt.failure})")
        if halt.changed_the_model:
            return WritesState("a patch changes the model while it runs")
        if len(route.idle_forks) >= MAX_IDLE_FORKS:
            return Ineligible("a patch or a value that it reads keeps changing what follows")
        return None

    def _compile(
        self,
        job: Job,
        found: Found,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        halt: Halt | None = None,
        after_halt: Ineligible | None = None,
    ) -> Any:
        guards, objects = self._current_guards(job), found.call.objects
        if guards.holes or any(isinstance(each, Hole) for each in objects):
            args, kwargs = self._graph_arguments(job, args, kwargs)
            flatten(without_unused(self.__wrapped__, args, kwargs), objects := list[Any]())
        kind = self.module if self.module is not None else innermost(self.function)
        compilation = Compilation(job, guards, found.call, getattr(kind, "__qualname__", type(kind).__qualname__))
        job.report.unguarded_runs += 1
        outer, job.report.compiling = job.report.compiling, self.name
        try:
            recorded = compilation.record(
                functools.partial(self.__wrapped__, *args, **kwargs), objects, halt, after_halt
            )
            try:
                first, result = compilation.finish(recorded)
            except Exception as error:
                refusal = as_refusal(error)
            else:
                self._keep(
                    job, found, compilation, Route(first, compilation.executables, compilation.edits_arguments), halt
                )
                return result
            result = compilation.eager_result(recorded)
        finally:
            job.report.compiling = outer
            if compilation.is_lost:
                self._rest = (-1, Ineligible("a patch changes the model while it runs"))
        self._note_refusal(job, found.signature, refusal)
        return result

    def _keep(self, job: Job, found: Found, compilation: Compilation, route: Route, halt: Halt | None) -> None:
        count("graph_calls")
        self._met_a_nan = False
        if halt and isinstance(trunk := found.outcome, Route):
            trunk.add_fork(halt, route)
            return
        if compilation.has_computed:
            count("extra_calls")
        # A GPU takes less time for a step than Python does for a recording.
        if compilation.has_computed or not all(each.is_cpu for each in found.call.inputs):
            self._unrepaid.add(found.signature)
        elif compilation.has_new_numbers:
            self.wake()
            self._unrepaid.clear()
        job.report.replaced_graphs += self._keys_before_change.pop(found.signature, _keys(route)) != _keys(route)
        self._remember(found.signature, route)

    def _note_refusal(self, job: Job, signature: _Signature, refusal: Ineligible) -> None:
        # Many models set something up on their first call, which is not worth a notice.
        is_settling = (str(refusal) == WRITES_STATE and not self._fruitless) or isinstance(refusal, NewHoles)
        if isinstance(refusal, WritesState):
            self._outcomes.clear()
        if isinstance(refusal, NotFinite):
            self._met_a_nan = True
        elif isinstance(refusal, Unsettled):
            self._count_fruitless(refusal, weight=3)
        else:
            self._remember(signature, refusal)
            self._unrepaid.add(signature)
        job.count_eager_call(self.name, refusal, quietly=is_settling)

    def _remember(self, signature: _Signature, outcome: Route | Ineligible) -> Route | Ineligible:
        self._outcomes[signature] = outcome
        if len(self._outcomes) > MAX_KINDS_OF_CALL:
            self._outcomes.popitem(last=False)
        return outcome

    def _count_fruitless(self, reason: Ineligible, weight: int = 1) -> None:
        """Recording on every call would be slower than eager, so rest for longer and longer."""
        self._fruitless += weight
        if self._fruitless > MAX_FRUITLESS_RECORDINGS:
            self._rest = (2 ** min(self._fruitless - 5, 8), reason)


def _is_outdated(job: Job, route: Route) -> bool:
    return route.forks > MAX_FORKS or any(each.is_outdated(job) for each in route.executables)


def _keys(route: Route) -> list[str]:
    return [each.key for each in route.executables]
