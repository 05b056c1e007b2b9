"""Folds views into the steps that read them, so that a launch plan turns them into offsets and strides.

A kernel of ours takes in the views that only such kernels read. Any other chain of views becomes one `as_strided`.
No view moves past a call of the host's, which may release what it views.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any

from torch import fx

from ..graph.nodes import Spec
from ..graph.ops import Kind, Op
from ..kernels.plans import PLANNED_OPS, PlannedCall
from ..kernels.tracing import VIEWS
from .steps import Slot, Statement, generate

_VIEWS = {name.strip("_") for name in VIEWS} | {"reshape"}


def fold_views(steps: Sequence[Statement], results: Collection[Slot], specs: Sequence[Spec | None]) -> list[Statement]:
    """`specs` has one for each slot."""
    views: set[Slot] = set()
    readers: dict[Slot, list[Statement]] = collections.defaultdict(list)
    host_calls, host_calls_before = 0, {}
    for step in steps:
        host_calls_before[step.slot] = host_calls
        host_calls += isinstance(step.op, Op) and step.op.kind is Kind.HOST
        if _is_a_view(step, views):
            views.add(step.slot)
        for slot in step.reads:
            readers[slot].append(step)

    def takes_in(reader: Statement, view: Statement) -> bool:
        is_near = host_calls_before[reader.slot] == host_calls_before[view.slot]
        return is_near and (reader.slot in views or reader.op in PLANNED_OPS)

    folded: list[Statement] = []
    chains: dict[Slot, list[Statement]] = {}  # of each view that is left to its readers
    calls: dict[Any, PlannedCall] = {}
    for step in steps:
        chain = [*{each.slot: each for slot in step.reads for each in chains.get(slot, ())}.values(), step]
        its_readers = readers[step.slot]
        is_left = step.slot in views and step.slot not in results and all(takes_in(r, step) for r in its_readers)
        copies_twice = len(its_readers) > 1 and any(_name(each) == "reshape" for each in chain)  # a reshape may copy
        reads_a_tuple = _name(chain[0]) == "item"  # and a plan takes only tensors
        if is_left and not copies_twice and not reads_a_tuple:
            chains[step.slot] = chain
        elif len(chain) > 1 or step.op in PLANNED_OPS:
            folded.append(_as_one_step(chain, specs, calls))
        else:
            folded.append(step)
    return folded


def _name(step: Statement) -> str:
    return step.op.__name__ if isinstance(step.op, Op) else ""


def _is_a_view(step: Statement, views: Collection[Slot]) -> bool:
    if len(step.reads) != 1 or not step.args or type(step.args[0]) is not Slot:
        return False
    if _name(step) == "getitem":
        index = step.args[-1] if isinstance(step.args[-1], tuple) else step.args[1:]
        return all(each is None or each is ... or type(each) in (int, slice) for each in index)
    return step.reads[0] in views if _name(step) == "item" else _name(step) in _VIEWS


def _as_one_step(chain: Sequence[Statement], specs: Sequence[Spec | None], calls: dict[Any, PlannedCall]) -> Statement:
    """Equal chains, as in a model's repeated blocks, share their plans."""
    inside = [step.slot for step in chain]
    reads = tuple(dict.fromkeys(slot for step in chain for slot in step.reads if slot not in inside))
    local = {slot: Slot(position) for position, slot in enumerate((*reads, *inside))}
    own = [_renumbered(step, local) for step in chain]
    key = tuple((step.op, repr((step.args, step.kwargs))) for step in own), tuple(specs[slot] for slot in reads)
    if key not in calls:
        calls[key] = PlannedCall(generate([local[slot] for slot in reads], own, own[-1].slot))
    return Statement(inside[-1], calls[key], reads, {}, reads)


def _renumbered(step: Statement, local: dict[Slot, Slot]) -> Statement:
    given: Any = fx.node.map_aggregate((step.args, step.kwargs), lambda a: local[a] if type(a) is Slot else a)
    return Statement(local[step.slot], step.op, given[0], given[1], tuple(local[slot] for slot in step.reads))
