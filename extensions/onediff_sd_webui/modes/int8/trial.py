"""Whether int8 works on a device, and is faster there than the engine's exact layer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...cache import machine
from ...cache.about import About, Subject
from ...cache.measurements import LEAST_GAIN, Measurements, Times
from ...cache.store import make_key
from ...capture.vouched import Int8Layer
from ...engines import gpu_trials, trials
from ...engines.diagnosis import EngineFailure, is_out_of_memory
from ...engines.registry import AUTO, REPLAY
from ...engines.workers.wire import Message, Progress
from ...graph.ambient import plain_torch
from ...graph.nodes import Ineligible
from ...kernels import products
from ...kernels.cuda import cards, driver, nvrtc
from ...kernels.cuda.launches import Cuda
from ...kernels.declared.int8 import LARGEST_BYTE, ScaledTerm, int8_finish, int8_rows, native_int8_linear
from ...kernels.declared.linear import native_linear
from ...kernels.declared.tokens import NO_ACTIVATION, TANH_GELU, Norm, Term, joined_norms, joined_terms
from ...kernels.int8_matmul import int8_matmul, largest_weight
from ...kernels.registry import DTYPES, LOADED, Loaded

WORKER = __name__
_ABOUT = About(Subject(part="int8"), AUTO)
_ON_A_CPU, _ON_A_GPU, _AWKWARD = (1024, 1280, 1280), (2048, 1280, 5120), (77, 192, 64)  # tokens, inputs and outputs
_LARGEST_ERROR = 0.05
_Ways = dict[str, Callable[[], Tensor]]


def refuse_without_gain(
    device: torch.device, dtype: torch.dtype, measurements: Measurements, engine: str, rival: Int8Layer | None = None
) -> None:
    """Raises Ineligible. While the times are doubtful, the user's wish stands. `rival` is a layer of the host's."""
    key = make_key("int8", machine.identity(device), str(dtype), engine)
    if device.type == "cpu":
        times = _times_here(key, functools.partial(_ways_on_a_cpu, device, dtype, engine), device, measurements)
    elif not cards.is_nvidia(device):
        raise Ineligible("it runs only on a CPU or an NVIDIA card")
    elif engine == REPLAY or not all(each.is_loaded(device, dtype) for each in (int8_rows, int8_finish)):
        raise Ineligible("on a card it needs the kernels of the engine native, which are not in use")
    else:
        times = measurements.recall(key) or measurements.keep(key, _ABOUT, _times_on_a_gpu(device, dtype))
    if rival is not None:  # in this process, since the host chooses its own kernel. Ours have passed the worker.
        ways = functools.partial(_feed_forwards, rival, device, dtype)
        times = _times_here(make_key(key, str(rival.group)), ways, device, measurements)
    if times is not None and not _gains(times):
        gain, against = times["torch"] / times["ours"], " of the host's own int8" if rival else ""
        raise Ineligible(f"it would gain nothing on this device (a layer runs at {gain:.2f}x{against})")


def _gains(times: Times) -> bool:
    return times["torch"] >= LEAST_GAIN * times["ours"]


def _times_here(key: str, make: Callable[[], _Ways], device: torch.device, measurements: Measurements) -> Times | None:
    times = measurements.recall(key)
    if times is not None or measurements.is_in_doubt(key):
        return times
    try:
        with plain_torch():
            ways = make()
            if fault := trials.check(ways["ours"], ways["torch"](), _LARGEST_ERROR):
                raise RuntimeError(fault)
            return measurements.take(key, _ABOUT, ways, device, _gains)
    except (RuntimeError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        where = "processor" if device.type == "cpu" else "card"
        raise Ineligible(f"its kernels do not work on this {where} ({str(error).splitlines()[0][:120]})") from None


def _feed_forwards(rival: Int8Layer, device: torch.device, dtype: torch.dtype) -> _Ways:
    """With its norm, gate and residual, since only the fusions can gain on a checkpoint that is in int8 already."""
    (x, weight), rounding = _operands(_ON_A_GPU, dtype, device), (LARGEST_BYTE, rival.group)
    (up, up_scales), (down, down_scales) = (int8_rows(dtype, [[each]], None, *rounding) for each in (weight, weight.T))
    x, gate, norm = x[None], x[0], Norm(None, 1e-6, True)[1:]

    def ours() -> Any:
        tokens, scales = int8_rows(dtype, [[x]], norm, *rounding)
        wide = ScaledTerm(int8_matmul(tokens, up), TANH_GELU, None, None, scales, up_scales)
        tokens, scales = int8_rows(dtype, [wide], None, *rounding)
        return int8_finish(dtype, ScaledTerm(int8_matmul(tokens, down), NO_ACTIVATION, gate, x, scales, down_scales))

    def theirs() -> Any:
        wide = rival.hosts_linear(joined_norms([(x, *norm)], -1), up, up_scales, rival.group)
        result = rival.hosts_linear(functional.gelu(wide, approximate="tanh"), down, down_scales, rival.group)
        return joined_terms([Term(result, NO_ACTIVATION, gate, x)], -1)

    return {"ours": ours, "torch": theirs}


def _ways_on_a_cpu(device: torch.device, dtype: torch.dtype, engine: str) -> _Ways:
    x, weight = _operands(_ON_A_CPU, dtype, device)
    if engine != REPLAY and (dtype == torch.float32 or dtype in machine.halves_without_instructions()):
        if not native_int8_linear.is_loaded(device, torch.float32):
            raise RuntimeError("they failed their trial")
        given = x.float(), weight, None, False, None
        return {"ours": lambda: native_int8_linear(*given), "torch": lambda: native_linear(*given)}
    exact = products.product if dtype == torch.float32 and products.has_onednn() else functional.linear
    return {"ours": lambda: linear(x, weight), "torch": lambda: exact(x, weight, None)}


def _operands(sides: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    (tokens, inputs, outputs), generator = sides, torch.Generator().manual_seed(0)
    return [torch.randn(side, inputs, generator=generator).div(8).to(device, dtype) for side in (tokens, outputs)]


def linear(x: Tensor, weight: Tensor, run: Callable[..., Any] = lambda op, *given: op(*given)) -> Any:
    """One layer as a graph computes it, with nothing fused or shared."""
    tokens, token_scales = run(int8_rows, x.dtype, [[x]], None, LARGEST_BYTE)
    values, output_scales = run(int8_rows, x.dtype, [[weight]], None, largest_weight(x.device))
    sums = int8_matmul(tokens, values)
    return run(int8_finish, x.dtype, ScaledTerm(sums, token_scales=token_scales, output_scales=output_scales))


def _times_on_a_gpu(device: torch.device, dtype: torch.dtype) -> Times:
    name = str(dtype).removeprefix("torch.")
    try:
        _, verdicts = gpu_trials.try_each(WORKER, {"dtype": name}, [name], device)
    except EngineFailure as failure:
        raise Ineligible(str(failure)) from None
    if "fault" in verdicts[name]:
        raise Ineligible(f"its kernels do not work on this card ({verdicts[name]['fault']})")
    return dict(verdicts[name])


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], _report: Progress) -> tuple[Message, list[bytes]]:
    """Runs in the worker, without the fallbacks, which would pass any comparison."""
    torch.cuda.set_device(device := torch.device(message["device"]))
    dtype = DTYPES[message["dtype"]]
    if "try" not in message:
        image = nvrtc.Compiler().compile(message["dtype"], cards.chip_of(device))
        LOADED[device, dtype] = Loaded(Cuda, driver.Module(image, device))
        return {}, []
    for sides in (_AWKWARD, _ON_A_GPU):
        x, weight = _operands(sides, dtype, device)
        ours = functools.partial(linear, x, weight, run=lambda op, *given: op.on_its_code(*given))
        theirs = functools.partial(functional.linear, x, weight)
        if fault := trials.check(ours, theirs(), _LARGEST_ERROR):
            return {"fault": fault}, []
    return gpu_trials.race(ours, theirs, device), []
