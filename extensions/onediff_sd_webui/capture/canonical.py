"""Turns one torch call into one op with explicit arguments, or refuses it."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..graph import schemas
from ..graph.nodes import Ineligible
from ..graph.ops import LISTED, OPS, Kind, Op, op_for
from .library_ops import is_another_librarys


class OpCall(NamedTuple):
    """One op with its arguments, which still hold tensors where the graph will have nodes."""

    op: Op
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _names(
    """shape size dim ndim ndimension numel nelement dtype device layout is_cuda is_cpu is_meta is_mps is_sparse
    is_nested is_quantized is_floating_point is_complex element_size get_device type result_type __len__
    is_contiguous stride grad requires_grad _has_compatible_shallow_copy_type"""
)
_RESHAPES = _names("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze _unsafe_view")
_CASTS = _names(
    "to type type_as float half bfloat16 double long int bool cpu cuda as_tensor contiguous clone detach alias data"
)
_PERMUTES = _names("permute transpose t T mT movedim swapaxes")
_READS = _names("item tolist __bool__ __int__ __index__")
_FILLS = _names("copy_ fill_ zero_ __setitem__")
_UNFILLED = {torch.empty: "torch.zeros", torch.empty_like: "torch.zeros_like", Tensor.new_empty: "Tensor.new_zeros"}
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "multinomial", "poisson")


def name_of(function: Any) -> str:
    """The name as written in Python: `shape` for the getter of `Tensor.shape`, `slice` for `aten.slice.Tensor`."""
    name: str = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        attribute = getattr(function.__self__, "__name__", "a property")
        return attribute if name == "__get__" else f"{attribute} ="
    return name.partition(".")[0]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """No generator, since Python drops a Ctrl-C that arrives while it closes an unfinished one."""
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, (tuple, list, dict)):
        return itertools.chain.from_iterable(map(tensors_in, value.values() if isinstance(value, dict) else value))
    return iter((value,) if isinstance(value, Tensor) else ())


def reads_metadata(function: Any, result: Any) -> bool:
    """A comparison with a text or with None gives no tensor, and depends on no value."""
    is_a_mismatch = result is NotImplemented or name_of(function) in ("__eq__", "__ne__")
    return not isinstance(result, Tensor) and (is_a_mismatch or name_of(function) in _METADATA)


def only_asks_for_metadata(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    name = name_of(function)
    return name in _METADATA and (name != "type" or len(args) + len(kwargs) == 1)


@functools.lru_cache(maxsize=4096)
def pure_op(function: Any) -> Op | None:
    """The op that does this function's arithmetic, whether or not the function works in place."""
    name = name_of(function)
    if name in _FILLS:
        return OPS["with_item"]
    if name.endswith("_") and not name.endswith("__"):
        op = OPS.find(f"Tensor.{name[:-1]}")
        return op if op and op.kind not in (Kind.LAYOUT, Kind.INDEX) else None
    return OPS[_UNFILLED[function]] if function in _UNFILLED else op_for(function)


@functools.lru_cache(maxsize=4096)
def is_unknown_op(function: Any) -> bool:
    """Whether it makes tensors in a way that no graph can hold."""
    name = name_of(function)
    if is_another_librarys(function) or hasattr(function, "breaks_the_graph"):  # a host's adapter may say so
        return True
    is_spelled_anew = (
        name in _CASTS | _RESHAPES | _PERMUTES | _METADATA | {"expand_as", "real", "imag"} or function in _SIGNATURES
    )
    if is_spelled_anew or name.startswith("__") or pure_op(function):
        return False
    in_python = getattr(function, "__module__", None) in ("torch.functional", "torch.nn.functional")
    return in_python or bool(schemas.returns_tensors(name))


def breaks_the_graph(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Also if whole numbers or truth values, such as a mask's length, reach Python or decide a shape."""
    name = name_of(function)
    if name in _READS and args and isinstance(args[0], Tensor):
        return not (args[0].is_floating_point() or args[0].is_complex())
    if name in ("__getitem__", "__setitem__"):
        return next(_masks_and_bounds(args[1:2]), None) is not None
    if name == "repeat_interleave":  # a tensor of counts decides the length
        return len(args) + len(kwargs.keys() & {"input", "repeats"}) == 1 or len(list(tensors_in((args, kwargs)))) > 1
    return is_unknown_op(function)


def is_random(function: Any) -> bool:
    return name_of(function).startswith(_RANDOM) and name_of(function) != "normalize"


def is_cast(function: Any) -> bool:
    return name_of(function) in _CASTS


def writes_first_argument(function: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(function)
    if name == "dropout":  # refused below unless it does nothing
        return False
    return name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or bool(kwargs.get("inplace"))


def canonical(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> OpCall:
    """The pure call that yields `result`, or for a write, the new value of the first argument."""
    name = name_of(function)
    if kwargs.get("out") is not None:
        raise Ineligible(f"it calls {name} with out=")
    if is_random(function):
        raise Ineligible(f"it draws random numbers ({name})")
    if writes_first_argument(function, kwargs):
        call = _without_write(function, name, args, kwargs)
    elif next(tensors_in(result), None) is None:
        raise Ineligible(f"it reads a tensor's value into Python or changes the tensor ({name})")
    else:
        call = _pure(function, name, args, kwargs, result)
    _refuse_shapes_from_values(call, name)
    return call


def _call(op: str, *args: Any) -> OpCall:
    return OpCall(OPS[op], args, {})


def _without_write(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> OpCall:
    if name == "__setitem__":
        return _call("with_item", *args)
    if name in ("copy_", "fill_", "zero_") and len(args) == (1 if name == "zero_" else 2):
        return _call("with_item", args[0], ..., 0 if name == "zero_" else args[1])
    if "inplace" in kwargs:
        return _pure(function, name, args, {**kwargs, "inplace": False}, args[0])
    op = pure_op(function)
    if op is None or name in _FILLS:
        raise Ineligible(f"it calls {name}, which graphs do not support")
    return OpCall(op, args, kwargs)


def _pure(function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> OpCall:
    if function in _SIGNATURES:
        try:
            return _SIGNATURES[function](*args, **kwargs)
        except TypeError:
            raise Ineligible(f"it calls {name} with arguments that graphs do not support") from None
    if function in LISTED:
        if name == "batch_norm" and (function is not functional.batch_norm or kwargs.get("training", True)):
            raise Ineligible("it updates batch statistics; call eval() first")
        if name == "embedding" and kwargs.get("max_norm") is not None:
            raise Ineligible("it writes to an embedding table (max_norm)")
        return OpCall(LISTED[function], args, kwargs)
    if function is torch.as_tensor and next(tensors_in((args, kwargs)), None) is None:
        return OpCall(OPS["torch.tensor"], args[:1], {"dtype": result.dtype, "device": result.device})

    if args and isinstance(args[0], Tensor) and _is_torchs_own(function):
        x, others = args[0], (args[1:], kwargs)
        if name in _CASTS:
            return _call("cast", x, result.dtype, result.device)
        if function is torch.ops.aten.index.Tensor:  # how torch 2.1 shows some indexing
            return _call("Tensor.__getitem__", x, tuple(slice(None) if each is None else each for each in args[1]))
        if name in ("min", "max") and len(args) == 2 and isinstance(args[1], Tensor):
            return _call(f"torch.{name}imum", *args)
        if name in ("view_as", "reshape_as"):
            return _call("reshape", x, tuple(result.shape))
        if name == "expand_as":
            return _call("Tensor.expand", x, tuple(result.shape))
        if next(tensors_in(others), None) is None:
            # `view` would fail once a pass has changed the layout, and `reshape` never does.
            if name in _RESHAPES and result.dtype == x.dtype:
                return _call("reshape", x, tuple(result.shape))
            if name in _PERMUTES:
                return _call("permute", x, _permutation(function, x.dim(), *others))
            if name in ("real", "imag"):
                return _call(f"torch.{name}", x)
    if op := pure_op(function):
        return OpCall(op, args, kwargs)
    raise Ineligible(f"it calls {name}, which graphs do not support")


def _is_torchs_own(function: Any) -> bool:
    if hasattr(function, "_schema"):
        return not is_another_librarys(function)
    name = name_of(function)
    return function.__name__ == "__get__" or function in (getattr(Tensor, name, None), getattr(torch, name, None))


def _permutation(function: Any, rank: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, ...]:
    """Find the order of axes by applying the call to a tensor whose axis `i` has length `i`."""
    return tuple(function(torch.empty(tuple(range(rank))), *args, **kwargs).shape)


def _refuse_shapes_from_values(call: OpCall, name: str) -> None:
    kind = call.op.kind
    rest = (call.args[1:], call.kwargs)
    if kind is Kind.FACTORY:
        suspects = list(tensors_in((call.args, call.kwargs)))
    elif kind in (Kind.UNARY, Kind.LAYOUT):
        suspects = list(tensors_in(rest))
    elif kind is Kind.INDEX:
        suspects = list(_masks_and_bounds(call.args[1:2] if call.op.name == "with_item" else rest))
    elif kind is Kind.POINTWISE:
        suspects = []
    else:
        suspects = [tensor for tensor in tensors_in(rest) if tensor.dim() == 0 and not tensor.is_floating_point()]
    is_alone = len(call.args) + len(call.kwargs.keys() - {"output_size"}) == 1
    if suspects or (name in ("where", "repeat_interleave") and is_alone):
        raise Ineligible(f"a shape or position depends on a tensor's value ({name})")


def _masks_and_bounds(index: Any) -> Iterator[Tensor]:
    if isinstance(index, slice):
        yield from tensors_in(index)
    elif isinstance(index, Tensor):
        if index.dtype in (torch.bool, torch.uint8) or index.dim() == 0:
            yield index
    elif isinstance(index, (tuple, list, dict)):
        for item in index.values() if isinstance(index, dict) else index:
            yield from _masks_and_bounds(item)


def _pair(value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple(value) * (2 if len(value) == 1 else 1)
    return value if isinstance(value, str) else (value, value)


def _linear(input: Tensor, weight: Tensor, bias: Any = None) -> OpCall:
    return _call("linear", input, weight, bias)


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> OpCall:
    return _call("conv2d", input, weight, bias, _pair(stride), _pair(padding), _pair(dilation), groups)


def _group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> OpCall:
    return _call("group_norm", input, num_groups, weight, bias, eps)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> OpCall:
    return _call("layer_norm", input, normalized_shape, weight, bias, eps)


def _silu(input: Tensor, inplace: bool = False) -> OpCall:
    return _call("silu", input)


def _gelu(input: Tensor, approximate: str = "none") -> OpCall:
    return _call("gelu", input, approximate)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> OpCall:
    if training and p > 0:
        raise Ineligible("it draws random numbers (dropout); call eval() first")
    return _call("cast", input, input.dtype, input.device)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> OpCall:
    if dropout_p > 0:
        raise Ineligible("it draws random numbers (attention dropout); call eval() first")
    if enable_gqa and key.shape[-3] != query.shape[-3]:
        return _call("grouped_attention", query, key, value, attn_mask, is_causal, scale)
    return _call("attention", query, key, value, attn_mask, is_causal, scale)


def _as_complex(input: Tensor) -> OpCall:
    return _call("as_complex", input)


def _pad_sequence(sequences: Any, *how: Any) -> OpCall:
    return _call("pad_sequence", list(sequences), *how)


# Parameter names are torch's own, since callers may pass any of them by keyword.
_SIGNATURES: dict[Any, Callable[..., OpCall]] = {
    functional.linear: _linear,
    torch.conv2d: _conv2d,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
    functional.silu: _silu,
    functional.gelu: _gelu,
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
    torch.view_as_complex: _as_complex,
    torch._C._nn.pad_sequence: _pad_sequence,
}
