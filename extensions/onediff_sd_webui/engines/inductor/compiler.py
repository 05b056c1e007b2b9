"""Runs in the worker: compiles each distinct piece of a graph, and keeps those that pass a trial on random values."""

import ctypes
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from ... import passes  # noqa: F401  (it defines the ops that a rewritten graph calls)
from ...graph import serialise
from ...graph.nodes import calls, main_device, spec
from ...graph.ops import Kind, Op
from ...kernels.accuracy import relative_error
from ..workers.wire import Message, Progress
from . import cpu_library, gpu_modules
from .fused import Fused, Wrapper, plain_routine
from .pieces import Fusion, cut


class _Written(BaseException):
    """Carries a module's source out of Inductor, past its handlers, before it is compiled."""


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], report: Progress) -> tuple[Message, list[bytes]]:
    folder = Path.cwd() / "inductor"
    # Inductor reads these when it is imported, which is why that happens late.
    os.environ.update(gpu_modules.variables_for(folder), TORCHINDUCTOR_FX_GRAPH_CACHE="0")
    graph = serialise.loads(message["graph"])
    device = main_device(graph)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # or a context would be made on the first card too
    torch.set_num_threads(message["threads"])
    pieces = list({piece.name: piece for piece in cut(graph, message["layouts"])}.values())
    if not pieces:
        return {}, [json.dumps({"passed": []}).encode()]

    total = 2 * len(pieces) + 1
    modules = {}
    for done, piece in enumerate(pieces):
        report(done, total)
        modules[piece.name] = _module_for(piece)
    report(len(pieces), total)
    packed = {} if message["as_modules"] else cpu_library.pack(modules)
    passed = []
    wrappers = {} if message["as_modules"] else cpu_library.unpack(packed)
    for done, piece in enumerate(pieces, len(pieces) + 1):
        report(done, total)
        if message["as_modules"]:
            wrappers = gpu_modules.load({piece.name: modules[piece.name]})
        if piece.name in wrappers and _passes_trial(piece, wrappers[piece.name]):
            passed.append(piece.name)
    if not passed:
        raise RuntimeError("none of Inductor's kernels gave torch's result")
    if message["as_modules"]:
        packed = gpu_modules.pack(modules, folder)
    return {}, [json.dumps({**packed, "passed": passed}).encode()]


def _module_for(piece: Fusion) -> str:
    from torch._inductor import codecache, compile_fx, config
    from torch.fx.experimental.proxy_tensor import make_fx

    def intercept(_key: str, path: str, *_args: Any, **_kwargs: Any) -> None:
        raise _Written(Path(path).read_text(encoding="utf-8"))

    config.size_asserts = False  # `Fused` checks
    config.cpp.vec_isa_ok = True  # finding out takes longer than the build, whose trial shows the same
    inputs = _examples(piece, torch.empty)
    traced = make_fx(_traceable(piece), tracing_mode="fake")(*inputs)
    try:
        with mock.patch.object(codecache.PyCodeCache, "load_by_key_path", intercept):
            compile_fx.compile_fx(traced, inputs)
    except _Written as written:
        return str(written)
    raise RuntimeError("this release of Inductor wrote no module")


def _traceable(piece: Fusion) -> Callable[..., list[Tensor]]:
    graph = serialise.loads(serialise.dumps(piece.graph))
    for node in calls(graph, "channels_last_group_norm"):
        node.target = Op("group_norm", _group_norm_by_channels, Kind.COMPUTE)
    routine = plain_routine(graph)

    def in_memory_order(*inputs: Tensor) -> list[Tensor]:
        return [
            out.permute(order).contiguous() for out, order in zip(routine(inputs), piece.output_orders, strict=True)
        ]

    return in_memory_order


def _group_norm_by_channels(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, then_silu: bool
) -> Tensor:
    """Sums that run along the channels vectorise whatever a group's width, and short ones keep their precision."""

    def mean_of_groups(values: Tensor) -> Tensor:
        means = values.mean(2).mean(1).view(len(x), groups, -1)
        return means.mean(2, keepdim=True).expand_as(means).reshape(len(x), 1, 1, -1)

    pixels = x.permute(0, 2, 3, 1)
    centred = pixels - mean_of_groups(pixels)
    normal = centred * torch.rsqrt(mean_of_groups(centred * centred) + eps)
    normal = normal if weight is None else normal * weight
    normal = normal if bias is None else normal + bias
    return (functional.silu(normal) if then_silu else normal).permute(0, 3, 1, 2)


def _examples(piece: Fusion, make: Callable[..., Tensor]) -> list[Tensor]:
    examples = []
    for node, strides in zip(piece.inputs, piece.input_strides, strict=True):
        shape, dtype, device = spec(node)
        length = 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
        examples.append(make(length, dtype=dtype, device=device).as_strided(shape, strides))
    return examples


def _passes_trial(piece: Fusion, wrapper: Wrapper) -> bool:
    """A kernel that crashes does so here, and not in the host."""
    inputs = _examples(piece, torch.randn)
    originals = [each.clone() for each in inputs]
    expected = [each.clone() for each in plain_routine(piece.graph)(inputs)]
    try:
        actual = Fused(piece, wrapper)(*inputs)
    except (ValueError, TypeError, ctypes.ArgumentError):  # not the signature that was asked for
        return False
    coarsest = max(torch.finfo(spec(node).dtype).eps for node in piece.graph.nodes if node.meta.get("spec"))
    tolerance = max(1e-5, 4 * coarsest)
    return all(map(torch.equal, inputs, originals)) and all(
        _is_close(got, wanted, tolerance) for got, wanted in zip(actual, expected, strict=True)
    )


def _is_close(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return False
    got, wanted = (each.float().nan_to_num(0, 0, 0) for each in (got, wanted))  # such as the root of a negative number
    return relative_error(got, wanted) <= tolerance
