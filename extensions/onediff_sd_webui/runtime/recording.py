"""The cold path: runs the model's code once under the recorder, and makes a route of what it did."""

import contextlib
import functools
import gc
import operator
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..cache import machine
from ..cache.store import make_key
from ..capture.edits import CHANGES_ITS_ARGUMENTS, Edits
from ..capture.footprints import lies_apart
from ..capture.guards import Guards, refuse_gradients
from ..capture.layers import LayerRecorder
from ..capture.low_rank import LoraCollector
from ..capture.observer import Observer
from ..capture.record import Recorder
from ..capture.stored import AttributesBefore, Store, undone
from ..capture.structure import flatten, flatten_call, layouts_of, rebuild
from ..capture.transcript import RecordedPiece
from ..graph.ambient import Ambient
from ..graph.nodes import INPUT, Ineligible, Unsettled, results_of
from ..reporting import count
from .breaks import Cutter, fill
from .compile import PieceCompiler
from .executable import Binding, Executable
from .job import Job
from .refusals import WRITES_STATE, Settling, WritesState
from .resuming import Resumer
from .routes import Halt, Piece, RegionCall, Route, Scope


class _Thread(threading.local):
    has_eager_regions = False  # they pass their calls through, as within a recording
    recording: "Recording | None" = None


thread = _Thread()
_STREAMS = "it runs its blocks on one part of a video after another, so one graph would grow with the video"


class Recording:
    """Of one call of a region. `on_foreign` hears why the region must be divided, once the recorder is off.

    It gets the frame of the code that must not be recorded, or None where the model's own code is the cause.
    """

    def __init__(
        self, job: Job, guards: Guards, call: RegionCall, kind: str, on_foreign: Callable[[str, FrameType | None], None]
    ) -> None:
        """`kind` names the model's class. It only keeps memos small, and finds no graph."""
        self.has_new_numbers = False
        self._job, self._guards, self._call, self._on_foreign = job, guards, call, on_foreign
        self._executables: list[Executable] = []
        self._containers, self._attributes = call.containers(), AttributesBefore(guards.snapshot.tables)
        self._blocks_entered: set[nn.Module] = set()
        self._known_modules = len(guards.snapshot.modules)
        self._reachable: list[Tensor] = []
        device = next((each.device for each in call.inputs if not each.is_cpu), torch.device("cpu"))
        circumstances = str(layouts_of(call.inputs)), str(Ambient.now().autocast), machine.identity(device)
        self._memo_key = make_key("memo", kind, *circumstances)
        self._memo = job.settings.graphs.memo(self._memo_key)
        self._recorder = Recorder(call.inputs, self._weight_slot, self._memo.layouts, job.host.op_libraries)
        modules = [module for _, module in guards.snapshot.modules]
        has_room = functools.cache(lambda: job.memory.has_room_to_merge(modules, job.host))
        self._loras = LoraCollector(guards.snapshot.vouched, self._weight_slot, has_room)
        self._observer = Observer(job.host, guards, self._recorder, self._loras, job.is_transformer, self._give_way)
        self._layers = LayerRecorder(job.host, guards, self._recorder, self._observer, self._loras)
        self._cutter = Cutter(job, call, self._recorder, self._weight_slot, self._piece_before_a_break)
        self._recorder.on_break = self._cutter.on_break
        self._recorder.lies_apart = self._lies_apart
        self._resumer: Resumer | None = None
        self._collects_garbage = gc.isenabled()

    @property
    def has_computed(self) -> bool:
        """Whether some of the model's arithmetic was done eagerly."""
        return self._recorder.deferral.has_computed

    @property
    def call(self) -> RegionCall:
        """With the attributes that it turned out to store."""
        return self._call

    def enter_block(self, block: nn.Module) -> None:
        """A whole model that comes back to a block with its own cached tensors is a loop over frames."""
        if block in self._blocks_entered and self._call.scope is Scope.MODEL and not self._resumer:
            with self._observer.looking_away():
                stores = self._recorder.unheard(self._attributes.stores, block.modules())
                if any(each.has_tensors for each in stores):
                    self._guards.expect(self._recorder.unheard(self._attributes.stores))
                    self._give_way(_STREAMS, None)
        self._blocks_entered.add(block)

    def resume(self, halt: Halt, refusal: Ineligible | None) -> None:
        self._recorder.deferral.learned.update(halt.layouts)
        self._recorder.deferral.use_what_was_learned()
        self._resumer = Resumer(self._recorder, halt, refusal)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the model's code. Its result may be lazy until `finish` or `eager_result`."""
        count("recordings")
        self._job.memory.channels_last.restore()
        try:
            try:
                gc.disable()  # or the observer would take other people's finalisers for patches
                thread.has_eager_regions, thread.recording = True, self
                self._layers.start()
                self._recorder.start()
                self._observer.start()
                result = function(*args, **kwargs)
            finally:
                self._stop()
        except BaseException as error:
            if not isinstance(error, Exception):
                _clear_frames(error)
            self._stop()  # again, since that may have been what was interrupted
            if self._recorder.deferral.owes_a_write or self._recorder.deferral.has_others_than(()):
                self._recorder.catch_up()
            raise
        if self._resumer:
            self._resumer.check_arrival()
        return result

    def eager_result(self, recorded: Any) -> Any:
        self._recorder.catch_up_or_raise()
        return recorded

    def finish(self, recorded: Any) -> tuple[Route, Any]:
        """The new pieces, and the call's result. Raises Ineligible where eager should answer."""
        if stores := self._attributes.stores():
            self._count_as_arguments(stores)
        call, recorder, settings = self._call, self._recorder, self._job.settings
        if self._guards.written_to():
            raise WritesState(str(recorder.refusal or WRITES_STATE))
        if recorder.refusal:
            raise recorder.refusal
        has_breaks = bool(self._cutter.pieces or self._resumer)
        self._guards.refuse_patches(self._known_modules)  # the code may have led to more modules
        self._guards.refuse_unrecordable(call.inputs)
        self._guards.watch_strengths(self._loras.layers_to_pin())
        self._containers.refuse_in(recorded, edits := self._edits())
        results, outline = flatten((recorded, edits))
        if flatten(rebuild(outline, results))[1] != outline:
            raise Ineligible("its result cannot be put together again from its parts")
        if any(vars(each) and recorder.slots.find(each) not in range(len(call.inputs)) for each in results):
            raise Ineligible("it sets an attribute on a tensor that it returns")
        last = recorder.cut(results)
        handed_out = set(map(id, (*results, *(each._base for each in results))))
        made = (each for slot, each in recorder.slots.alive().items() if recorder.slots.owners[slot] != INPUT)
        if has_breaks and not handed_out.issuperset(map(id, made)):
            raise Ineligible("it keeps a tensor from before a graph break")  # which resuming could not make again
        piece, outputs = self._piece(last, is_whole=not (has_breaks or last.handover.written))
        _, _, (piece.result, piece.edits) = outline
        piece.edits = piece.edits if edits else None
        piece.result_slots = list(map(recorder.slots.find, results))  # type: ignore[arg-type]
        result = piece.answer(call, fill(recorder, last, outputs))
        for earlier, form in reversed(self._cutter.pieces):
            earlier.branches[form], piece = piece, earlier
        self._memo.layouts.update(recorder.deferral.learned)
        latest = self._executables[-1].key if self._executables else ""
        settings.graphs.keep_memo(self._memo_key, self._memo, settings.subject, latest)
        self._job.report.keys.add(self._memo_key)
        layouts = dict(recorder.deferral.use_what_was_learned()) if has_breaks else {}
        return Route(piece, self._executables, bool(edits), layouts, recorder.assumptions or None), result

    def _stop(self) -> None:
        self._observer.stop()
        self._recorder.stop()
        self._layers.stop()
        thread.has_eager_regions, thread.recording = False, None
        if self._collects_garbage:
            gc.enable()

    def _give_way(self, cause: str, frame: FrameType | None) -> None:
        """The code in this frame finds real values, and nothing of the recording."""
        self._recorder.refuse(cause)
        self._stop()
        self._on_foreign(cause, frame)

    def _count_as_arguments(self, stores: list[Store]) -> None:
        """From now on. This recording stands too, unless it has taken their old tensors for weights."""
        guards, call = self._guards, self._call
        # A whole model takes long to compile, and many only set something up on their first call.
        if call.scope is Scope.MODEL and not guards.have_been_set_before(stores):
            raise Settling(WRITES_STATE)
        with undone(stores):
            if guards.written_to():
                raise WritesState(str(self._recorder.refusal or WRITES_STATE))
            guards.expect(stores)
            weights, attributes = guards.snapshot.watchlist.tensor_ids, guards.leave_stores_alone()
            tensors, outline = flatten_call((), {}, [], [each.box() for each in attributes])
            if tensors or guards.snapshot.watchlist.tensor_ids != weights or self._resumer:
                raise Settling(WRITES_STATE)
            self._containers.add_stored(attributes)
        self._call = call._replace(outline=(*call.outline, *outline), stored=guards.stored)

    def _edits(self) -> Edits:
        """To the containers among the arguments. Any other change to those is refused."""
        call, edits = self._call, self._containers.edits(may_drop_tensors=self._call.scope is not Scope.MODEL)
        self._containers.undo(edits)
        try:
            inputs, outline = flatten_call(call.args, call.kwargs, [], [each.box() for each in call.stored])
        finally:
            self._containers.apply(edits)
        if outline != call.outline or not all(map(operator.is_, inputs, call.inputs)):
            raise Ineligible(CHANGES_ITS_ARGUMENTS)
        return edits

    def _lies_apart(self, slot: int) -> bool:
        inputs, reachable = self._call.inputs, self._guards.snapshot.watchlist.tensors()
        if inputs[slot].is_cpu and not all(each.is_cpu for each in inputs):
            return False  # such as a buffer for a GPU's finished frames, which a graph would copy on the CPU
        weights = [each for each in reachable if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided]
        return lies_apart(inputs[slot], [*inputs, *weights])

    def _weight_slot(self, tensor: Tensor) -> int | None:
        return self._guards.snapshot.watchlist.slot_of(tensor)

    def _piece_before_a_break(self, recorded: RecordedPiece) -> tuple[Piece, list[Tensor]]:
        if self._loras.has_scaled:  # the piece would run now, and scale them again
            raise Ineligible("it has a graph break while the strengths of its LoRAs are scaled")
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._job.memory.channels_last.restore)
            afterwards.enter_context(self._observer.looking_away())
            return self._piece(recorded, is_whole=False)

    def _piece(self, recorded: RecordedPiece, is_whole: bool) -> tuple[Piece, list[Tensor]]:
        job, call, snapshot = self._job, self._call, self._guards.snapshot
        updates = self._loras.updates_for(recorded.graph, recorded.weight_slots)
        if not results_of(recorded.graph):
            return Piece(None, [], [], recorded.handover), []
        if len(self._reachable) != len(snapshot.watchlist.tensor_ids):  # the code may have led to more
            self._reachable = snapshot.watchlist.tensors()
            refuse_gradients(call.inputs, self._reachable)
        if any(self._weight_slot(tensor) is not None for tensor in call.inputs):
            raise Unsettled("one of its inputs is also one of its weights")
        if not job.memory.derived.model_bytes:  # a function's
            job.memory.derived.fit_to(self._reachable)
        name = f"{call.region} {len(self._executables)}"
        if not updates:
            job.memory.merged.pop(name, None)
        paths = {f"{call.region}.{path}": cause for path, cause in self._layers.take_whole_calls().items()}
        is_nested = call.scope is not Scope.MODEL
        functions, is_part = recorded.host_functions, is_nested or not is_whole
        binding = Binding(call.region, name, recorded.weight_slots, updates, functions, paths, is_part, is_nested)
        compiler = PieceCompiler(job, self._memo, recorded, binding, self._reachable)
        executable, outputs = compiler.compile()
        self.has_new_numbers |= bool(compiler.numbers)
        self._executables.append(executable)
        return Piece(executable, recorded.input_slots, compiler.numbers, recorded.handover), outputs


def _clear_frames(interruption: BaseException) -> None:
    """One of them may hold a context manager of torch's that will put the recorder's mode back when it is freed."""
    traceback.clear_frames(interruption.__traceback__)
    for frame, _line in traceback.walk_tb(interruption.__traceback__):
        _ = frame.f_locals  # which empties the copy that Python made for the observer
