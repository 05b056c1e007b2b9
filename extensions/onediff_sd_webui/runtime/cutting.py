"""Cuts a recording at each hole: has the piece before it compiled and run, and then runs the hole on real tensors.

It also takes a call up again where its graphs halted. The model's code then runs from the start, with zeros for the
earlier holes' results, and at the last of those holes each tensor that is alive gets the value that the graphs gave it.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.canonical import name_of
from ..capture.guards import SEALED, Guards
from ..capture.holes import Hole, function_of, heard_by
from ..capture.observer import Observer
from ..capture.record import Recorder, Recording
from ..capture.structure import empty_in, flatten, layouts_of, rebuild
from ..capture.values import SHARED
from ..graph.ambient import Ambient
from ..graph.nodes import Ineligible, Unsettled
from .job import Job
from .pieces import ARGUMENT, CONSTANT, MODULE, Answer, Call, Halt, HoleCall, Piece, ask, reachable_after_a_hole
from .refusals import WRITES_STATE, WritesState, as_refusal

_thread = threading.local()


def regions_are_eager() -> bool:
    return getattr(_thread, "is_eager", False)


@contextlib.contextmanager
def eager_regions(are_eager: bool = True) -> Iterator[None]:
    before, _thread.is_eager = regions_are_eager(), are_eager
    try:
        yield
    finally:
        _thread.is_eager = before


class Cutter:
    def __init__(
        self,
        job: Job,
        call: Call,
        guards: Guards,
        recorder: Recorder,
        observer: Observer,
        compile_piece: Callable[[Recording], tuple[Piece, list[Tensor]]],  # with its results
    ) -> None:
        self.pieces: list[tuple[Piece, Hashable]] = []  # each with the form of its hole's answer
        self.lost: RuntimeError | None = None
        self._job, self._call, self._guards, self._compile_piece = job, call, guards, compile_piece
        self._recorder, self._observer = recorder, observer
        self._halt: Halt | None = None
        self._holes_retraced = 0
        self._undo_rewind: Callable[[], object] = lambda: None
        self._after_halt: Ineligible | None = None
        self._objects: list[Any] = []

    @property
    def is_retracing(self) -> bool:
        return self._halt is not None

    @property
    def has_met_a_hole(self) -> bool:
        return bool(self.pieces or self._holes_retraced)

    @contextlib.contextmanager
    def listening(self, halt: Halt | None, after_halt: Ineligible | None, objects: list[Any]) -> Iterator[None]:
        """`after_halt`: why the rest of the call is not to be recorded. `objects`: those among the call's arguments."""
        self._halt, self._after_halt, self._objects = halt, after_halt, objects
        if halt and halt.changed_the_model:
            self._undo_rewind = halt.snapshot.rewind()
        self._recorder.on_unknown_op = self._on_op
        try:
            with heard_by(self._on_hole, (halt.snapshot if halt else self._guards.snapshot).in_holes):
                yield
            if self.is_retracing or self.lost:
                raise self._lose_track()
        finally:
            self._recorder.on_unknown_op = None
            self._end_retracing()

    def _on_op(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hole = Hole(function, f"graphs cannot hold this call of {name_of(function)}")
        return self._on_hole(hole, args, kwargs, runs_python=False)

    def _on_hole(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any], runs_python: bool = True) -> Any:
        recorder, given = self._recorder, (callee, args, kwargs)
        with self._observer.looking_away(), recorder.deaf(), heard_by(None):
            if self._halt:
                return self._retrace(self._halt, given)
            try:
                piece = None if recorder.refusal else self._cut(given, runs_python)
            except Exception as error:
                piece = None
                recorder.refuse(as_refusal(error))
            if error_before := recorder.deferral.error:
                raise error_before
            with eager_regions(False):  # the blocks inside it are regions of their own
                if piece is None or piece.hole is None:
                    return function_of(callee)(*args, **kwargs)
                answer = ask(piece.hole, given)
            self.pieces.append((piece, answer.form))
            if runs_python and reachable_after_a_hole(self._job, self._call, self._guards) is None:
                recorder.refuse(WritesState(f"{piece.hole.name} changes the model while it runs"))
            return self._hand_back(given, answer)

    def _cut(self, given: Any, runs_python: bool) -> Piece:
        recorder, guards, (callee, args, _) = self._recorder, self._guards, given
        if torch._C._len_torch_function_stack():
            raise Ineligible("a patch runs under another torch mode")
        if runs_python and guards.written_to():  # the hole would see that only while it is recorded
            raise WritesState(WRITES_STATE)
        tensors, outline = flatten(given, objects := list[Any](), with_modules=True)
        sources = list(map(self._source_of, objects))
        recorder.before_hole(callee, args)
        first_new, recording = recorder.places.count, recorder.cut()
        places = list(map(self._place_of, tensors))
        piece, outputs = self._compile_piece(recording)
        self._fill(first_new, recording, outputs)
        if isinstance(callee, nn.Module):
            path = guards.snapshot.modules[sources[0][1]][0]
            name, cause = f"{self._call.region}.{path}", guards.holes.get(callee, "it lies in a patched layer")
        else:
            name, cause = f"a part of {self._call.region}", callee.cause
        piece.hole = HoleCall(outline, places, sources, Ambient.now(), runs_python and cause not in SEALED, name, cause)
        piece.hole.tell(self._job)
        return piece

    def _fill(self, first_new: int, recording: Recording, outputs: list[Tensor]) -> None:
        """The model's tensors get the graph's values, so that this call gives the pixels of every later one."""
        deferral, alive = self._recorder.deferral, self._recorder.places.alive()
        fresh = {place: tensor for place, tensor in alive.items() if place >= first_new}
        if deferral.has_others_than(fresh.values()):
            deferral.catch_up()
        deferral.forget()
        deferral.use_what_was_learned()
        values = dict(enumerate(outputs, first_new))
        for place, view in enumerate(recording.handover.views, first_new + len(outputs)):
            if view.base >= first_new:  # any other is a view of real memory already
                values[place] = view.of(values[view.base])
        for place in fresh.keys() & values.keys():
            fresh[place].data = values[place]

    def _place_of(self, tensor: Tensor) -> int:
        place = self._recorder.places.find(tensor)
        if place is not None:
            self._recorder.places.share(place)
            return place
        if (slot := self._guards.snapshot.slot_of(tensor)) is None:
            raise Ineligible("a patch is given a tensor that is neither an input nor a weight")
        return ~slot

    def _source_of(self, thing: Any) -> tuple[str, Any]:
        for source, known in ((ARGUMENT, self._objects), (MODULE, (each for _, each in self._guards.snapshot.modules))):
            if (position := next((at for at, each in enumerate(known) if each is thing), None)) is not None:
                return source, position
        if not (isinstance(thing, Hole) or (isinstance(thing, FunctionType) and thing.__closure__ is None)):
            raise Ineligible(f"it uses a {type(thing).__name__} that is not one of its arguments")
        return CONSTANT, thing

    def _hand_back(self, given: Any, answer: Answer) -> Any:
        """The model gets a new object for each new tensor, or a tensor that the hole kept would have two places."""
        recorder = self._recorder
        if answer.error is not None:
            recorder.refuse(Unsettled(f"a patch raised {type(answer.error).__name__}"))
            raise answer.error
        if answer.form is None:
            recorder.refuse(Unsettled("a patch changes the lists or dicts that it is given, or returns an object"))
        if recorder.refusal:
            return answer.result
        outline, _ = answer.form
        aliases = [each.data for each in answer.tensors]
        for each in aliases:
            recorder.places.add(each, SHARED)
        result = rebuild(outline, [*flatten(given, [], with_modules=True)[0], *aliases])
        recorder.after_hole(given[0], result)
        return result

    def _retrace(self, halt: Halt, given: Any) -> Any:
        recorder, (piece, form) = self._recorder, halt.passed[self._holes_retraced]
        self._holes_retraced += 1
        try:
            recorder.before_hole(*given[:2])
            views = recorder.cut().handover.views
            tensors, outline = flatten(given, objects := list[Any](), with_modules=True)
        except Ineligible:
            raise self._lose_track() from None
        places = [recorder.places.find(each) for each in tensors]
        assert piece.hole is not None
        wanted = piece.hole.outline, [each if each >= 0 else None for each in piece.hole.tensors], piece.handover.views
        layers = [halt.snapshot.modules[key][1] for source, key in piece.hole.objects if source == MODULE]
        is_that_layer = layers == [each for each in objects if isinstance(each, nn.Module)]
        if recorder.refusal or not is_that_layer or (outline, places, views) != wanted:
            raise self._lose_track()
        for place in places:
            if place is not None:
                recorder.places.share(place)
        alive = {place: each for place, each in recorder.places.alive().items() if place >= len(self._call.inputs)}
        for tensor in alive.values():
            if recorder.deferral.is_hollow(tensor) and not tensor.is_floating_point():  # it may serve as an index
                tensor.data = empty_in(*layouts_of([tensor])).zero_()
        recorder.deferral.forget()
        if self._holes_retraced < len(halt.passed):
            return self._hand_back(
                given, Answer(given, form=form, tensors=[empty_in(each).zero_() for each in form[1]])
            )

        for place, tensor in alive.items():
            if halt.places[place] is not None:
                tensor.data = halt.places[place]
        if halt.answer.form is None:
            _copy_changes(halt.answer.given, given)
        self._end_retracing()
        if self._after_halt:
            recorder.refuse(self._after_halt)
        return self._hand_back(given, halt.answer)

    def _end_retracing(self) -> None:
        self._undo_rewind()
        self._halt, self._undo_rewind = None, lambda: None

    def _lose_track(self) -> RuntimeError:
        self.lost = self.lost or RuntimeError(
            f"OneDiff cannot finish this call of {self._call.region}: a patch changed the part of the model that had "
            "already run. Later calls run without a graph."
        )
        return self.lost


def _copy_changes(source: Any, target: Any) -> None:
    """A hole changed copies of the model's lists and dicts."""
    if not isinstance(target, (tuple, list, dict)):
        return
    old, new = (each if isinstance(each, dict) else dict(enumerate(each)) for each in (target, source))
    merged = dict(new)
    for key in old.keys() & new.keys():
        if isinstance(old[key], (tuple, list, dict)) and type(old[key]) is type(new[key]):
            _copy_changes(new[key], old[key])
            merged[key] = new[key] if isinstance(new[key], tuple) else old[key]
    if isinstance(target, list):
        target[:] = merged.values()
    elif isinstance(target, dict):
        target.clear()
        target.update(merged)
