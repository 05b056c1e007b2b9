"""Which node each of a recorded call's tensors stands for, and what is handed from one piece to the next.

Graph breaks cut a recording into pieces. A tensor that is alive at a cut gets a slot, by which what follows finds it.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..graph.nodes import (
    INPUT,
    WEIGHT,
    Ineligible,
    Spec,
    add_call,
    add_permute,
    add_placeholder,
    drop_unused,
    is_call,
    spec,
)
from .footprints import Footprint

# Owners of memory from before this piece, beside the call's inputs and the weights.
PRIVATE = "private"  # an earlier piece made it, and nothing else can see it
SHARED = "shared"  # the op at a graph break has seen it, or it has several views


class SlotView(NamedTuple):
    """A tensor that shares the memory of the one in another slot."""

    base: int  # a slot
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, base: Tensor) -> Tensor:
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Write(NamedTuple):
    """A part of a storage, and the node that gives its new contents."""

    footprint: Footprint
    node: fx.Node


@dataclass(eq=False)
class Storage:
    """The storage that a tensor shares with its views."""

    owner: str | None
    slot: int = -1  # its first tensor's
    writes: list[Write] = field(default_factory=list)
    is_released: bool = False  # the host has taken its fetched weight back


@dataclass(eq=False)
class Value:
    """A tensor of the recorded call, and the node that gives its present contents."""

    tensor: weakref.ref[Tensor]  # weak, because all of a step's intermediates together take many gigabytes
    node: fx.Node
    storage: Storage
    footprint: Footprint
    writes: int  # how many of its storage's the node includes
    part_of: tuple["Value", Any] | None = None  # the value that it is a slice of, and the index


@dataclass
class Handover:
    """What a piece leaves behind: its graph's results take the slots from `first` on, and then its views do."""

    first: int
    views: list[SlotView] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    written: dict[int, int] = field(default_factory=dict)  # inputs' slots, with those of their new values

    def apply(self, slots: dict[int, Tensor], results: Sequence[Tensor]) -> None:
        slots.update(enumerate(results, self.first))
        for slot, source in self.written.items():  # here, so that a graph stays pure and may run again or fail
            slots[slot].copy_(slots[source])
        for slot, view in enumerate(self.views, self.first + len(results)) if self.views else ():
            slots[slot] = view.of(slots[view.base])
        for slot in self.dropped:
            slots.pop(slot, None)


class Slots:
    """Numbers the tensors that outlive a piece, beginning with the call's inputs. It holds them weakly."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.count = 0
        self.owners: dict[int, str] = {}
        self._tensors: dict[int, weakref.ref[Tensor] | None] = {}  # by slot
        self._by_id: dict[int, int] = {}
        for tensor in inputs:
            self.add(tensor, INPUT)

    def add(self, tensor: Tensor | None, owner: str) -> int:
        slot, self.count = self.count, self.count + 1
        self.owners[slot], self._tensors[slot] = owner, None if tensor is None else weakref.ref(tensor)
        self._by_id[id(tensor)] = slot
        return slot

    def find(self, tensor: Tensor) -> int | None:
        slot = self._by_id.get(id(tensor), -1)
        return slot if self.tensor_at(slot) is tensor else None

    def tensor_at(self, slot: int) -> Tensor | None:
        reference = self._tensors.get(slot)
        return None if reference is None else reference()

    def share(self, slot: int) -> None:
        if self.owners[slot] == PRIVATE:
            self.owners[slot] = SHARED

    def alive(self) -> dict[int, Tensor]:
        return {slot: tensor for slot in self._tensors if (tensor := self.tensor_at(slot)) is not None}

    def drop_dead(self) -> list[int]:
        dead = [slot for slot in self._tensors if (one := self.tensor_at(slot)) is None or self.find(one) != slot]
        for slot in dead:
            del self._tensors[slot]
        return dead


class Values:
    """Those of one piece, and its graph."""

    def __init__(self, slots: Slots, find_weight: Callable[[Tensor], int | None]) -> None:
        self.graph = fx.Graph()
        self.input_slots: list[int] = []
        self.inputs: list[Tensor] = []
        self.weights: dict[fx.Node, Tensor] = {}
        self._weight_slots: dict[fx.Node, int] = {}
        self._input_nodes: list[fx.Node] = []
        self._slots, self._find_weight = slots, find_weight
        self._by_id: dict[int, Value] = {}
        self._made: list[Value] = []
        self._first: dict[Storage, Value] = {}
        self._preserved: set[Storage] = set()

    def known(self, tensor: Any) -> Value | None:
        value = self._by_id.get(id(tensor))
        return value if value is not None and value.tensor() is tensor else None

    def of(self, tensor: Tensor) -> Value:
        if value := self.known(tensor):
            return value
        if (slot := self._slots.find(tensor)) is not None:
            self._input_nodes.append(add_placeholder(self.graph, INPUT, Spec.of(tensor)))
            self.input_slots.append(slot)
            owner = self._slots.owners[slot]
            self.inputs.append(tensor if owner == INPUT else tensor.data)  # which does not keep it alive
            return self._register(tensor, self._input_nodes[-1], Storage(owner, slot=slot))
        slot = self._find_weight(tensor)
        if slot is None:
            raise Ineligible(f"it uses a tensor of shape {tuple(tensor.shape)} that is neither an input nor a weight")
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Ineligible(f"one of its weights is not a plain tensor ({type(tensor).__name__}, {tensor.layout})")
        node = add_placeholder(self.graph, WEIGHT, Spec.of(tensor))
        self._weight_slots[node], self.weights[node] = slot, tensor
        return self._register(tensor, node, Storage(WEIGHT))

    def node(self, tensor: Tensor) -> fx.Node:
        return self._current(self.of(tensor))

    def _current(self, value: Value) -> fx.Node:
        """Its node, with what has been written through other views of its memory."""
        storage = value.storage
        if storage.is_released:
            raise Ineligible("it reads a fetched weight after its release")
        if missed := [each for each in storage.writes[value.writes :] if each.footprint.may_overlap(value.footprint)]:
            value.node = self._after(missed, value)
        value.writes = len(storage.writes)
        return value.node

    def _after(self, missed: list[Write], value: Value) -> fx.Node:
        first, own = self._first[value.storage], value.footprint
        if missed[-1].footprint.has_the_elements_of(own):
            return self._rearranged(missed[-1], own)
        whole, node = first.footprint, value.node
        if any(each.dtype != whole.dtype for each in (own, *(write.footprint for write in missed))):
            raise Ineligible("it writes to a tensor through one view and reads it through one of another dtype")
        if value is not first:
            place = own.shape, own.strides, own.offset - whole.offset
            return add_call(self.graph, "view_of", spec(node), self._current(first), whole.strides, *place)
        for part, contents in missed:
            where = whole.strides, part.strides, part.offset - whole.offset
            node = add_call(self.graph, "with_view", spec(node), node, *where, contents)
        return node

    def _rearranged(self, write: Write, wanted: Footprint) -> fx.Node:
        """The same elements in another shape or order."""
        order, node = wanted.order, add_permute(self.graph, write.node, write.footprint.order)
        shape = tuple(wanted.shape[axis] for axis in order)
        node = add_call(self.graph, "reshape", spec(node)._replace(shape=shape), node, shape)
        return add_permute(self.graph, node, tuple(map(order.index, range(len(order)))))

    def owner_of(self, tensor: Tensor) -> str | None:
        if value := self.known(tensor):
            return value.storage.owner
        slot = self._slots.find(tensor)
        return WEIGHT if slot is None else self._slots.owners[slot]

    def bind(self, tensor: Tensor, node: fx.Node, storage: Storage | None = None) -> Value:
        self._made.append(self._register(tensor, node, storage or Storage(None)))
        return self._made[-1]

    def _register(self, tensor: Tensor, node: fx.Node, storage: Storage) -> Value:
        value = Value(weakref.ref(tensor), node, storage, Footprint.of(tensor), len(storage.writes))
        self._by_id[id(tensor)] = value
        self._first.setdefault(storage, value)
        return value

    def preserve(self, tensor: Tensor) -> None:
        """Before a write to one of this piece's inputs, which its graph has yet to read."""
        storage = self.of(tensor).storage
        if storage.owner in (INPUT, PRIVATE, SHARED) and storage not in self._preserved:
            self._preserved.add(storage)
            position = self.input_slots.index(storage.slot)
            self.inputs[position] = copy_of(self.inputs[position])

    def prepare_write(self, tensor: Tensor) -> None:
        """So that the write can be a pure op. Private memory becomes this piece's own."""
        self.preserve(tensor)
        if (storage := self.of(tensor).storage).owner == PRIVATE:
            storage.owner = None
            self._made.append(self._first[storage])

    def write(self, value: Value, node: fx.Node) -> None:
        """What it is a slice of gets a new value too. Any other view of its memory does when it is read."""
        writes = len(value.storage.writes)
        value.storage.writes.append(Write(value.footprint, node))
        value.node, value.writes = node, writes + 1
        while value.part_of and value.part_of[0].writes == writes:
            whole, index = value.part_of
            whole.node = add_call(self.graph, "with_item", spec(whole.node), whole.node, index, value.node)
            value, whole.writes = whole, writes + 1

    def hand_over(
        self, results: Sequence[Tensor] | None = None
    ) -> tuple[list[tuple[fx.Node, tuple[int, ...]]], list[Callable[[], Tensor]], Handover]:
        """Gives slots to the call's `results`, or else to all tensors that are alive, and to the inputs' new values.

        Returns the graph's results with their strides, and how to get eager's. Views stay views.
        """
        if results is None:
            alive = [(value, tensor) for value in self._made if (tensor := value.tensor()) is not None]
        else:
            made = set(self._made)
            alive = [(self.of(x), x) for x in results if self.known(x) in made or self._slots.find(x) is None]
        members = collections.Counter(value.storage for value, _ in alive)
        outputs, eagers, views, handover = [], [], list[tuple[Storage, Tensor]](), Handover(self._slots.count)
        for value, tensor in alive:
            storage, first = value.storage, self._first[value.storage]
            if results is not None and storage.owner is None and members[storage] == 1:
                self._slots.add(tensor, PRIVATE)
                outputs.append((self.node(tensor), torch.empty_like(tensor).stride()))
                eagers.append(tensor.detach)
                continue
            if storage.owner == WEIGHT or tensor.dtype != spec(first.node).dtype:
                raise Ineligible("it hands on a weight, or a view of a complex tensor")
            if storage.owner is None and members.pop(storage, 0):
                storage.slot = self._slots.add(first.tensor(), PRIVATE)
                outputs.append((self._current(first), first.footprint.strides))
                eagers.append(functools.partial(tensor.as_strided, *first.footprint[:3]))
            if value is not first:
                views.append((storage, tensor))
        for storage, first in self._first.items():
            if storage.owner == INPUT and storage.writes and (given := first.tensor()) is not None:
                handover.written[storage.slot] = self._slots.add(None, PRIVATE)
                outputs.append((self._current(first), torch.empty_like(given).stride()))
                eagers.append(given.detach)
        for storage, tensor in views:
            offset = int(tensor.storage_offset()) - self._first[storage].footprint.offset
            handover.views.append(SlotView(storage.slot, tuple(tensor.shape), tensor.stride(), offset))
            self._slots.add(tensor, INPUT if storage.owner == INPUT else SHARED)
            self._slots.share(storage.slot)
        handover.dropped = self._slots.drop_dead()
        return outputs, eagers, handover

    def close(self, results: Sequence[tuple[fx.Node, tuple[int, ...]]]) -> list[int]:
        """Ends the graph, with the inputs first and then the weights. Returns those weights' slots."""
        graph = self.graph
        if any(self._by_id[id(weight)].node is not node for node, weight in self.weights.items()):
            raise Ineligible("it converts its weights")
        graph.output(tuple(add_call(graph, "result", spec(node), node, strides) for node, strides in results))
        drop_unused(graph)
        first_call = next(node for node in graph.nodes if node.op != "placeholder")
        weights = [node for node in self._weight_slots if node.users]
        for node in (*self._input_nodes, *self._weight_slots):
            if node.users or node not in self._weight_slots:
                first_call.prepend(node)
            else:
                graph.erase_node(node)
        return [self._weight_slots[node] for node in weights]

    def weight_behind(self, tensor: Any) -> Tensor | None:
        """The weight that this is, or is a converted copy of."""
        known = self.known(tensor)
        if known is None:
            return tensor if isinstance(tensor, Tensor) and self._find_weight(tensor) is not None else None
        node: Any = known.node
        while is_call(node, "cast"):
            node = node.args[0]
        return self.weights.get(node)


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, unless it overlaps itself."""
    if Footprint.of(tensor).overlaps_itself:
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
