"""Which elements of its memory a tensor covers, so that a write reaches exactly the views that can see it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

Axes = list[tuple[int, int]]  # each a stride and a length


class Footprint(NamedTuple):
    """A tensor's place in its storage, counted in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Footprint:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes, from the outermost in memory to the innermost."""
        return tuple(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))

    @property
    def overlaps_itself(self) -> bool:
        """As an expanded tensor does."""
        axes = self._axes()
        return any(stride < _extent(axes[:position]) for position, (stride, _) in enumerate(axes))

    def has_the_elements_of(self, other: Footprint) -> bool:
        is_alike = (self.offset, self.dtype, self._axes()) == (other.offset, other.dtype, other._axes())
        return is_alike and not self.overlaps_itself

    def may_overlap(self, other: Footprint, shift: int = 0) -> bool:
        """False only if that is certain. The other's storage begins `shift` bytes after this one's."""
        if 0 in self.shape or 0 in other.shape:
            return False
        own, others = self._axes(), other._axes()
        distance = shift + other.offset * other.dtype.itemsize - self.offset * self.dtype.itemsize
        if distance >= _extent(own) or -distance >= _extent(others):
            return False
        # Interleaved views, such as Q and K of one projection, take different parts of each period.
        for period in {stride for stride, _ in (*own, *others) if stride}:
            mine, theirs = (_extent([axis for axis in axes if axis[0] % period]) for axes in (own, others))
            if mine <= distance % period <= period - theirs:
                return False
        return True

    def _axes(self) -> Axes:
        """In bytes, the innermost first, with neighbours joined where no gap lies between them."""
        size = self.dtype.itemsize
        axes = [(1, size)]
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if stride * size == axes[-1][0] * axes[-1][1]:
                axes[-1] = axes[-1][0], axes[-1][1] * length
            elif length != 1:
                axes.append((stride * size, length))
        return axes


def _extent(axes: Axes) -> int:
    return 1 + sum(stride * (length - 1) for stride, length in axes)


def lies_apart(tensor: Tensor, everything: list[Tensor]) -> bool:
    """Whether a write to it changes no other of these, among which it stands once."""
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    near = [each for each in everything if 0 <= each.data_ptr() - start < size]
    if len(near) < 2:
        return True
    own = Footprint.of(tensor)
    return sum(own.may_overlap(Footprint.of(x), x.untyped_storage().data_ptr() - start) for x in near) < 2
