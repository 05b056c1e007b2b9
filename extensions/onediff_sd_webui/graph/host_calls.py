"""The node that calls the host. A graph names it only by a position, and the functions are lent to it for each run."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .ops import Kind, define


@dataclass
class HostFunctions:
    """Those of one region's graph."""

    attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    callees: list[Callable[..., Any]] = field(default_factory=list)  # by the position that their nodes give
    releases: list[Callable[[], None]] = field(default_factory=list)  # each does nothing unless its weights are out
    rounds_to_8_bits: bool = False  # a callee does so to its input, which magnifies a difference in the last bit

    def lend_to(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call it. No weight stays fetched if it raises or is interrupted."""
        before = lent.set(self)
        try:
            return function(*args)
        except BaseException:
            for release in reversed(self.releases):
                release()
            raise
        finally:
            lent.reset(before)


lent: contextvars.ContextVar[HostFunctions] = contextvars.ContextVar("onediff_host_functions")


@define(Kind.HOST)
def host_call(position: int, *arguments: Tensor) -> Any:
    return lent.get().callees[position](*arguments)
