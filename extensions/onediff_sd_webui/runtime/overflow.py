"""Looks for overflows in a mode's results. A read from a GPU waits for all its work, so a step's blocks share one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..capture.collectives import has_ranks
from ..capture.vouched import PACKED
from ..modes.base import Outgrown
from .job import Job
from .rehearsal import Arguments

_SUMS = "sums of results"  # among the modes' state; None while a step is made again


def refuse_overflow(job: Job, outputs: Sequence[Tensor]) -> None:
    """Raises Outgrown, unless the step looks for itself at its end."""
    sums = [each.sum(dtype=torch.float32) for each in outputs]  # one launch each, and finite only if all values are
    if (pending := vars(job.memory.between_steps).get(_SUMS)) is not None:
        pending += sums
    elif not _are_finite(sums):
        raise Outgrown("a sum overflowed in fp16")


def may_look_once(job: Job) -> bool:
    """Whether the blocks so far ran no code that would see an overflow, or mind a second call, as ranks would."""
    report, is_outermost = job.report, _SUMS not in vars(job.memory.between_steps)
    is_plain = report.breaks <= report.patched.keys() and set(report.patched.values()) <= {PACKED}
    return is_outermost and is_plain and not report.left_out and not has_ranks()


def looking_once(job: Job, given: Arguments, step: Callable[[Any, Any], Any], step_anew: Callable[[], Any]) -> Any:
    """The step's result. After an overflow it is made again, and each block looks at once and is fitted anew."""
    state = vars(job.memory.between_steps)
    try:
        state[_SUMS] = sums = list[Tensor]()
        result = step(given.args, given.kwargs)
        if _are_finite(sums):
            return result
        state[_SUMS] = result = None
        given.put_back()
        return step_anew()
    finally:
        state.pop(_SUMS, None)


def _are_finite(sums: list[Tensor]) -> bool:
    return not sums or bool(torch.stack([each.to(sums[0].device) for each in sums]).isfinite().all())
