"""Chooses how each attention runs. On an NVIDIA card the ways race, once for each shape; elsewhere the host's stays.

Masked, causal and grouped-query attention stay on torch's own choice, in the `sdpa_kernel` order of the recording.
With "Upcast cross attention layer to float32", fused kernels still get half precision: their softmax is in fp32 anyway.
"""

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
from ..graph.attention_order import MATH, NOTED_ORDER, Order, call_under, order_in_force
from ..graph.nodes import Spec, main_device, spec
from ..kernels.accuracy import relative_error
from ..kernels.attention import FUSED, HOST, fused_attention, may_try
from ..kernels.cuda import cards
from ..passes.attention_ways import (
    ANY_SHAPE,
    UNCAPTURED_HOST,
    Way,
    Ways,
    attentions_in,
    can_race,
    shape_of,
    without_upcast,
)

_SPARE_BYTES = 256 << 20
_CALLS_PER_TURN = 3
_QUERIES_CHECKED = 64
_LARGEST_ERROR = 2e-2
_ABOUT = About(Subject(part="Attention"), AUTO)


def choose_ways(graph: fx.Graph, own: HostAttention | None, measurements: Measurements) -> Ways:
    """Without a race, an attention runs as the host would run it. One that gets no way runs on torch's own choice."""
    device, ways = main_device(graph), dict[str, Way]()
    hosts_way = HOST if own and own.method is Method.FUSED else UNCAPTURED_HOST
    is_raced = cards.is_nvidia(device)
    if own and (own.method is Method.CHOSEN or not (is_raced or device.type == "cpu")):
        ways[ANY_SHAPE] = hosts_way
    if not (is_raced or device.type == "cuda"):  # no other device heeds the order
        return ways
    for shape, node in {shape_of(node): node for node in attentions_in(graph)}.items():
        order = node.meta.get(NOTED_ORDER) or order_in_force()
        if not (can_race(node) and (own or is_raced)):
            ways[shape] = order
        elif ANY_SHAPE not in ways:
            way = _raced([spec(each) for each in without_upcast(node)[1]], own, order, measurements) or (own and HOST)
            ways[shape] = hosts_way if way == HOST else way or order
    return ways


def _raced(specs: list[Spec], own: HostAttention | None, order: Order, measurements: Measurements) -> str | None:
    """None if there is no race: for want of room, or because the host would use no fused kernel. Each answer stands."""
    device, shapes = specs[0].device, str([each[:2] for each in specs])
    key = make_key("attention", shapes, own.name if own else "", str(order), machine.identity(device))
    # What the host would do stays unless another is clearly faster. One that works in chunks never is.
    names = [HOST, *order] if own and own.method is Method.FUSED else [*order, HOST]
    if (times := measurements.recall(key)) and (fastest := _fastest(names, times)):
        return fastest
    for way in (None, *names):
        if measurements.stored(key) == _untimed(way):
            return way
    usual = None
    if cards.has_room(device, 4 * sum(each.bytes for each in specs) + _SPARE_BYTES):
        with plain_torch():
            contenders = _contenders(specs, own, order)
            if next((name for name in order if name in contenders or name == MATH), MATH) != MATH:
                usual = next(iter(contenders))
                if times := measurements.take(key, _ABOUT, contenders, device, functools.partial(winner, usual)):
                    return winner(usual, times)
    measurements.keep(key, _ABOUT, _untimed(usual))
    return usual


def _untimed(way: str | None) -> dict[str, str]:
    """What is stored in the place of times. It names the way, since finding one that works takes room and calls."""
    return {"untimed": way} if way else {}


def _fastest(names: list[str], times: Times) -> str | None:
    known = {name: times[name] for name in names if name in times}
    return winner(next(iter(known)), known) if known else None


def _contenders(specs: list[Spec], own: HostAttention | None, order: Order) -> dict[str, Callable[[], Any]]:
    """Those that give the right result, the usual one first."""
    device = specs[0].device
    generator = torch.Generator(device).manual_seed(0)  # the host's own must not advance
    q, k, v = (
        torch.randn(batch, tokens, heads, size, generator=generator, dtype=dtype, device=device).transpose(1, 2)
        for (batch, heads, tokens, size), dtype, _ in specs
    )
    ways: dict[str, Callable[[], Tensor]] = {
        name: functools.partial(fused_attention, q, k, v, None, name) for name in order if name in FUSED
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
            is_allowed = name == HOST or call_under(order, may_try, name, q, k, v)
            return is_allowed and relative_error(way()[last], expected) <= _LARGEST_ERROR
        except (RuntimeError, AttributeError) as error:  # this torch or this card lacks it
            if is_out_of_memory(error):
                raise
            return False

    return {name: functools.partial(_repeated, way) for name, way in ways.items() if works(name, way)}


def _repeated(work: Callable[[], Any]) -> None:
    for _ in range(_CALLS_PER_TURN):
        work()
