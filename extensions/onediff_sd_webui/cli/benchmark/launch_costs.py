"""Times one call of each CUDA op on the stub driver, against the torch calls that it replaces."""

import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.declared.group_norm import biased_group_norm, joined_group_norm
from ...kernels.declared.rows import biased_sum, summed_layer_norm
from ...kernels.declared.tokens import GELU, TANH_GELU, Norm, Term, joined_norms, joined_terms
from ...kernels.plans import PlannedCall
from .stub_driver import stub_launches

_WIDTH, _GROUPS, _EPS = 16, 2, 1e-5
_CALLS = 500  # in one round


class Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    on_torch: Callable[..., Any]
    arguments: tuple[Tensor, ...]


def launch_costs(rounds: int, clock: Callable[[], float]) -> dict[str, dict[str, float]]:
    """In microseconds, for the best round."""
    costs = {}
    with stub_launches():
        for name, ours, on_torch, arguments in cases():
            names: dict[str, Any] = {"planned": PlannedCall(ours), "on_torch": on_torch, "arguments": arguments}
            names["planned"].run(*arguments)
            timers = [
                timeit.Timer(f"{each}(*arguments)", timer=clock, globals=names) for each in ("planned.run", "on_torch")
            ]
            times = zip(*([timer.timeit(_CALLS) for timer in timers] for _ in range(rounds)), strict=True)
            costs[name] = dict(zip(("ours", "torch"), (min(each) / _CALLS * 1e6 for each in times), strict=True))
    return costs


def cases() -> Iterator[Case]:
    """With the views that precede them in diffusers' blocks, on tensors so small that arithmetic takes no time."""
    image, skip = (torch.randn(1, 2, 2, _WIDTH).permute(0, 3, 1, 2) for _ in range(2))
    (tokens, residual), (scale, shift) = torch.randn(2, 1, 2, _WIDTH), torch.randn(2, 1, _WIDTH)
    affine, wide_affine = (tuple(torch.randn(2, width)) for width in (_WIDTH, 2 * _WIDTH))
    yield Case(
        "GroupNorm, SiLU",
        lambda x, w, b: biased_group_norm(x, None, None, _GROUPS, w, b, _EPS, True),
        lambda x, w, b: functional.silu(functional.group_norm(x, _GROUPS, w, b, _EPS)),
        (image, *affine),
    )
    yield Case(
        "cat, GroupNorm, SiLU",
        lambda x, y, w, b: joined_group_norm(x, y, _GROUPS, w, b, _EPS, True),
        lambda x, y, w, b: [
            functional.silu(functional.group_norm(xy := torch.cat([x, y], 1), _GROUPS, w, b, _EPS)),
            xy,
        ],
        (image, skip, *wide_affine),
    )
    yield Case(
        "Bias, residual",
        lambda x, b, y: biased_sum(x, b, y),
        lambda x, b, y: x + b.view(-1, 1, 1) + y,
        (image, affine[1], skip),
    )
    yield Case(
        "LayerNorm",
        lambda x, w, b: summed_layer_norm(x, None, w, b, _EPS),
        lambda x, w, b: (functional.layer_norm(x, (_WIDTH,), w, b, _EPS), x),
        (tokens, *affine),
    )
    yield Case(
        "Residual, LayerNorm",
        lambda x, y, w, b: summed_layer_norm(x, y, w, b, _EPS),
        lambda x, y, w, b: (functional.layer_norm(total := x + y, (_WIDTH,), w, b, _EPS), total),
        (tokens, residual, *affine),
    )
    yield Case("GEGLU", _our_geglu, _geglu, (tokens,))
    yield Case(
        "LayerNorm, modulation",
        lambda x, a, b: joined_norms([Norm(x, _EPS, True, scale=a[:, None], one=1.0, shift=b[:, None])], -1),
        lambda x, a, b: functional.layer_norm(x, (_WIDTH,), eps=_EPS) * (1 + a[:, None]) + b[:, None],
        (tokens, scale, shift),
    )
    yield Case(
        "Gate, residual",
        lambda x, gate, y: joined_terms([Term(x, factor=gate[:, None], addend=y)], -1),
        lambda x, gate, y: y + gate[:, None] * x,
        (tokens, scale, residual),
    )
    yield Case(
        "GELU, cat",
        lambda x, y: joined_terms([Term(y.reshape(x.shape)), Term(x, TANH_GELU)], -1),
        lambda x, y: torch.cat([y.reshape(x.shape), functional.gelu(x, approximate="tanh")], -1),
        (tokens, residual.unflatten(-1, (2, -1))),
    )


def _our_geglu(x: Tensor) -> Any:
    value, gate = x.chunk(2, -1)
    return joined_terms([Term(gate, GELU, value)], -1)


def _geglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, -1)
    return value * functional.gelu(gate)
