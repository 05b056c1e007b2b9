"""What a call changes in the lists, dicts and objects among its arguments, as a video VAE does to its cached frames."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..graph.nodes import Ineligible
from .structure import attributes_of, is_plain_class, slot_names

CHANGES_ITS_ARGUMENTS = "it changes a list or a dict that it is given"
_WOULD_HOLD_BOTH = f"{CHANGES_ITS_ARGUMENTS}, and one graph would hold the old and new tensors at once"
Edits = dict[int, Any]  # the new contents, by the container's position among the arguments'


class Containers:
    """Those of one call, with their contents at its start."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._all = list(_containers_in((*args, *kwargs.values())))
        self._before = [each.copy() for each in self._all]

    def refuse_twins(self) -> None:
        if len(set(map(id, self._all))) < len(self._all):
            raise Ineligible(f"{CHANGES_ITS_ARGUMENTS}, and it is given one of them twice")

    def refuse_in(self, result: Any) -> None:
        """A graph would give a copy, where the caller may expect the very one."""
        if not set(map(id, self._all)).isdisjoint(map(id, _containers_in(result))):
            raise Ineligible("it returns a list or a dict that it is given")

    def refuse_tensors(self) -> None:
        if any(isinstance(item, Tensor) for each in self._all for item in _items(each)):
            raise Ineligible(_WOULD_HOLD_BOTH)

    def edits(self, may_drop_tensors: bool) -> Edits:
        """Since this was made."""
        edits = {}
        for position, (now, before) in enumerate(zip(self._all, self._before, strict=True)):
            items = _items(now), _items(before)
            if len(now) == len(before) and all(map(operator.is_, *items)):
                continue
            self.refuse_twins()
            if any(True for each in items for _ in _containers_in(tuple(each))):
                raise Ineligible(CHANGES_ITS_ARGUMENTS)
            kept = set(map(id, items[0]))
            if not may_drop_tensors and any(isinstance(each, Tensor) and id(each) not in kept for each in items[1]):
                raise Ineligible(_WOULD_HOLD_BOTH)
            edits[position] = now.copy()
        return edits

    def apply(self, edits: Edits) -> None:
        for position, contents in edits.items():
            container = self._all[position]
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)

    def undo(self, edits: Edits) -> None:
        self.apply({position: self._before[position] for position in edits})

    def undo_all(self) -> None:
        self.apply(dict(enumerate(self._before)))


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _containers_in(value: Any) -> Iterator[Any]:
    kind: Any = type(value)
    if not isinstance(value, Tensor) and is_plain_class(kind):
        value = tuple(attributes_of(value).values()) if slot_names(kind) else vars(value)
    if isinstance(value, (list, dict)):
        yield value
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(item)
