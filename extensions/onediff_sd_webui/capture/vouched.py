"""Layers whose weights are packed or kept elsewhere, and the calls of the host's by which a graph reaches them.

Passes never merge, move up or drop such a call, and a fetched weight is released even after an error or a Cancel.
Weights on the CPU with inputs on a GPU need the host's word, since a graph would upload them all at once.
"""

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
ON_BYTES = "on bytes"  # in the meta of a node that calls an Int8Layer: that, and the position of its `multiply`
_OVERRIDES = ("__torch_function__", "__torch_dispatch__", "detach")
_CHANGED_FORM = "one of its layers gave another kind of result than before"


class Way(enum.Enum):
    """How a graph holds a layer that the host vouches for."""

    CAST = enum.auto()  # its class's `forward` is recorded, on weights that the graph casts
    FETCH = enum.auto()  # likewise, on weights that the host fetches before it and releases after it
    LEND = enum.auto()  # its own code is recorded, and the calls of `Host.layer_functions` in that are nodes
    CALL = enum.auto()  # one node calls the whole layer
    LORA = enum.auto()  # peft's: the base layer on a merged weight where possible, or else as CALL
    AROUND = enum.auto()  # the host fetches the weights of a whole group of layers, so the graphs must lie inside it


class Duty(enum.Enum):
    """What one of the host's functions does for a layer. It changes nothing but the host's bookkeeping."""

    FETCH = enum.auto()  # (layer, ...) gives (weight, bias), and a receipt after them if they must be released
    RELEASE = enum.auto()  # (layer, weight, bias, receipt)
    HOLD = enum.auto()  # (weight, bias, receipt) gives a context manager, which releases them at its end
    CALL = enum.auto()  # (layer, ...) computes with the layer's weights, and need not call it


class Int8Layer(NamedTuple):
    """A linear layer whose weight is stored in int8, so that it can also take tokens that are rounded already."""

    group: int  # how many values a regular Hadamard matrix turns before they are rounded; 1 for no rotation
    has_bias: bool
    multiply: Callable[..., Any]  # (layer, group, dtype, tokens) gives the sums, the outputs' scales, and any bias
    hosts_linear: Callable[..., Any]  # (x, weight, scales, group), on the host's own kernel


class Vouched(NamedTuple):
    """The host's word that a layer's own code, with its wrappers, changes nothing but the host's bookkeeping."""

    way: Way
    dtype: torch.dtype | None = None  # for CAST; None leaves the weights as they are
    device: torch.device | None = None  # on which it computes; its wrappers move the arguments there
    fetch: Callable[[Any], tuple[Tensor, ...]] | None = None  # given the layer: its weights, as `weights_of` lists them
    release: Callable[[Any], object] | None = None
    forward: Callable[..., Any] | None = None  # what to record in place of its class's
    moving: tuple[str, ...] | None = None  # the weights that no graph may take as inputs; None stands for all
    unread: frozenset[str] = frozenset()  # the attributes that only its fetch reads
    rounds_input: bool = False  # to 8 bits or fewer, for its matmul
    unpacks: bool = False  # whether its code multiplies by a quantised weight as by the result of `dequantize`
    int8: Int8Layer | None = None  # for CALL

    @property
    def moves_weights(self) -> bool:
        return self.way in (Way.FETCH, Way.LEND, Way.CALL)

    def moves(self, weight: str) -> bool:
        return self.moves_weights and (self.moving is None or weight in self.moving)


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
        if list(map(Tensor.stride, arguments)) != self._strides:
            arguments = tuple(map(_laid_out, arguments, self._strides))
        is_plain = not self._ambient.autocast
        result = self._function(*arguments) if is_plain else self._ambient.call(self._function, arguments, {})
        return self.checked(result)

    def checked(self, result: Any) -> Any:
        """The first result sets the form for all others."""
        parts = result if type(result) is tuple else (result,)
        form = [type(each) is Tensor and (each.shape, each.dtype, each.device, each.stride()) for each in parts]
        if form == self._form or self._form is None:
            self._form = form
            return result
        if [each and each[:3] for each in form] != [each[:3] for each in self._form]:
            raise ChangedForm(_CHANGED_FORM)
        parts = tuple(_laid_out(each, wanted[3]) for each, wanted in zip(parts, self._form, strict=True))
        return parts if type(result) is tuple else parts[0]


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides or 0 in strides:
        return tensor
    if all(
        side == 1 or own == wanted for side, own, wanted in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor.as_strided(tensor.shape, strides)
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


class FunctionLoan:
    """A layer's weight and bias, which the host's functions fetch and release. It runs for each layer of each step."""

    __slots__ = ("_bias", "_fetch", "_hold", "_layer", "_out", "_release", "_unpacks", "_weight")

    def __init__(self, layer: nn.Module, fetch: Callable[[], Any], release: Any, hold: Any, unpacks: bool) -> None:
        """`release` and `hold` are the host's functions with those duties, or None."""
        self._layer, self._fetch, self._release, self._hold, self._unpacks = layer, fetch, release, hold, unpacks
        self._out: Any = None
        self._weight: Any = None  # these two are the recorded forms
        self._bias: Any = None

    def expect(self, fetched: tuple[Any, ...]) -> tuple[Tensor, ...]:
        """Takes the recording's own fetch as the pattern, and returns what the node would have made of it."""
        weight, bias = map(self._plain, fetched[:2])
        self._weight, self._bias = _form_of(weight), _form_of(bias)
        return tuple(each for each in (weight, bias) if each is not None)

    def rehearse(self) -> None:
        self._borrow()
        self.release()

    def fetch(self) -> tuple[Tensor, ...]:
        fetched = self._borrow()
        weight, bias = fetched[0], fetched[1]
        if type(weight) is not Tensor or (weight.shape, weight.dtype, weight.stride()) != self._weight:
            weight = self._conformed(weight, self._weight)
        if bias is None and self._bias is None:
            return (weight,)
        if type(bias) is not Tensor or (bias.shape, bias.dtype, bias.stride()) != self._bias:
            bias = self._conformed(bias, self._bias)
        return (bias,) if weight is None else (weight, bias)

    def release(self) -> None:
        out, self._out = self._out, None
        if type(out) is tuple:
            self._release(self._layer, *out)
        elif out is not None:
            out.__exit__(None, None, None)

    def _borrow(self) -> Any:
        fetched = self._fetch()
        if len(fetched) > 2 and self._hold is None:
            self._out = fetched
        elif len(fetched) > 2:
            (holder := self._hold(*fetched)).__enter__()
            self._out = holder
        return fetched

    def _plain(self, weight: Tensor | None) -> Tensor | None:
        if weight is None:
            return None
        if type(weight) in (Tensor, nn.Parameter) or _only_carries_attributes(weight):
            return weight.detach()
        if not self._unpacks:
            raise ChangedForm(f"the host gave it a weight that is not a plain tensor ({type(weight).__name__})")
        return weight.dequantize()

    def _conformed(self, weight: Any, wanted: Any) -> Any:
        weight = self._plain(weight)
        if (form := _form_of(weight)) == wanted:
            return weight
        if not (form and wanted) or form[:2] != wanted[:2]:
            raise ChangedForm(_CHANGED_FORM)
        return _laid_out(weight, wanted[2])


def _only_carries_attributes(weight: Tensor) -> bool:
    """A subclass of Parameter, which torch computes with as it does with a plain tensor."""
    kind = type(weight)
    inherits = all(getattr(kind, name) == getattr(nn.Parameter, name) for name in _OVERRIDES)
    return issubclass(kind, nn.Parameter) and inherits and weight.is_floating_point()


def _form_of(weight: Tensor | None) -> Any:
    return None if weight is None else (weight.shape, weight.dtype, weight.stride())
