"""A 3x3 convolution on a CPU, by Winograd, with the norm or the upsampling before it and the sum after."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ...graph.ops import Kind
from ..cpp.launches import FP32, Cpp, CppLaunches
from ..fields import Fields
from ..registry import kernel, require
from ..samples import Sampler
from .norm_table import native_normalise


def _in_cpp(
    launch: CppLaunches,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    table: Tensor | None,
    then_silu: bool,
    doubles: bool,
    addend: Tensor | None,
) -> Tensor:
    (batch, inputs, height, width), outputs = x.shape, len(weight)
    require(padding == 1 or (padding >= 0 and not doubles))
    shape = (batch, outputs, *((side << doubles) + 2 * padding - 2 for side in (height, width)))
    if addend is not None and addend.dim() == 4 and addend.shape[2:] == (1, 1):  # the timestep's
        bias, addend = addend[:, :, 0, 0] if bias is None else addend[:, :, 0, 0] + bias, None
    out = launch.result(batch, *shape[2:], outputs)
    given: dict[str, Fields] = dict(x=launch.pixels(x, *x.shape), weight=launch.weight(weight, outputs, inputs, 3, 3))
    given.update(bias=launch.dense(bias, batch, outputs), table=launch.dense(table, batch, 3, inputs))
    given.update(out=out, addend=launch.pixels(addend, *shape))
    sizes = dict(batch=batch, height=height, width=width, inputs=inputs, outputs=outputs, padding=padding)
    launch("convolution", **given, **sizes, then_silu=then_silu, doubles=doubles)
    return out.permute(0, 3, 1, 2)


def _samples(make: Sampler) -> list[tuple[Any, ...]]:
    weight, bias, table = make(72, make.channels, 3, 3), make(72), make(make.batch, 3, make.channels)
    return [
        (make.image(), weight, bias, 1, table, True, False, make(make.batch, 72, make.height, make.width)),
        (make.image(), weight.half(), bias, 1, None, False, True, None),
    ]


@kernel(_samples, Cpp("convolution.h", _in_cpp, FP32), kind=Kind.PRODUCT)
def native_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    table: Tensor | None,
    then_silu: bool,
    doubles: bool,
    addend: Tensor | None,
) -> Tensor:
    """Of `x`, after the norm in `table` and a doubling of its size, plus `addend`."""
    x = x if table is None else native_normalise.reference(x, table, then_silu)
    x = functional.interpolate(x, scale_factor=2) if doubles else x
    result = functional.conv2d(x, weight.to(x.dtype), bias, 1, padding)
    return result if addend is None else result + addend
