"""Stands in for comfy-aimdo and CUDA's streams, so that ComfyUI's own dynamic VRAM and prefetching run on a CPU.

Memory that is evicted or released gets NaNs. Nothing here is asynchronous or pinned.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import math
import types
from unittest.mock import patch

import torch
from comfy import model_management, model_patcher, model_prefetch, ops

DEVICE = torch.device("cpu", 0)  # ComfyUI gives "cpu" itself no dynamic VRAM
POISON = 0xFF


class Card:
    """Of each model, the first `fits` of the layers get pages. With `evicts`, a page goes as soon as it is unpinned."""

    def __init__(self, fits=1.0, evicts=False, logs=True):
        self.fits, self.evicts, self.bars = fits, evicts, []
        self.events = [] if logs else collections.deque(maxlen=0)  # of faults and unpins
        self.on_fault = None

    @property
    def pins(self):
        return sum(page.pins for bar in self.bars for page in bar.pages.values())

    def evict(self):
        for bar in self.bars:
            bar.free_memory(math.inf)


class _Page:
    def __init__(self, size, number):
        self.memory, self.number = torch.full([size], POISON, dtype=torch.uint8), number
        self.pins, self.signature = 0, bytes(8)

    def evict(self):
        if not self.pins:
            self.memory.fill_(POISON)
            self.signature = (int.from_bytes(self.signature, "big") + 1).to_bytes(8, "big")


class _Bar:
    """One model's address range."""

    def __init__(self, card):
        self.card, self.pages, self.end = card, {}, 0
        card.bars.append(self)

    def alloc(self, size):
        self.pages[start := self.end] = _Page(size, len(self.pages))
        self.end += size
        return self, start, size

    def fault(self, start, _size):
        card, page = self.card, self.pages[start]
        card.events.append(("fault", page.number))
        if card.on_fault:
            card.on_fault()
        if page.number >= card.fits * len(self.pages):
            return None
        page.pins += 1
        return page.signature

    def unpin(self, start, _size):
        card, page = self.card, self.pages[start]
        card.events.append(("unpin", page.number))
        page.pins -= 1
        assert page.pins >= 0, "a weight was released twice"
        if card.evicts:
            page.evict()

    def free_memory(self, _size):
        for page in self.pages.values():
            page.evict()
        return 0

    def loaded_size(self):
        return 0

    def prioritize(self):
        pass


class _Stream(contextlib.nullcontext):
    """With its cast buffer, which holds the weights that do not fit until the stream waits for the computation."""

    def __init__(self):
        super().__init__()
        self._buffer, self._used = torch.empty(1 << 30, dtype=torch.uint8), 0  # only touched pages take memory

    def get(self, size, offset):
        self._used = max(self._used, offset + size)
        return self._buffer[offset : offset + size]

    def size(self):
        return len(self._buffer)

    def wait_stream(self, _other):
        if self._used:
            self._buffer[: self._used] = POISON
            self._used = 0


class Patcher(model_patcher.ModelPatcherDynamic):
    def __new__(cls, *_args, **_kwargs):
        return object.__new__(cls)  # ComfyUI's makes a plain patcher for a CPU


def _tensor_at(place, _device):
    return place if isinstance(place, torch.Tensor) else place[0].pages[place[1]].memory


@functools.cache
def _code_for_a_card(function):
    """A tensor's device is never "cpu:0", so the tests for a CPU are taken out of it."""
    source = inspect.getsource(function).replace("comfy.model_management.is_device_cpu(device)", "False")
    module = compile(source.replace(" and s.weight.device != device:", ":"), function.__code__.co_filename, "exec")
    return next(each for each in module.co_consts if isinstance(each, types.CodeType))


@contextlib.contextmanager
def _as_on_a_card(function):
    own, function.__code__ = function.__code__, _code_for_a_card(function)
    try:
        yield
    finally:
        function.__code__ = own


_COMPUTING, _COPYING = _Stream(), itertools.cycle([_Stream(), _Stream()])
_ON_A_CARD = {
    "get_torch_device": lambda: DEVICE,
    "NUM_STREAMS": 2,
    "get_offload_stream": lambda _device: next(_COPYING),
    "get_aimdo_cast_buffer": lambda stream, _device: stream,
    "current_stream": lambda _device: _COMPUTING,
    "ensure_pin_registerable": lambda *_, **__: True,
}


@contextlib.contextmanager
def plugged_in(card):
    with (
        patch.multiple(model_management, **_ON_A_CARD),
        patch("comfy_aimdo.model_vbar.ModelVBAR", lambda *_: _Bar(card)),
        patch("comfy_aimdo.host_buffer.HostBuffer", lambda *_: types.SimpleNamespace(size=0)),
        patch("comfy_aimdo.torch.aimdo_to_tensor", _tensor_at),
        _as_on_a_card(ops.cast_bias_weight),
        _as_on_a_card(model_prefetch.make_prefetch_queue),
    ):
        yield card
