"""How much of a model ran in graphs. It is counted once for each job, from the names in the report."""

import collections
import enum

from torch import nn

from ...capture.vouched import PACKED
from ...runtime.job import Report


class Ran(enum.Enum):
    """Where a layer's arithmetic was done."""

    IN_GRAPHS = enum.auto()
    SOMETIMES_IN_GRAPHS = enum.auto()
    IN_A_HOST_CALL = enum.auto()  # a node of a graph, which runs ComfyUI's own layer
    OUTSIDE = enum.auto()


Shares = collections.Counter[Ran]  # numbers of weights


def shares_of(module: nn.Module, name: str, report: Report, outer: Ran = Ran.OUTSIDE) -> Shares:
    """A layer goes with the innermost module around it that the report names."""
    if report.patched.get(name) == PACKED:
        ran = Ran.IN_A_HOST_CALL
    elif name in report.patched or name in report.left_out:
        ran = Ran.SOMETIMES_IN_GRAPHS if name in report.sped_up else Ran.OUTSIDE
    else:
        ran = Ran.IN_GRAPHS if name in report.sped_up else outer
    shares = Shares({ran: sum(each.numel() for each in module._parameters.values() if each is not None)})
    for path, child in module.named_children():
        shares.update(shares_of(child, f"{name}.{path}", report, ran))
    return shares


def percent(shares: Shares, ran: Ran) -> int:
    """Rounded down, so 100 means all of it."""
    return 100 * shares[ran] // max(shares.total(), 1)
