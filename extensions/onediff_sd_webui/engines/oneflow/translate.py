"""Runs in the worker: a graph's JSON as calls of OneFlow, op by op. A CPU lacks the fused ops, and gets their parts."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy
import oneflow as flow
from oneflow.nn import functional


class RemoteSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    device: str


def decode(value: Any, values: Sequence[Any] = ()) -> Any:
    if isinstance(value, list):
        return tuple(decode(item, values) for item in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    decoders: dict[str, Callable[[], Any]] = {
        "node": lambda: values[content],
        "list": lambda: list(decode(content, values)),
        "slice": lambda: slice(*decode(content, values)),
        "float": lambda: float.fromhex(content),
        "device": lambda: content.partition(":")[0],  # the worker sees one card
        "constant": lambda: getattr(flow, content.removeprefix("torch."), None),
        "ellipsis": lambda: ...,
    }
    return decoders[tag]()


def check(rows: list[Any]) -> None:
    """Before any compile, because OneFlow aborts on the one after a failed one."""
    missing = sorted({name for name, *_ in rows if name not in ("input", "output") and _short(name) not in _OPS})
    if missing:
        raise NotImplementedError(f"it has no translation of {', '.join(missing)}")


def run(rows: list[Any], parameters: Sequence[Any]) -> tuple[Any, ...]:
    values = list(parameters)
    fusions = _geglus(rows)
    for position, (name, described, args, kwargs) in enumerate(rows[len(parameters) : -1], len(parameters)):
        if position in fusions:
            values.append(fusions[position](values))
            continue
        spec = described and RemoteSpec(*decode(described))
        keywords = {key: decode(value, values) for key, value in kwargs.items()}
        value = _OPS[_short(name)](spec, *decode(args, values), **keywords)
        if spec and tuple(value.shape) != spec.shape:
            raise NotImplementedError(f"its {name} gives the shape {tuple(value.shape)} and not {spec.shape}")
        values.append(value.to(spec.dtype) if spec and value.dtype != spec.dtype else value)
    (results,) = decode(rows[-1][2], values)
    return tuple(results)


def _short(name: str) -> str:
    return name.rpartition(".")[2].strip("_")


def _geglus(rows: list[Any]) -> dict[int, Callable[[list[Any]], Any]]:
    """On a GPU, each `value * gelu(gate)` on the halves of a linear layer. The graph drops what is then unused."""

    def argument(row: Any, position: int, name: str) -> Any:
        given = row[2][position] if row and len(row[2]) > position else None
        source = rows[given["node"]] if isinstance(given, dict) and "node" in given else None
        return source if source and _short(source[0]) == name else None

    found = {}
    for position, row in enumerate(rows):
        gelu: Any = argument(row, 1, "gelu") if _short(row[0]) == "mul" else None
        value, gate = argument(row, 0, "item"), argument(gelu, 0, "item")
        linear = argument(argument(value, 0, "chunk"), 0, "linear")
        if not (linear and gate) or value[2] != [gate[2][0], 0] or gate[2][1] != 1 or gelu[2][1] != "none":
            continue
        product, whole = RemoteSpec(*decode(row[1])), RemoteSpec(*decode(linear[1]))
        if _is_on_gpu(product) and linear[2][2] and whole.shape == (*product.shape[:-1], 2 * product.shape[-1]):
            found[position] = lambda values, args=linear[2]: flow._C.fused_glu(*decode(args, values), activation="gelu")
    return found  # type: ignore[return-value]


def _is_on_gpu(spec: RemoteSpec) -> bool:
    return spec.device == "cuda"


def _linear(spec: RemoteSpec, x: Any, weight: Any, bias: Any) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    if _is_on_gpu(spec) and bias is not None:
        return flow._C.fused_matmul_bias(rows, weight, bias).reshape(spec.shape)
    product = flow._C.matmul(rows, weight, transpose_b=True)
    return (product if bias is None else product + bias).reshape(spec.shape)


def _conv2d(
    _spec: RemoteSpec, x: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Any:
    if isinstance(padding, str):
        raise NotImplementedError(f"it has no translation of padding={padding!r}")
    return flow._C.conv2d(
        x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, channel_pos="channels_first"
    )


def _normalised(x: Any, count: int, eps: float) -> Any:
    """Each of `count` equal runs of values. OneFlow adds one value after another, so long sums take two steps."""
    length = math.prod(x.shape) // count
    inner = next(size for size in range(math.isqrt(length), 0, -1) if length % size == 0)
    runs = x.to(flow.float32).reshape(count, -1, inner)
    centred = runs - runs.mean(2, keepdim=True).mean(1, keepdim=True)
    variance = (centred * centred).mean(2, keepdim=True).mean(1, keepdim=True)
    return (centred * flow.rsqrt(variance + eps)).reshape(x.shape).to(x.dtype)


def _affine(x: Any, weight: Any, bias: Any, shape: Sequence[int]) -> Any:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _group_norm(spec: RemoteSpec, x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    if _is_on_gpu(spec) and weight is not None and bias is not None:
        return flow._C.group_norm(x, weight, bias, True, groups, eps)
    return _affine(_normalised(x, x.shape[0] * groups, eps), weight, bias, (1, -1, *[1] * (x.ndim - 2)))


def _layer_norm(spec: RemoteSpec, x: Any, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    if _is_on_gpu(spec) and weight is not None and bias is not None:
        return functional.layer_norm(x, tuple(shape), weight, bias, eps)
    return _affine(_normalised(x, math.prod(x.shape) // math.prod(shape), eps), weight, bias, tuple(shape))


def _attention(spec: RemoteSpec, q: Any, k: Any, v: Any, mask: Any, causal: bool, scale: float | None) -> Any:
    if causal or mask is not None:
        raise NotImplementedError("it has no translation of masked attention")
    if _is_on_gpu(spec) and scale is None and q.ndim == 4 and q.shape[3] % 8 == 0:
        batch, heads, tokens, _ = spec.shape
        merged = [x.permute(0, 2, 1, 3).reshape(batch, x.shape[2], -1) for x in (q, k, v)]
        attended = flow._C.fused_multi_head_attention_inference(*merged, heads)
        return attended.reshape(batch, tokens, heads, -1).permute(0, 2, 1, 3)
    scores = flow._C.matmul(q * (q.shape[-1] ** -0.5 if scale is None else scale), k, transpose_b=True)
    return flow._C.matmul(flow.softmax(scores, dim=-1), v)


def _interpolate(
    spec: RemoteSpec, x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any
) -> Any:
    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor or 1]
    if mode != "nearest" or any(factor % 1 for factor in factors):
        raise NotImplementedError(f"it has no translation of {mode} resizing by {scale_factor or size}")
    if x.ndim == 4 and spec.shape[2:] == (2 * x.shape[2], 2 * x.shape[3]):
        return functional.interpolate(x, scale_factor=2.0, mode="nearest")
    for axis in range(2, x.ndim):  # torch's own rounding, which OneFlow's does not match at odd sizes
        step = numpy.float32(x.shape[axis]) / numpy.float32(spec.shape[axis])
        picks = (numpy.arange(spec.shape[axis], dtype=numpy.float32) * step).astype(int).clip(0, x.shape[axis] - 1)
        x = flow._C.gather(x, flow.tensor(picks.tolist(), device=spec.device), axis=axis)
    return x


def _pad(_spec: RemoteSpec, x: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    if mode == "constant":
        return functional.pad(x, tuple(pad), mode, value or 0)
    if mode != "circular":
        raise NotImplementedError(f"it has no translation of {mode} padding")
    for axis, before, after in zip(range(x.ndim - 1, -1, -1), pad[::2], pad[1::2], strict=False):
        parts = [(x.shape[axis] - before, before), (0, x.shape[axis]), (0, after)]
        x = flow.cat([flow.narrow(x, axis, start, length) for start, length in parts if length], axis)
    return x


def _pointwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """The operands are converted first, since OneFlow promotes by rules of its own."""

    def call(spec: RemoteSpec, *operands: Any, **options: Any) -> Any:
        if any(options.values()):
            raise NotImplementedError(f"it has no translation of {function.__name__} with {options}")
        return function(*(x.to(spec.dtype) if isinstance(x, flow.Tensor) else x for x in operands))

    return call


def _gelu(_spec: RemoteSpec, x: Any, approximate: str) -> Any:
    if approximate == "none":
        return functional.gelu(x)
    return 0.5 * x * (1 + flow.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _slice(
    spec: RemoteSpec, x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Any:
    return x[(*[slice(None)] * (dim % x.ndim), slice(*slice(start, end, step).indices(x.shape[dim])))]


def _chunk(_spec: None, x: Any, chunks: int, dim: int = 0) -> list[Any]:
    length = x.shape[dim]
    size = math.ceil(length / chunks)
    return [flow.narrow(x, dim % x.ndim, start, min(size, length - start)) for start in range(0, length, size)]


def _cat(spec: RemoteSpec, tensors: Sequence[Any], dim: int = 0, axis: int | None = None) -> Any:
    return flow.cat([x.to(spec.dtype) for x in tensors], (dim if axis is None else axis) % len(spec.shape))


_OPS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "conv2d": _conv2d,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "attention": _attention,
    "interpolate": _interpolate,
    "pad": _pad,
    "gelu": _gelu,
    "slice": _slice,
    "chunk": _chunk,
    "cat": _cat,
    "concat": _cat,
    "item": lambda _spec, parts, position: parts[position],
    "getitem": lambda _spec, x, index: x[index],
    "result": lambda _spec, x, _strides: x,
    "cast": lambda spec, x, *_: x.to(spec.dtype),
    "reshape": lambda spec, x, _shape: x.reshape(spec.shape),
    "permute": lambda _spec, x, order: x.permute(*order),
    "expand": lambda spec, x, *_: x.expand(*spec.shape),
    "softmax": lambda _spec, x, dim, **_: flow.softmax(x, dim=dim),
    "matmul": lambda _spec, a, b: flow.matmul(a, b),
    "bmm": lambda _spec, a, b: flow.matmul(a, b),
    "einsum": lambda _spec, *args: flow.einsum(*args),
    "rsub": _pointwise(lambda a, b: b - a),
    "div": _pointwise(operator.truediv),
    "silu": _pointwise(functional.silu),
    **{name: _pointwise(getattr(operator, name)) for name in ("add", "sub", "mul", "neg", "pow")},
    **{name: _pointwise(getattr(flow, name)) for name in ("sin", "cos", "exp", "tanh", "sigmoid", "relu", "sqrt")},
}
