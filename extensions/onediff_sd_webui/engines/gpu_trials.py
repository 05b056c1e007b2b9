"""What a trial needs on a GPU: room for a second CUDA context, and a race against torch."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..cache.measurements import timed
from ..kernels.cuda import cards
from .diagnosis import Finding
from .trials import NoRoom, verdicts_of
from .workers.wire import Message

ROOM_FOR_A_WORKER = 1 << 30  # bytes: a second CUDA context, and the samples
_ROUNDS, _CALLS_PER_ROUND = 5, 8
_NO_ROOM = Finding(
    "its first trial on this card needs 1 GiB of free VRAM",
    "Make one image with a smaller model or with --medvram; the result is kept",
)


def try_each(module: str, request: Message, names: Iterable[str], device: torch.device) -> tuple[Message, Message]:
    """As `verdicts_of`. A verdict without a fault is `{"ours": seconds, "torch": seconds}`."""
    if not cards.has_room(device, ROOM_FOR_A_WORKER):
        raise NoRoom(_NO_ROOM)
    return verdicts_of(module, {**request, "device": str(device)}, names, _NO_ROOM)


# The rest runs in the worker.


def race(ours: Callable[[], Any], theirs: Callable[[], Any], device: torch.device) -> Message:
    turns = {"ours": as_cuda_graph(ours, device), "torch": as_cuda_graph(theirs, device)}
    best = dict.fromkeys(turns, math.inf)
    for _ in range(_ROUNDS):
        for name, turn in turns.items():
            best[name] = min(best[name], timed(turn, [device])[1] / _CALLS_PER_ROUND)
    return best


def as_cuda_graph(work: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """So that only the card is timed, however busy the processor is. It also shows that the work can be captured."""
    stream, graph = _stream_for(device), torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream):
        work()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(_CALLS_PER_ROUND):
            work()
    return graph.replay


_stream_for = functools.cache(torch.cuda.Stream)
