"""What a call changes in the lists, dicts and objects among its arguments, and in its stored attributes.

A video VAE keeps its cached frames in one or the other.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..graph.nodes import Ineligible
from .canonical import tensors_in
from .patches import Patched
from .stored import Attribute, Box, holds_the_same, refill
from .structure import attributes_of, is_plain_class, slot_names

CHANGES_ITS_ARGUMENTS = "it changes a list or a dict that it is given"
_WOULD_HOLD_BOTH = "it replaces large cached tensors, and one graph would hold the old and new ones at once"
MOST_HELD_TWICE = 1 << 28  # bytes, off a GPU
_SHARE_HELD_TWICE = 16  # of a GPU's memory. While a graph is verified, they are there three times.
Edits = dict[int, Any]  # the new contents, by the container's position among the arguments'


class Containers:
    """Those of one call, with their contents at its start. Each stored attribute counts as a list of one item."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], stored: Sequence[Attribute]) -> None:
        self._all: list[Any] = []
        self._before: list[Any] = []
        self._boxes: list[tuple[Attribute, Box]] = []
        self._add((*args, *kwargs.values()))
        if stored:
            self.add_stored(stored)

    def add_stored(self, stored: Sequence[Attribute]) -> None:
        boxes = tuple(each.box() for each in stored)
        self._boxes += zip(stored, boxes, strict=True)
        self._add(boxes)

    def _add(self, values: tuple[Any, ...]) -> None:
        found = list(_containers_in(values))
        self._all += found
        self._before += [each.copy() for each in found]

    def refuse_twins(self) -> None:
        if len(set(map(id, self._all))) < len(self._all):
            raise Ineligible(f"{CHANGES_ITS_ARGUMENTS}, and it is given one of them twice")

    def refuse_in(self, result: Any, edits: Edits) -> None:
        """A graph would give a copy, where the caller may expect the very one."""
        returned, kept = (list(map(id, _containers_in(each))) for each in (result, tuple(edits.values())))
        if not set(map(id, self._all)).isdisjoint(returned):
            raise Ineligible("it returns a list or a dict that it is given")
        if len({*kept, *returned, *map(id, self._all)}) < len(kept) + len({*returned, *map(id, self._all)}):
            raise Ineligible(CHANGES_ITS_ARGUMENTS)

    def refuse_large_tensors(self, but_for: Iterable[Tensor] = ()) -> None:
        """Among those that the containers held at the start. The model's blocks replace them a few at a time."""
        kept = set(map(id, but_for))
        held = [each for each in tensors_in(self._before) if id(each) not in kept]
        sizes = {each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in held}
        if held and sum(sizes.values()) > min(_most_held_twice(each.device) for each in held):
            raise Patched(_WOULD_HOLD_BOTH)

    def edits(self, may_drop_tensors: bool) -> Edits:
        """Since this was made."""
        for attribute, box in self._boxes:
            box[:] = attribute.box()
        pairs = enumerate(zip(self._all, self._before, strict=True))
        edits = {position: now.copy() for position, (now, before) in pairs if not holds_the_same(now, before)}
        if edits:
            self.refuse_twins()
        if edits and not may_drop_tensors:
            self.refuse_large_tensors(but_for=tensors_in(self._all))
        return edits

    def apply(self, edits: Edits) -> None:
        for position, contents in edits.items():
            refill(self._all[position], contents)
        for attribute, box in self._boxes:
            attribute.put(box)

    def undo(self, edits: Edits | None = None) -> None:
        """These, or whatever has changed."""
        self.apply({at: before for at, before in enumerate(self._before) if edits is None or at in edits})


def _most_held_twice(device: torch.device) -> int:
    return _memory_of(device) // _SHARE_HELD_TWICE if device.type == "cuda" else MOST_HELD_TWICE


@functools.cache
def _memory_of(gpu: torch.device) -> int:
    """Not what is free, since the same call must get the same graphs in every run."""
    return int(torch.cuda.get_device_properties(gpu).total_memory)


def _containers_in(value: Any) -> Iterator[Any]:
    kind: Any = type(value)
    if not isinstance(value, Tensor) and is_plain_class(kind):
        value = tuple(attributes_of(value).values()) if slot_names(kind) else vars(value)
    if isinstance(value, (list, dict)):
        yield value
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(item)
