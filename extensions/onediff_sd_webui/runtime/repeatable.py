"""Tells whether a call may be made again: only if it ran no foreign code and no collective, and left no state."""

import contextlib
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from ..capture.collectives import has_ranks
from ..capture.guards import Guards
from ..capture.host import Trust, package_of
from ..capture.observer import is_an_aside
from ..graph.ambient import no_garbage_collection
from ..graph.nodes import Ineligible
from ..weights.digests import version_of
from .job import Job
from .region import Region
from .rehearsal import Rehearsal
from .routes import GraphBreak


def has_pure_routes(region: Region) -> bool:
    """For a region whose latest call was answered by graphs."""
    router = region.router
    pieces = [route.first for route in router.outcomes.routes]
    for piece in pieces:
        pieces += piece.branches.values()
    is_pure = all(_is_harmless(each.graph_break) for each in pieces if each.graph_break)
    return is_pure and router.guards is not None and not router.guards.stored


def _is_harmless(graph_break: GraphBreak) -> bool:
    """One of torch's own functions, which is given no weight."""
    home = getattr(graph_break.function, "__module__", None) or "torch"
    is_a_foreign_op = home.startswith("torch._ops") and not home.endswith(".aten")
    return package_of(home) == "torch" and not is_a_foreign_op and all(slot >= 0 for slot in graph_break.slots)


class OwnCodeWatch:
    """Watches one call of a transformer's own Python, which no recording ever sees."""

    def __init__(self, job: Job, region: Region, rehearsal: Rehearsal) -> None:
        self._module, self._rehearsal = region.module, rehearsal
        self._vouched_for = {*job.host.layer_functions, *job.host.prefetchers}
        self._forward, self._has_begun = getattr(region.__wrapped__, "__code__", None), False
        self._judged: set[CodeType] = set()
        self._unseen_until: FrameType | None = None
        self.is_clean = self._forward is not None and sys.getprofile() is None and not has_ranks()
        with self._unclean_if_refused():
            self._guards = Guards(job.host, region.patches, region.module, None)
            self._writes = self._writes_to_buffers()

    @contextlib.contextmanager
    def looking(self) -> Iterator[None]:
        if not self.is_clean:
            yield
            return
        with no_garbage_collection(), _profiled_by(self._on_event):  # a finaliser would look like foreign code
            yield

    def looking_away(self) -> contextlib.AbstractContextManager[None]:
        """While a region answers, which knows for itself what runs in it."""
        return _profiled_by(None) if sys.getprofile() == self._on_event else contextlib.nullcontext()

    def left_no_state(self) -> bool:
        """After the call. The arguments must have been put back."""
        with self._unclean_if_refused():
            self.is_clean = (
                self.is_clean
                and not self._guards.written_to()
                and self._writes_to_buffers() == self._writes
                and self._rehearsal.as_it_is_now().outline == self._rehearsal.given.outline
            )
        return self.is_clean

    def _writes_to_buffers(self) -> int:
        """Guards do not see those."""
        layers = self._module.modules() if self._module else ()
        held = (each for layer in layers for each in (*layer._buffers.values(), *vars(layer).values()))
        return sum(version_of(each) or 0 for each in held if type(each) is Tensor)

    @contextlib.contextmanager
    def _unclean_if_refused(self) -> Iterator[None]:
        try:
            yield
        except Ineligible:
            self.is_clean = False

    def _on_event(self, frame: FrameType, event: str, _arg: Any) -> None:
        self._has_begun = self._has_begun or frame.f_code is self._forward  # before that, the region makes ready
        if self._unseen_until is not None:
            self._unseen_until = None if event == "return" and frame is self._unseen_until else self._unseen_until
        elif event == "call" and self._has_begun and self.is_clean and (code := frame.f_code) not in self._judged:
            trust = self._guards.trust(code, frame.f_globals)
            if is_an_aside(frame) or (trust is Trust.HOST and code.co_name in self._vouched_for):
                self._unseen_until = frame
                return
            self._judged.add(code)
            self.is_clean = trust is not Trust.FOREIGN
            if trust is Trust.MODEL:
                try:
                    self._guards.watch_code(code, frame.f_globals, trust)
                except Exception:  # it would surface inside the model's own code
                    self.is_clean = False


@contextlib.contextmanager
def _profiled_by(profiler: Any) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(profiler)
    try:
        yield
    finally:
        sys.setprofile(before)
