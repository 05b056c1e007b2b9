"""Chooses how each attention runs. On an NVIDIA card the ways race, once for each shape; elsewhere the host's stays."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from ..cache import machine
from ..cache.about import About, Subject
from ..cache.measurements import Measurements, Times, winner
from ..cache.store import make_key
from ..capture.attention import HostAttention, Method
from ..engines.diagnosis import is_out_of_memory
from ..engines.registry import AUTO
from ..graph.ambient import plain_torch
from ..graph.nodes import Spec, calls, main_device, spec
from ..kernels.accuracy import relative_error
from ..kernels.attention import FUSED, HOST, fused_attention, may_try
from ..kernels.cuda import cards
from ..passes.attention_ways import ANY_SHAPE, UNCAPTURED_HOST, Ways, shape_of, without_upcast
from ..passes.patterns import is_plain_attention

_SPARE_BYTES = 256 << 20
_CALLS_PER_TURN = 3
_QUERIES_CHECKED = 64
_LARGEST_ERROR = 2e-2


def choose_ways(graph: fx.Graph, own: HostAttention | None, measurements: Measurements) -> Ways:
    """A shape that gets no way runs on torch's own choice."""
    device = main_device(graph)
    hosts_way = HOST if own and own.method is Method.FUSED else UNCAPTURED_HOST
    is_raced = cards.is_nvidia(device)
    if own and (own.method is Method.CHOSEN or not (is_raced or device.type == "cpu")):
        return {ANY_SHAPE: hosts_way}
    ways = {}
    shapes = {shape_of(node): node for node in calls(graph, "attention") if is_raced and is_plain_attention(node)}
    for shape, node in shapes.items():
        times = _times([spec(each) for each in without_upcast(node)[1]], own, measurements)
        # What the host would do stays unless another is clearly faster. One that works in chunks never is.
        order = [HOST, *FUSED] if hosts_way == HOST else [*FUSED, HOST]
        if way := _fastest(order, times) if times else own and HOST:
            ways[shape] = hosts_way if way == HOST else way
    return ways


def _fastest(order: list[str], times: Times) -> str | None:
    known = {name: times[name] for name in order if name in times}
    return winner(next(iter(known)), known) if known else None


def _times(specs: list[Spec], own: HostAttention | None, measurements: Measurements) -> Times | None:
    """None if no fused way works, or if there is no room to find out."""
    device = specs[0].device
    key = make_key("attention", str([each[:2] for each in specs]), own.name if own else "", machine.identity(device))
    if times := measurements.recall(key):
        return times
    if not cards.has_room(device, 4 * sum(each.bytes for each in specs) + _SPARE_BYTES):
        return None
    with plain_torch():
        contenders = _contenders(specs, own)
        if not contenders.keys() & FUSED.keys():
            return None
        usual = next(iter(contenders))
        about, decide = About(Subject(part="Attention"), AUTO), functools.partial(winner, usual)
        times = None if measurements.is_in_doubt(key) else measurements.take(key, about, contenders, device, decide)
    return times or {usual: 1.0}


def _contenders(specs: list[Spec], own: HostAttention | None) -> dict[str, Callable[[], Any]]:
    """Those that give the right result, the usual one first."""
    device = specs[0].device
    generator = torch.Generator(device).manual_seed(0)  # the host's own must not advance
    q, k, v = (
        torch.randn(batch, tokens, heads, size, generator=generator, dtype=dtype, device=device).transpose(1, 2)
        for (batch, heads, tokens, size), dtype, _ in specs
    )
    ways: dict[str, Callable[[], Tensor]] = {
        name: functools.partial(fused_attention, q, k, v, None, name) for name in FUSED
    }
    score_bytes = math.prod(q.shape[:3]) * k.shape[2] * torch.float32.itemsize
    if own and own.method is Method.FUSED:
        ways = {HOST: functools.partial(own, q, k, v), **ways}
    elif own and cards.has_room(device, 2 * score_bytes + _SPARE_BYTES):
        ways[HOST] = functools.partial(own, q, k, v)
    last = (-1, -1, slice(-_QUERIES_CHECKED, None))
    expected = (q[last].float() @ k[-1, -1].float().T / math.sqrt(q.shape[-1])).softmax(-1) @ v[-1, -1].float()

    def works(name: str, way: Callable[[], Tensor]) -> bool:
        try:
            return (name == HOST or may_try(name, q, k, v)) and relative_error(way()[last], expected) <= _LARGEST_ERROR
        except (RuntimeError, AttributeError) as error:  # this torch or this card lacks it
            if is_out_of_memory(error):
                raise
            return False

    return {name: functools.partial(_repeated, way) for name, way in ways.items() if works(name, way)}


def _repeated(work: Callable[[], Any]) -> None:
    for _ in range(_CALLS_PER_TURN):
        work()
