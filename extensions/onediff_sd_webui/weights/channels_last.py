"""Turns the host's convolution weights channels-last while graphs run, and back afterwards.

Tensor cores want that layout, and a second copy would take a third of the model's size. So each weight is reordered
within its own memory, which also keeps the address that a CUDA graph holds.
They are put back before the model's own code, a LoRA's activation or the VAE runs, and when the job ends or fails.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor


class ChannelsLastWeights:
    """Knows which weights are turned at present."""

    def __init__(self) -> None:
        self._turned: list[tuple[str, weakref.ref[Tensor]]] = []  # with the region that asked
        self._lock = threading.Lock()

    def turn(self, region: str, weights: Iterable[Tensor]) -> None:
        with self._lock:
            for weight in weights:
                if not weight.is_contiguous(memory_format=torch.channels_last) and _may_be_turned(weight):
                    self._turned.append((region, weakref.ref(weight)))
                    _reorder(weight, torch.channels_last)

    def restore(self, region: str | None = None) -> None:
        """Those of one region, or all. One for which memory runs out is still right, and waits for the next time."""
        with self._lock:
            for entry in [each for each in self._turned if region in (None, each[0])]:
                with contextlib.suppress(torch.cuda.OutOfMemoryError):
                    if (weight := entry[1]()) is not None and not weight.is_contiguous():
                        _reorder(weight, torch.contiguous_format)
                    self._turned = [each for each in self._turned if each is not entry]


def _may_be_turned(weight: Tensor) -> bool:
    return weight.is_contiguous() and _is_alone(weight)


def _is_alone(weight: Tensor) -> bool:
    """Another view of its memory, such as one in a state dict, would read the reordered values in the old order."""
    storage, users_of = weight.untyped_storage(), getattr(torch._C, "_storage_Use_Count", None)  # not in every build
    return users_of is not None and bool(users_of(storage._cdata) <= 2)  # the weight and `storage`


def _reorder(weight: Tensor, layout: torch.memory_format) -> None:
    """The weight holds the right values after each statement, so an interruption can cost nothing."""
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        stays, home = _is_alone(weight), weight.data
        weight.data = copy = home.contiguous(memory_format=layout)
        if stays:
            weight.data = home.as_strided(copy.shape, copy.stride()).copy_(copy)
