"""Values that a call stores on its modules, such as an embedding or the last frames of a video.

Once a recording has seen an attribute change, the guards leave it alone and it counts as one more argument: its tensors
are inputs, its plain values choose the route, and each call stores its new value.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from ..graph.nodes import Ineligible
from .structure import flatten

Box = list[Any]  # an attribute's value, or nothing if it is absent


class Table(NamedTuple):
    """One module's attributes."""

    module: nn.Module
    skipped: Collection[str]  # the names that are not guarded

    def attribute(self, name: str) -> "Attribute":
        buffers = self.module._buffers
        return Attribute(buffers if name in buffers else vars(self.module), name, type(self.module))

    def values(self) -> dict[str, Any]:
        both = *vars(self.module).items(), *self.module._buffers.items()
        return {name: value for name, value in both if name not in self.skipped}


class Attribute(NamedTuple):
    table: dict[str, Any]  # a module's `__dict__`, or its buffers
    name: str
    owner: type  # that module's class

    def box(self) -> Box:
        return [self.table[self.name]] if self.name in self.table else []

    def put(self, box: Box) -> None:
        if box:
            self.table[self.name] = box[0]
        else:
            self.table.pop(self.name, None)


class Store(NamedTuple):
    """A change to one attribute."""

    attribute: Attribute
    before: Box
    contents: Any  # of the list or dict in `before`, as they were
    has_tensors: bool  # now


class AttributesBefore:
    """The guarded attributes of some modules, as they were when a recording began."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._tables = {each.module: (each, _with_contents(each.values())) for each in tables}

    def stores(self, within: Iterable[nn.Module] | None = None) -> list[Store]:
        """Those since then that concern only tensors and plain values, in these modules or in all."""
        found = []
        for module in self._tables if within is None else filter(self._tables.__contains__, within):
            table, before = self._tables[module]
            now = table.values()
            for name in {**before, **now}:
                old, contents = before.get(name, ([], None))
                is_the_same = name in now and old and now[name] is old[0]
                if is_the_same and (contents is None or holds_the_same(old[0], contents)):
                    continue
                attribute = table.attribute(name)
                with contextlib.suppress(Ineligible):  # the guards will find that change, and refuse it
                    tensors, outline = flatten([attribute.box(), old if contents is None else [contents]])
                    if tensors or outline[2][0] != outline[2][1]:
                        found.append(Store(attribute, old, contents, bool(flatten(attribute.box())[0])))
        return found


class KnownStores:
    """Of one model. What one module stores, the others of its class are expected to, which spares them a recording."""

    def __init__(self) -> None:
        self._names: dict[type, dict[str, None]] = {}

    def note(self, stores: Iterable[Store]) -> None:
        for each in stores:
            self._names.setdefault(each.attribute.owner, {})[each.attribute.name] = None

    def still_guarded_in(self, tables: Iterable[Table]) -> list[Attribute]:
        named = ((table, name) for table in tables for name in list(self._names.get(type(table.module), ())))
        return [table.attribute(name) for table, name in named if name not in table.skipped] if self._names else []


@contextlib.contextmanager
def undone(stores: Sequence[Store]) -> Iterator[None]:
    """Meanwhile the attributes are as they were."""
    with contextlib.ExitStack() as redo:
        for attribute, before, contents, _ in stores:
            redo.callback(attribute.put, attribute.box())
            attribute.put(before)
            if contents is not None:
                redo.callback(refill, before[0], before[0].copy())
                refill(before[0], contents)
        yield


def refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _items_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def holds_the_same(container: Any, other: Any) -> bool:
    return list(map(id, _items_of(container))) == list(map(id, _items_of(other)))


def _with_contents(values: dict[str, Any]) -> dict[str, tuple[Box, Any]]:
    return {name: ([value], value.copy() if type(value) in (list, dict) else None) for name, value in values.items()}
