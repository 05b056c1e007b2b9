"""Times one full-size SD1.5 step, eager and compiled in turns, in one process."""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, cast

import psutil
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..engines.names import REPLAY
from ..pipelines import sample_models
from ..runtime.library import compile
from ..runtime.region import Region
from ..runtime.reporting import stats
from ..runtime.variant import Variant
from .table import format_table

ROUNDS = {"cpu": 7, "cuda": 50}
Inputs = tuple[Tensor, ...]


def sd15_step(device: torch.device) -> tuple[nn.Module, Callable[[int], Inputs]]:
    """The UNet, and its inputs for each step."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    unet = sample_models.seeded_sd15_unet().to(device, dtype)
    text = torch.randn(2, *sample_models.SD15_TEXT_SHAPE, generator=torch.Generator().manual_seed(0))

    def inputs(step: int) -> Inputs:
        latents = torch.randn(1, 4, 64, 64, generator=torch.Generator().manual_seed(step)).repeat(2, 1, 1, 1)
        return tuple(each.to(device, dtype) for each in (latents, torch.full((2,), 999.0 - 19 * step), text))

    return unet, inputs


def run(device: torch.device, as_json: bool) -> int:
    figures = measure(*sd15_step(device), ROUNDS[device.type])
    if figures["eager_calls"]:
        print("The graph did not answer every call, so there is nothing to compare. See above.", file=sys.stderr)
        return 1
    print(json.dumps(figures, indent=2) if as_json else _report(figures))
    return 0


@torch.no_grad()
def measure(unet: nn.Module, inputs: Callable[[int], Inputs], rounds: int) -> dict[str, Any]:
    device = inputs(0)[0].device
    for step in range(2):
        timed(unet, inputs(step))
    eager_peak = _peak_bytes(device)  # a high-water mark, so eager's must be read before anything is compiled

    before = stats()
    eager, compiled, errors, cold_checks, warm_checks = [], [], [], [], []
    with tempfile.TemporaryDirectory() as cache:
        region = cast(Region, compile(unet.forward, backend=REPLAY, options={"cache_dir": cache}))
        first_call, _ = timed(region, inputs(0))
        timed(region, inputs(1))  # on a GPU, this one captures
        for step in tqdm(range(rounds), "Rounds", leave=False, disable=None):
            arguments = inputs(step)
            eager_seconds, expected = timed(unet, arguments)
            compiled_seconds, actual = timed(region, arguments)
            eager.append(eager_seconds)
            compiled.append(compiled_seconds)
            errors.append(float((actual - expected).norm() / expected.norm()))
            checks = [_time_checks(region, arguments) for _ in range(10)]
            cold_checks.append(checks[0])  # a step on the CPU has just emptied the processor's caches
            warm_checks += checks[1:]
    after = stats()
    return {
        "torch": torch.__version__,
        "device": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"CPU, {torch.get_num_threads()} threads",
        "eager_seconds": _spread(eager),
        "compiled_seconds": _spread(compiled),
        "speedup": _spread([slow / fast for slow, fast in zip(eager, compiled, strict=True)]),
        "relative_error": max(errors),
        "first_call_seconds": first_call,
        **{
            f"{name}_milliseconds": {
                "cold": 1000 * statistics.median(each[position] for each in cold_checks),
                "warm": 1000 * statistics.median(each[position] for each in warm_checks),
            }
            for position, name in enumerate(("guard", "weight_check"))
        },
        "eager_peak_bytes": eager_peak,
        "compiled_peak_bytes": _peak_bytes(device),
        **{name: getattr(after, name) - getattr(before, name) for name in ("graph_calls", "eager_calls", "captures")},
    }


def timed(step: Callable[..., Any], arguments: Inputs) -> tuple[float, Tensor]:
    start = time.perf_counter()
    result = step(*arguments).sample.float().cpu()  # the copy waits for a GPU
    return time.perf_counter() - start, result


def _time_checks(region: Region, arguments: Inputs) -> tuple[float, float]:
    """Seconds for the guards, and for the check of the derived weights."""
    start = time.perf_counter()
    call, variant = region.look_up(arguments, {})
    middle = time.perf_counter()
    if isinstance(variant, Variant):
        variant.weights(call.reachable)
    return middle - start, time.perf_counter() - middle


def _spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _report(figures: dict[str, Any]) -> str:
    def ranged(name: str, unit: str) -> str:
        return "{median:.3g}{unit} ({min:.3g} to {max:.3g})".format(**figures[name], unit=unit)

    first_call, peak, eager_peak = (
        figures[name] for name in ("first_call_seconds", "compiled_peak_bytes", "eager_peak_bytes")
    )
    checks = "{warm:.2f} ms ({cold:.2f} with cold caches)"
    rows = [
        ("Eager step", ranged("eager_seconds", " s")),
        ("Compiled step", ranged("compiled_seconds", " s")),
        ("Speed against eager", ranged("speedup", "x")),
        ("Relative error", f"{figures['relative_error']:.1e}"),
        ("First call", f"{first_call:.1f} s ({first_call / figures['eager_seconds']['median']:.1f} eager steps)"),
        ("Guards", checks.format(**figures["guard_milliseconds"])),
        ("Check of derived weights", checks.format(**figures["weight_check_milliseconds"])),
        ("Peak memory", f"{peak / 2**30:.2f} GiB ({peak / eager_peak:.2f}x eager's)"),
    ]
    return f"SD1.5 UNet, 512x512, batch 2; {figures['device']}; torch {figures['torch']}\n{format_table(rows)}"
