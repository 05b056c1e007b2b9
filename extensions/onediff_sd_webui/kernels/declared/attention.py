"""Attention on a CPU, with no mask."""

from typing import Any

from torch import Tensor

from ...graph.ops import Kind, attention
from ..cpp.launches import FP32, Cpp, CppLaunches
from ..fields import Field
from ..registry import kernel
from ..samples import Sampler


def _in_cpp(launch: CppLaunches, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    (batch, heads, queries, key_size), (keys, value_size) = q.shape, v.shape[2:]

    def rows(x: Tensor, *sides: int) -> list[Field]:
        x = launch.strided(x, batch, heads, *sides)
        x = x if x.stride(-1) == 1 else x.contiguous()
        return [x, *x.stride()[:3]]

    given = dict(q=rows(q, queries, key_size), k=rows(k, keys, key_size), v=rows(v, keys, value_size))
    sizes = dict(batch=batch, heads=heads, queries=queries, keys=keys, key_size=key_size, value_size=value_size)
    out = launch.result(batch, queries, heads, value_size)
    launch("attention", out=out, **given, **sizes, scale=key_size**-0.5 if scale is None else float(scale))
    return out.transpose(1, 2)


def _samples(make: Sampler) -> list[tuple[Any, ...]]:
    return [(*(make.tokens().unflatten(-1, (8, -1)).transpose(1, 2) for _ in range(3)), None)]


@kernel(_samples, Cpp("attention.h", _in_cpp, FP32), kind=Kind.PRODUCT)
def native_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    result: Tensor = attention(q, k, v, None, False, scale)
    return result
