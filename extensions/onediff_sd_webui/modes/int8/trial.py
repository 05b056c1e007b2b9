"""Whether int8 works on a device, and is faster there."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx
from torch.nn import functional

from ...cache import machine
from ...cache.about import About, Subject
from ...cache.measurements import LEAST_GAIN, Measurements, Times
from ...cache.store import make_key
from ...engines.diagnosis import is_out_of_memory
from ...engines.registry import AUTO
from ...graph.ambient import plain_torch
from ...graph.nodes import Ineligible, spec
from ...kernels import products
from ...kernels.accuracy import relative_error
from . import kernels

_WIDTH, _ROWS = 1280, 512  # SDXL's commonest layer
_LARGEST_ERROR = 0.05


def refuse_without_gain(layers: Sequence[fx.Node], measurements: Measurements) -> None:
    """Raises Ineligible. While the times are doubtful, the user's wish stands."""
    if not layers:
        raise Ineligible("the model has no linear layer that is large enough")
    _, dtype, device = spec(layers[0])
    if device.type != "cpu":  # where quantising would take passes of its own, which cost more than it saves
        raise Ineligible("it runs only on a CPU; on an RTX card, try fast math")
    key = make_key("int8", machine.identity(device), str(dtype))
    times = measurements.recall(key)
    if times is None and not measurements.is_in_doubt(key):
        try:
            with plain_torch():
                times = measurements.take(key, About(Subject(part="int8"), AUTO), _ways(device, dtype), device, _gains)
        except (RuntimeError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).splitlines()[0][:120]
            raise Ineligible(f"torch's int8 kernels do not work on this device ({cause})") from None
    if times is not None and not _gains(times):
        gain = times["exact"] / times["int8"]
        raise Ineligible(f"it would gain nothing on this device (a layer runs at {gain:.2f}x)")


def _gains(times: Times) -> bool:
    return times["exact"] >= LEAST_GAIN * times["int8"]


def _ways(device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(side, _WIDTH, generator=generator).to(device, dtype) for side in (_ROWS, _WIDTH))
    quantised = kernels.int8_weight(weight)
    on_onednn = dtype == torch.float32 and products.has_onednn()
    ways = {
        "exact": lambda: products.product(x, weight, None) if on_onednn else functional.linear(x, weight),
        "int8": lambda: kernels.int8_linear(kernels.int8_rows(x), quantised, None, False, x.shape, dtype),
    }
    if relative_error(ways["int8"](), ways["exact"]()) > _LARGEST_ERROR:
        raise RuntimeError("they give wrong results")
    return ways
