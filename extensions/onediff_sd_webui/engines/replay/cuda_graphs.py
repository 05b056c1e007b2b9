"""When to capture a routine as a CUDA graph, and how captures share one memory pool."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.accuracy import relative_error
from ..program import Routine
from .cuda_device import CudaDevice

MAX_LIVE_CAPTURES = 128  # three sizes of a UNet that runs block by block
_MOST_GRAPHS = 2 * MAX_LIVE_CAPTURES  # with those of dropped captures
SPARE_BYTES, _FEW_BYTES = 512 << 20, 32 << 20
_SHARE_FOR_BUFFERS = 0.05  # of the VRAM in use: the inputs and outputs of all captures
_FIRST_PATIENCE = 2  # calls before a capture; one that did not repay itself makes the next wait four times as long
_LONGEST_LIFE = 1000  # calls


class _Worth(NamedTuple):
    """In seconds."""

    step: float  # without a capture
    saving: float  # by each replay
    cost: float  # of making it

    @classmethod
    def estimated(cls, launching: float, step: float) -> _Worth:
        """A capture saves only the launching. If that takes under half of the step, the GPU never waits for it."""
        return cls(step, step / 4 if launching > step / 2 else 0, 2 * step)


_WORTHLESS = _Worth(0, 0, 0)  # of a piece that the card does not wait for


@dataclass
class _Capture:
    graph: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    bytes: int  # of those
    replays: int = 0


class CapturePool:
    """All captures on one GPU.

    They may replay in any order although they share scratch memory, since their inputs and outputs lie outside the
    pool. A dropped capture's graph is destroyed only together with all the others.
    """

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.scratch_bytes = 0
        # Oldest first. Weak, so that dropping a model frees its captures.
        self._members: weakref.WeakKeyDictionary[CapturedRoutine, None] = weakref.WeakKeyDictionary()

    @property
    def is_empty(self) -> bool:
        return not list(self._members)  # its length still counts a member that is being collected

    def sibling(self) -> Any:
        """Any live graph. A pool dies with its last graph, and its handle must not be used after that."""
        return next((member.capture.graph for member in list(self._members) if member.capture), None)

    def has_room_for(self, scratch_bytes: int) -> bool:
        """Windows drivers spill into RAM rather than fail, so an out-of-memory error cannot be the test."""
        if self.is_empty:
            self.scratch_bytes = 0
        if len(self.device.graphs) >= _MOST_GRAPHS:
            self.release()
        self.device.return_cached_memory()  # which no other stream could use
        return self.device.free_bytes() >= scratch_bytes + SPARE_BYTES

    def has_budget_for(self, buffer_bytes: int) -> bool:
        """The first capture always has, since its inputs may be all that is on the card."""
        held = sum(member.capture.bytes for member in list(self._members) if member.capture)
        return not held or held + buffer_bytes <= max(_SHARE_FOR_BUFFERS * self.device.used_bytes(), _FEW_BYTES)

    def touch(self, member: CapturedRoutine) -> None:
        self._members.pop(member, None)
        self._members[member] = None
        while len(self._members) > MAX_LIVE_CAPTURES:
            next(iter(self._members)).release()

    def forget(self, member: CapturedRoutine) -> None:
        self._members.pop(member, None)
        self.destroy_graphs_if_empty()

    def destroy_graphs_if_empty(self) -> None:
        if self.lock.acquire(blocking=False):  # a collection may call this on any thread, and must not wait
            try:
                if self.is_empty:
                    self.device.graphs.clear()
            finally:
                self.lock.release()

    def release(self, unless_free_bytes: float = math.inf) -> None:
        with self.lock:
            self.destroy_graphs_if_empty()
            if self.is_empty or self.device.free_bytes() >= unless_free_bytes:
                return
            self.device.return_cached_memory()
            if self.device.free_bytes() < unless_free_bytes:
                for member in list(self._members):
                    member.release()
                self.device.return_cached_memory()


class CapturedRoutine:
    """Replays a capture while the resident tensors stay where they were, and otherwise runs the routine itself."""

    def __init__(
        self, routine: Routine, pool: CapturePool, on_capture: Callable[[], None], on_notice: Callable[[str], None]
    ) -> None:
        self.capture: _Capture | None = None
        self._routine = routine
        self._pool = pool
        self._on_capture = on_capture
        self._on_notice = on_notice
        self._addresses: list[Any] = []
        self._calls_unmoved = 0
        self._patience: float = _FIRST_PATIENCE
        self._worth: _Worth | None = None
        weakref.finalize(self, pool.destroy_graphs_if_empty).atexit = False

    def __call__(
        self, fresh: Sequence[Tensor], resident: Sequence[Tensor | None], lasts: float, at_once: bool = False
    ) -> list[Tensor]:
        """`lasts`: the calls after which the host will move the weights or need the memory."""
        if self.capture is None and self._worth and not self._repays(math.inf):  # so no address is worth reading
            return self._routine([*fresh, *resident])
        addresses: list[Any] = [None if tensor is None else (tensor.data_ptr(), tensor.stride()) for tensor in resident]
        addresses += [each for each in fresh if not isinstance(each, Tensor)]  # a capture holds a number's value
        with self._pool.lock:
            if addresses != self._addresses:
                self.release()
                self._addresses = addresses
            self._calls_unmoved += 1
            if self.capture is not None:
                self._pool.touch(self)
                return self._replay(self.capture, fresh)
            if self._worth is None and self._calls_unmoved == 1 and not at_once:
                # Asked a step before any piece is timed, since timing one empties the card's queue for the next.
                self._worth = None if self._pool.device.is_idle() else _WORTHLESS
            elif self._worth is None:  # the first call has set cuDNN up
                outputs, launching, seconds = self._pool.device.timed(lambda: self._routine([*fresh, *resident]))
                self._worth = _Worth.estimated(launching, seconds)
                if not at_once:
                    return outputs
            is_due = self._worth and (at_once or self._calls_unmoved > self._patience)
            if is_due and self._repays(lasts - self._calls_unmoved) and (made := self._try_to_capture(fresh, resident)):
                return made
        return self._routine([*fresh, *resident])

    def release(self) -> None:
        with self._pool.lock:
            if self.capture is not None:
                self._patience = _FIRST_PATIENCE if self._repays(self.capture.replays) else self._patience * 4
            self.capture = None
            self._calls_unmoved = 0
            self._pool.forget(self)

    def _repays(self, replays: float) -> bool:
        return self._worth is not None and min(replays, _LONGEST_LIFE) * self._worth.saving > self._worth.cost

    def _replay(self, capture: _Capture, fresh: Sequence[Tensor]) -> list[Tensor]:
        with self._pool.device.replaying():
            for static, value in zip(capture.inputs, fresh, strict=True):
                if isinstance(static, Tensor):
                    static.copy_(value)
            capture.graph.replay()
            capture.replays += 1
            return [output.clone() for output in capture.outputs]

    def _try_to_capture(self, fresh: Sequence[Tensor], resident: Sequence[Tensor | None]) -> list[Tensor] | None:
        """Returns this call's result, if the capture gave it."""
        assert self._worth is not None
        device, routine = self._pool.device, self._routine
        scratch_bytes = 2 * routine.peak_bytes  # with workspaces and fragmentation
        if not self._pool.has_room_for(scratch_bytes):
            return self._put_off("too little VRAM is free")
        input_bytes = sum(each.nbytes for each in fresh if isinstance(each, Tensor))
        if not self._pool.has_budget_for(2 * input_bytes):  # a block's results are as large as its inputs
            self._worth = _WORTHLESS
            return None
        inputs = [value.clone() if isinstance(value, Tensor) else value for value in fresh]

        def make() -> tuple[list[Tensor], _Capture]:
            expected = device.warm_up(lambda: routine([*inputs, *resident]))
            buffers = list(map(torch.empty_like, expected))  # cudaMallocAsync wants a graph to free all it allocates

            def work() -> list[Tensor]:
                return list(map(Tensor.copy_, buffers, routine([*inputs, *resident])))

            graph, outputs = device.capture(work, self._pool.sibling())
            return expected, _Capture(graph, inputs, outputs, input_bytes + sum(each.nbytes for each in buffers))

        self._pool.touch(self)  # so that the pool is not empty while it has this graph
        try:
            (expected, capture), _, making = device.timed(make)
            self._replay(capture, fresh)  # the first launch also uploads the graph
            outputs, _, replaying = device.timed(lambda: self._replay(capture, fresh))
            if not all(map(_agree, outputs, expected)):
                return self._put_off("the capture's result differed from the graph's")
            self._worth = self._worth._replace(saving=self._worth.step - replaying, cost=making)
            if self._repays(math.inf):
                self.capture, capture.replays = capture, 1
                self._pool.scratch_bytes = max(self._pool.scratch_bytes, scratch_bytes)
                self._on_capture()
            return outputs
        except torch.cuda.OutOfMemoryError:
            self._pool.release()
            return self._put_off("VRAM ran out while capturing")
        except RuntimeError as error:
            self._patience = math.inf
            self._on_notice(f"capturing failed ({error})")
            return None
        finally:
            if self.capture is None:
                self._pool.forget(self)

    def _put_off(self, reason: str) -> list[Tensor] | None:
        self._calls_unmoved = 0
        self._patience = max(32, self._patience * 4)
        self._on_notice(reason)
        return None


def _agree(replayed: Tensor, expected: Tensor) -> bool:
    """The same kernels ran, so only their order of summation may differ."""
    if not expected.is_floating_point():
        return torch.equal(replayed, expected)
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return relative_error(replayed, expected) <= tolerance
