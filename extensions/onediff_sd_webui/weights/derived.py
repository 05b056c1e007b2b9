"""Owns the values that passes derive from weights, or from weights and a prompt: fresh, and within a budget.

A stale value is refreshed in place, so CUDA graphs stay valid. One that exceeds its budget is computed on each call.
"""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.ops import Op
from ..kernels.scratch import release_scratch
from ..passes.projections import SHARE_ON_A_GPU
from . import equality
from .digests import digest_of, state_of
from .equality import Pairs, are_equal

# Shares of the model's size. On a GPU, weights and prompts together stay under a tenth.
SHARE_ON_A_CPU, SHARE_FOR_PROMPTS = 0.3, 0.024
SMALLEST_BUDGET = 512 << 20  # on a CPU


class Wanted(NamedTuple):
    op: Op
    inputs: Mapping[int, Tensor]  # the text, by its position among the graph's inputs; or none
    weights: Sequence[Tensor]
    bytes: int

    @property
    def key(self) -> Hashable:
        """Two inputs that are equal in one call may differ in the next, so each has a value of its own."""
        inputs = ((position, each.shape, each.dtype) for position, each in self.inputs.items())
        return self.op, *map(id, self.weights), *inputs


class _LatestText:
    """A step gives each of its blocks the same text. On a GPU only the first compares it, which waits for all work."""

    def __init__(self) -> None:
        self._known: tuple[weakref.ref[Tensor], Hashable, Tensor] | None = None

    @staticmethod
    def can_follow(text: Tensor, version: Hashable) -> bool:
        return version is not None and not text.is_inference()

    def note(self, text: Tensor, version: Hashable, copy: Tensor) -> Tensor:
        if self.can_follow(text, version) and not equality.reads_are_free(text):
            self._known = weakref.ref(text), (version, state_of(text)), copy
        return copy

    def copy_of(self, text: Tensor, version: Hashable) -> Tensor | None:
        is_known = self._known and self._known[0]() is text and self._known[1] == (version, state_of(text))
        return self._known[2] if self._known and is_known else None


class _Entry:
    def __init__(self, wanted: Wanted, value: Tensor, version: Hashable, inputs: list[Tensor]) -> None:
        self.value = value
        self.inputs = inputs  # copies
        self.sources = [weakref.ref(weight) for weight in wanted.weights]
        self.states = [state_of(weight) for weight in wanted.weights]
        self.digest = digest_of(wanted.weights)
        self.checked_at = version

    @property
    def is_current(self) -> bool:
        return [state_of(source()) for source in self.sources] == self.states

    def is_of_another(self, wanted: Wanted, version: Hashable, text: _LatestText) -> bool:
        """Whether that is known without a comparison: a step's blocks share one copy of an equal text."""
        copies = (text.copy_of(given, version) for given in wanted.inputs.values())
        return any(copy is not None and copy is not kept for copy, kept in zip(copies, self.inputs, strict=True))

    def comes_from(self, ids: set[int]) -> bool:
        return any(id(source()) in ids for source in self.sources)

    def doubts(self, wanted: Wanted, version: Hashable, text: _LatestText) -> Pairs:
        """A write through `.data`, or to an inference tensor, shows in nothing but the values."""
        vouched_for = version is not None and version == self.checked_at
        pairs = zip(wanted.inputs.values(), self.inputs, strict=True)
        inputs = [(given, kept) for given, kept in pairs if text.copy_of(given, version) is None]
        return inputs if vouched_for else [*inputs, (digest_of(wanted.weights), self.digest)]


class DerivedWeights:
    def __init__(self) -> None:
        self.model_bytes = 0
        self.lock = threading.RLock()  # values are refreshed in place, so whoever reads them holds it
        self._entries: dict[Hashable, _Entry] = {}  # the least recently used first
        self._ids_in_use: dict[str, dict[int, int]] = {}  # by region and slot
        self._stream: Any = None
        self._text = _LatestText()

    @property
    def bytes_held(self) -> int:
        return sum(entry.value.nbytes for entry in list(self._entries.values()))

    @property
    def holds_any(self) -> bool:
        return bool(self._entries)

    def fit_to(self, weights: Sequence[Tensor]) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self.model_bytes = sum(weight.nbytes for weight in weights)

    def budget_for_prompts(self, on_cpu: bool) -> float:
        return max(SHARE_FOR_PROMPTS * self.model_bytes, SMALLEST_BUDGET / 16 if on_cpu else 0)

    def drop_replaced(self, region: str, ids: dict[int, int]) -> None:
        """A replaced weight may live on, as Forge's backup or beneath a merged LoRA, and would hold its values."""
        with self.lock:
            before = self._ids_in_use.setdefault(region, ids)
            if not ids.items() <= before.items():
                replaced = {before.get(slot, 0) for slot in ids}.difference(ids.values())
                before.update(ids)
                self._entries = {key: each for key, each in self._entries.items() if not each.comes_from(replaced)}

    def fetch(
        self, wanted: Sequence[Wanted], version: Hashable, question: Pairs, is_part: bool = False
    ) -> tuple[list[Tensor | None], bool]:
        """Each value, or None where it does not fit and its kernel must do without.

        It also answers the caller's own `question` of equality, so that a GPU is read only once. `is_part`: a step
        asks many times, so it does without the values whose check would cost a read each time.
        """
        with self.lock:
            if wanted and wanted[0].weights[0].is_cuda:
                self._follow_the_last_stream(wanted[0].weights[0].device)
            keys = [each.key for each in wanted]
            by_key = {
                key: each for key, each in zip(keys, wanted, strict=True) if not (is_part and _reads(each, version))
            }
            known = {key: entry for key in by_key if (entry := self._entries.get(key)) and entry.is_current}
            known = {
                key: each for key, each in known.items() if not each.is_of_another(by_key[key], version, self._text)
            }
            answer, *fresh = are_equal(
                [question, *(entry.doubts(by_key[key], version, self._text) for key, entry in known.items())]
            )
            for (key, entry), is_fresh in zip(known.items(), fresh, strict=True):
                if is_fresh:
                    entry.checked_at, self._entries[key] = version, self._entries.pop(key)
                    for given, kept in zip(by_key.pop(key).inputs.values(), entry.inputs, strict=True):
                        self._text.note(given, version, kept)
            if by_key:
                self._entries = {key: each for key, each in self._entries.items() if key in by_key or each.is_current}
                for key, each in by_key.items():
                    self._derive(key, each, version)
            fresh_keys = (known.keys() | by_key.keys()) & self._entries.keys()
            return [self._entries[key].value if key in fresh_keys else None for key in keys], answer

    def release(self) -> None:
        with self.lock:
            self._entries, self._text = {}, _LatestText()
        release_scratch()

    def _derive(self, key: Hashable, wanted: Wanted, version: Hashable) -> None:
        stale = self._entries.pop(key, None)
        if self._make_room(wanted):
            value = wanted.op(*wanted.inputs.values(), *wanted.weights)
            if stale is not None and isinstance(value, Tensor) and _layout(stale.value) == _layout(value):
                with torch.inference_mode():  # which may write to a tensor from either mode
                    stale.value.copy_(value)  # a CUDA graph holds its address
                value = stale.value
            self._entries[key] = _Entry(
                wanted, value, version, [self._copy(each, version) for each in wanted.inputs.values()]
            )

    def _copy(self, text: Tensor, version: Hashable) -> Tensor:
        known = self._text.copy_of(text, version)
        return self._text.note(text, version, text.clone()) if known is None else known

    def _make_room(self, wanted: Wanted) -> bool:
        on_cpu, model = wanted.weights[0].is_cpu, self.model_bytes
        held = {
            key: each.value.nbytes for key, each in self._entries.items() if bool(each.inputs) == bool(wanted.inputs)
        }
        if not wanted.inputs:
            budget = max(SMALLEST_BUDGET, SHARE_ON_A_CPU * model) if on_cpu else SHARE_ON_A_GPU * model
            return sum(held.values()) + wanted.bytes <= budget
        budget = self.budget_for_prompts(on_cpu)
        if 2 * wanted.bytes > budget:  # cond and uncond may take turns, and must not evict each other
            return False
        for key in list(held):
            if sum(held.values()) + wanted.bytes > budget:
                del held[key], self._entries[key]
        return True

    def _follow_the_last_stream(self, device: torch.device) -> None:
        """Its work may still be reading a value that this call will overwrite."""
        stream = torch.cuda.current_stream(device)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream


def _reads(wanted: Wanted, version: Hashable) -> bool:
    texts = wanted.inputs.values()
    if version is None and not equality.reads_are_free(wanted.weights[0]):
        return True
    return not all(equality.reads_are_free(each) or _LatestText.can_follow(each, version) for each in texts)


def _layout(value: Tensor) -> tuple[Any, ...]:
    return value.shape, value.stride(), value.dtype, value.device
