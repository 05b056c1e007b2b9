"""`quantize_model`, on the mode int8."""

import copy
from typing import Any

from torch import nn

from .._modes import turn_on_int8


def quantize_model(
    model: nn.Module,
    quantize_conv: bool = True,
    quantize_linear: bool = True,
    bits: int = 8,
    *,
    inplace: bool = True,
    calibrate_info: Any = None,
) -> nn.Module:
    """Convolutions stay exact, and `calibrate_info` has no effect."""
    if bits != 8:
        raise ValueError(f"bits must be 8, not {bits!r}")
    model = model if inplace else copy.deepcopy(model)
    if quantize_linear:
        turn_on_int8(model)
    return model
