"""Layers whose weights are packed or kept elsewhere, and the calls of the host's by which a graph reaches them."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.ambient import Ambient
from ..graph.nodes import Unsettled
from .forwards import is_own_forward

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
TENSOR_TABLES = ("_parameters", "_buffers")
PACKED = "it unpacks or fetches its weight on each call"


class Way(enum.Enum):
    """How a graph holds a layer that the host vouches for."""

    CAST = enum.auto()  # its class's `forward` is recorded, on weights that the graph casts
    FETCH = enum.auto()  # likewise, on weights that the host fetches before it and releases after it
    CALL = enum.auto()  # one node calls the whole layer
    LORA = enum.auto()  # peft's: the base layer on a merged weight where possible, or else as CALL
    AROUND = enum.auto()  # the host fetches the weights of a whole group of layers, so the graphs must lie inside it


class Vouched(NamedTuple):
    """The host's word that a layer's own code, with its wrappers, changes nothing but the host's bookkeeping."""

    way: Way
    dtype: torch.dtype | None = None  # for CAST; None leaves the weights as they are
    device: torch.device | None = None  # to which the wrappers move the arguments
    fetch: Callable[[Any], tuple[Tensor, ...]] | None = None  # given the layer: its weights, as `weights_of` lists them
    release: Callable[[Any], object] | None = None
    forward: Callable[..., Any] | None = None  # what to record in place of its class's

    @property
    def moves_weights(self) -> bool:
        return self.way in (Way.FETCH, Way.CALL)


def weights_of(layer: nn.Module) -> dict[str, Tensor]:
    """Its own, without those of its children."""
    return {name: each for table in TENSOR_TABLES for name, each in vars(layer)[table].items() if each is not None}


def is_quantised(layer: nn.Module) -> bool:
    """Whether it is a single layer with a weight of a subclass, which only its own code can multiply by."""
    weights = layer._parameters.values()
    return not layer._modules and any(type(each) not in (nn.Parameter, Tensor, type(None)) for each in weights)


def has_own_forward(layer: nn.Module) -> bool:
    return "forward" not in vars(layer) or is_own_forward(layer, layer.forward)


class ChangedForm(Unsettled):
    """A call of the host's gave another kind of result than when it was recorded."""


class HostCall:
    """What a `host_call` node runs. It meets the autocast and strides of its recording. Its result is checked."""

    def __init__(self, function: Callable[..., Any], arguments: list[Tensor]) -> None:
        self._function, self._ambient = function, Ambient.now()
        self._strides = [each.stride() for each in arguments]
        self._form: list[Any] | None = None

    def __call__(self, *arguments: Tensor) -> Any:
        if arguments:
            arguments = tuple(map(_laid_out, arguments, self._strides))
        is_plain = not self._ambient.autocast
        result = self._function(*arguments) if is_plain else self._ambient.call(self._function, arguments, {})
        parts = result if type(result) is tuple else (result,)
        form = [type(each) is Tensor and (each.shape, each.dtype, each.device, each.stride()) for each in parts]
        if form == self._form or self._form is None:
            self._form = form
            return result
        if [each and each[:3] for each in form] != [each[:3] for each in self._form]:
            raise ChangedForm("one of its layers gave another kind of result than before")
        parts = tuple(_laid_out(each, wanted[3]) for each, wanted in zip(parts, self._form, strict=True))
        return parts if type(result) is tuple else parts[0]


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides or 0 in strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class Loan:
    """A layer's weights, from their fetch to their release."""

    def __init__(self, layer: nn.Module, vouched: Vouched) -> None:
        self._layer, self._vouched, self._is_out = layer, vouched, False

    def fetch(self) -> tuple[Tensor, ...]:
        weights = self._vouched.fetch(self._layer)  # type: ignore[misc]
        self._is_out = True
        return weights

    def release(self) -> None:
        if self._is_out:
            self._is_out = False
            self._vouched.release(self._layer)  # type: ignore[misc]
