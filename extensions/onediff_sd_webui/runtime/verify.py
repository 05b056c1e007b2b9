"""Compares a graph's first result with eager's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from ..graph.nodes import Ineligible, Spec
from .refusals import Inexact

# Relative error. Each is several times what rounding alone gives in a whole UNet.
_TOLERANCES = {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 1e-4, torch.float64: 1e-9}
_IN_8_BITS = 1e-1
_PART = 1 << 22  # elements


def tolerance_for(graph: fx.Graph, rounds_to_8_bits: bool = False) -> float:
    """That of the coarsest arithmetic in the graph, or in the layers that it calls."""
    if rounds_to_8_bits:
        return _IN_8_BITS
    specs = [node.meta["spec"] for node in graph.nodes if node.meta.get("spec")]
    dtypes = {spec.dtype for spec in specs}
    on_gpu = any(spec.device.type == "cuda" for spec in specs)
    if on_gpu and torch.float32 in dtypes:
        dtypes.add(torch.float16)  # TF32, which cuDNN uses by default, has fp16's ten bits
    return max((_TOLERANCES.get(dtype, 0.0) for dtype in dtypes), default=0.0)


def can_verify(expected: Sequence[Tensor]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in expected)


def verify(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    for got, wanted in zip(actual, expected, strict=True):
        if Spec.of(got) != Spec.of(wanted):
            raise Ineligible(f"its graph gave {Spec.of(got)} where eager gave {Spec.of(wanted)}")
        is_inexact = wanted.is_floating_point() or wanted.is_complex()
        allowed = tolerance if is_inexact else 0.0
        if (error := _error_in_parts(got, wanted)) > allowed:
            raise Inexact(f"its graph's result differed from eager's by {error:.1e} (limit {allowed:.0e})")


def _error_in_parts(got: Tensor, wanted: Tensor) -> float:
    """In fp64, in which a video's activations would take gigabytes at once."""
    wide = torch.promote_types(wanted.dtype, torch.float64)
    device = wanted.device if wanted.is_cuda else torch.device("cpu")  # not every other device has fp64
    error = size = 0.0
    for parts in zip(got.flatten().split(_PART), wanted.flatten().split(_PART), strict=True):
        own, eagers = (each.to(device).to(wide) for each in parts)
        error, size = math.hypot(error, (own - eagers).norm()), math.hypot(size, eagers.norm())
    return 0.0 if error == 0 else error / size if size and math.isfinite(error) else math.inf
