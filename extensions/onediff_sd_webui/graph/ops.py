"""The ops that a graph may call. All but the host's are pure, and no result's shape depends on a tensor's value."""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import schemas


class Kind(enum.Enum):
    POINTWISE = enum.auto()  # any argument may be a tensor, and mixed dtypes promote
    PRODUCT = enum.auto()  # autocast runs it in the low precision
    COMPUTE = enum.auto()  # takes several tensors; autocast may run it in fp32
    UNARY = enum.auto()  # only the first argument may be a tensor; autocast may run it in fp32
    LAYOUT = enum.auto()  # only the first argument may be a tensor; autocast leaves it alone
    INDEX = enum.auto()  # takes integer tensors as positions
    FACTORY = enum.auto()  # takes no tensor
    DERIVED = enum.auto()  # takes only weights, after any inputs; the runtime may keep the result between calls
    HOST = enum.auto()  # calls the host, and is not pure: it runs once for each call, in its order


Sides = tuple[int, ...]
SMALLEST_POOLED = 1 << 20  # bytes; the CPU's kernels take results of this size from a pool
_ALLOCATING = ("add", "mul", "cat", "concat", "clip", "linear", "attention", "gelu", "silu", "layer_norm")


class Op:
    def __init__(self, name: str, function: Callable[..., Any], kind: Kind, *, allocates: bool = False) -> None:
        self.name = name
        self.function = function
        self.kind = kind
        self.__name__ = name.rpartition(".")[2].strip("_")
        self.allocates = allocates or self.__name__ in _ALLOCATING  # its result is never a view or an argument

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return self.name


_OWNERS = {"torch": torch, "Tensor": Tensor, "F": functional, "fft": torch.fft, "special": torch.special}


def _pure(function: Any) -> Any:
    """So that a file cannot ask for `inplace` by its position."""
    has_flag = "inplace" in getattr(getattr(function, "__code__", None), "co_varnames", ())
    return functools.partial(function, inplace=False) if has_flag else function


class _Table(dict[str, Op]):
    def __missing__(self, name: str) -> Op:
        """torch's `core` and `pointwise` ops enter when they are first asked for."""
        prefix, _, short = name.partition(".")
        in_aten = f"{prefix}_{short}" if prefix in ("fft", "special") else short
        tags = schemas.pure_tags(in_aten) if prefix in _OWNERS else ()
        if not tags or not callable(function := getattr(_OWNERS[prefix], short, None)):
            raise KeyError(name)
        several = Kind.COMPUTE if schemas.takes_several_tensors(in_aten) else Kind.UNARY
        return self.setdefault(name, Op(name, _pure(function), Kind.POINTWISE if "pointwise" in tags else several))

    def find(self, name: str) -> Op | None:
        try:
            return self[name]
        except KeyError:
            return None


OPS = _Table()
LISTED: dict[Callable[..., Any], Op] = {}


@functools.lru_cache(maxsize=4096)
def op_for(function: Any) -> Op | None:
    """For one of torch's functions."""
    if function in LISTED:
        return LISTED[function]
    name = getattr(function, "__name__", "").removeprefix("special_")
    prefix = next((prefix for prefix, owner in _OWNERS.items() if getattr(owner, name, None) is function), None)
    return OPS.find(f"{prefix}.{name}")


def define(kind: Kind, *, allocates: bool = False) -> Callable[[Callable[..., Any]], Op]:
    """Add one of this package's own functions to the table, under its name."""

    def add(function: Callable[..., Any]) -> Op:
        OPS[function.__name__] = op = Op(function.__name__, function, kind, allocates=allocates)
        return op

    return add


# Those that torch 2.1 does not tag, or whose kind its schemas do not show.
_TORCH_OPS = {
    Kind.POINTWISE: """floor_divide relu6 leaky_relu elu mish hardswish clip __eq__ __and__ __or__ __invert__ __rsub__
        __rdiv__ __floordiv__ __rfloordiv__""",
    Kind.PRODUCT: """matmul __matmul__ mm bmm addmm baddbmm einsum conv1d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d""",
    Kind.COMPUTE: "cat concat stack outer pow __pow__ __rpow__ batch_norm rms_norm polar meshgrid",
    Kind.UNARY: """exp log log1p rsqrt reciprocal softplus softmax log_softmax sum mean var std amax amin cumsum
        normalize interpolate pad avg_pool1d avg_pool2d avg_pool3d max_pool2d adaptive_avg_pool2d fft ifft fft2
        ifft2 fftn ifftn rfft irfft rfft2 irfft2 rfftn irfftn""",
    Kind.LAYOUT: """chunk split unbind narrow select expand broadcast_to repeat tile repeat_interleave flip roll tril
        triu pixel_shuffle pixel_unshuffle zeros_like ones_like full_like new_zeros new_ones new_full argmax
        tensor_split fftshift ifftshift real imag view_as_real""",
    Kind.INDEX: "__getitem__ index_select gather embedding",
    Kind.FACTORY: "tensor scalar_tensor arange linspace zeros ones full eye",
}


def _add_torch_ops() -> None:
    # Names such as `repeat_interleave` are safe only because `Kind` limits where a tensor may stand.
    for kind, names in _TORCH_OPS.items():
        for name in names.split():
            for prefix, owner in _OWNERS.items():
                function = getattr(owner, name, None)
                if not callable(function) or (name.startswith("__") and owner is not Tensor):
                    continue
                OPS[f"{prefix}.{name}"] = op = Op(f"{prefix}.{name}", _pure(function), kind)
                LISTED.setdefault(function, op)
    # On torch 2.1, simple indexing reaches the recorder only as these.
    for function in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor, torch.ops.aten.expand.default):
        name = str(function).rpartition(".")[0]
        OPS[name] = LISTED[function] = Op(name, function, Kind.LAYOUT)


_add_torch_ops()

# The ops below have one fixed, positional signature each, so that passes need not know torch's many spellings.

for _name, _function, _kind in (
    ("item", operator.getitem, Kind.LAYOUT),
    ("reshape", torch.reshape, Kind.LAYOUT),
    ("permute", torch.permute, Kind.LAYOUT),
    ("linear", functional.linear, Kind.PRODUCT),
    ("conv2d", torch.conv2d, Kind.PRODUCT),
    ("group_norm", functional.group_norm, Kind.COMPUTE),
    ("layer_norm", torch.layer_norm, Kind.COMPUTE),  # these two skip the Python in `functional`
    ("silu", torch._C._nn.silu, Kind.POINTWISE),
):
    OPS[_name] = Op(_name, _function, _kind)
if "F.rms_norm" in OPS:  # from torch 2.4
    OPS["F.rms_norm"].function = torch.rms_norm


@define(Kind.POINTWISE)
def gelu(x: Tensor, approximate: str) -> Tensor:
    return functional.gelu(x, approximate=approximate)


@define(Kind.PRODUCT)
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None) -> Tensor:
    # With any other last stride, torch picks the kernel that holds the whole matrix of scores.
    if not q.stride(-1) == k.stride(-1) == v.stride(-1) == 1:
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


@define(Kind.PRODUCT)
def grouped_attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, scale: float | None) -> Tensor:
    """Several heads of Q share one of K and V."""
    return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


@define(Kind.LAYOUT)
def cast(x: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    return x.to(device, dtype)


@define(Kind.LAYOUT)
def as_complex(pairs: Tensor) -> Tensor:
    """A view would fail once a pass has changed the layout."""
    *others, last = pairs.stride()
    is_viewable = last == 1 and not any(each % 2 for each in (*others, pairs.storage_offset()))
    return torch.view_as_complex(pairs if is_viewable else pairs.clone(memory_format=torch.contiguous_format))


@define(Kind.COMPUTE)
def pad_sequence(sequences: list[Tensor], *how: Any) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(sequences, *how)


@define(Kind.LAYOUT)
def number(x: Tensor) -> float:
    """A Python number, so that the arithmetic is the very same as with a constant."""
    return x.item()


@define(Kind.INDEX)
def with_item(x: Tensor, index: Any, value: Any) -> Tensor:
    """`x[index] = value`, on a copy."""
    copy = x.clone(memory_format=torch.contiguous_format)
    copy[index] = value
    return copy


@define(Kind.LAYOUT)
def view_of(x: Tensor, layout: Sides, shape: Sides, strides: Sides, offset: int) -> Tensor:
    """The view that has these strides and this offset when `x` has the strides `layout`."""
    x = x if x.stride() == layout else result.function(x, layout)
    return x.as_strided(shape, strides, x.storage_offset() + offset)


@define(Kind.COMPUTE, allocates=True)
def with_view(x: Tensor, layout: Sides, strides: Sides, offset: int, value: Tensor) -> Tensor:
    """A copy of `x` in which that view holds `value`."""
    copy: Tensor = result.function(x, layout)
    copy.as_strided(value.shape, strides, offset).copy_(value)
    return copy


@define(Kind.LAYOUT)
def result(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A copy laid out as eager's result was. The caller may view it or write to it without touching the graph."""
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


@define(Kind.LAYOUT)
def own_result(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """For a value whose memory nothing else holds. It is copied only if it lies otherwise than eager's."""
    is_laid_out = all(
        side == 1 or own == wanted for side, own, wanted in zip(x.shape, x.stride(), strides, strict=True)
    )
    if not is_laid_out or (x.is_cpu and x.nbytes >= SMALLEST_POOLED):  # pooled memory cannot be resized
        return result.function(x, strides)  # type: ignore[no-any-return]
    return x.as_strided(x.shape, strides).data  # torch forbids some writes to a view that was made without gradients
