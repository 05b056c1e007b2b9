"""`bench`: its flags, and the races that they ask for."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...engines.diagnosis import EngineFailure
from ...engines.registry import EAGER, REPLAY
from ..arguments import chip, multiple_of
from .plan import (
    BASELINES,
    CONTENDERS,
    DTYPES,
    FLUX,
    PARTS_OF_WORK,
    RacePlan,
    depth_that_fits,
    headline_contenders,
    usual_contenders,
    usual_plan,
)

_WORKS = "%(choices)s; by default all. Flux gets as many blocks as fit in a quarter of the memory."
_CONTENDERS = f"%(choices)s. By default, on a CPU: {', '.join(usual_contenders('cpu'))}. A step cache needs image."
_GPU_PLAN = """instead, count a step's work on a chip such as sm_86, with no GPU. Takes --work, --size and --contenders
int8. Its JSON has launches and bytes under eager, eager_without_autocast and native."""
_OVERHEAD = """instead, time only the Python of a step: on the C++ kernels, or as on a GPU with a stub driver and no
CUDA graph. Takes --work and --rounds (10), and needs diffusers 0.33. Its JSON's steps have work, setup, seconds,
eager_seconds, ratio, first_three_steps_seconds, relative_error, graph_calls and eager_calls; stub adds
launch_microseconds."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--headline", action="store_true", help="only the SD1.5 step against the fastest peer, in about ten minutes")
    add("--work", nargs="+", choices=list(PARTS_OF_WORK), metavar="WORK", help=_WORKS)
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=_CONTENDERS)
    add("--against", choices=BASELINES, help="the baseline (eager), and the engine under the approximate modes")
    add("--dtype", choices=list(DTYPES), help="by default fp32 on a CPU; on a GPU fp16, or bf16 for Flux")
    sides = "the image's side, or several; by default 512, or 1024 for SDXL and Flux on a GPU"
    add("--size", nargs="+", type=multiple_of(64), metavar="PIXELS", help=sides)
    add("--rounds", type=multiple_of(1), help="timed turns for each contender: 3; on a GPU 30, or 5 for images")
    add("--steps", type=multiple_of(1), help="in a whole image: 4, or on a GPU 20")
    checkpoint = "an SD1 or SDXL safetensors file with a VAE, instead of seeded weights; needs diffusers 0.28"
    add("--checkpoint", metavar="FILE", help=checkpoint)
    patience = f"after which a contender's start is given up: {RacePlan.patience}"
    add("--patience", type=multiple_of(1), metavar="SECONDS", help=patience)
    add("--no-swap", dest="swaps", action="store_false", help="do not time a LoRA swap")
    add("--no-restart", dest="restarts", action="store_false", help="do not time a warm start")
    add("--gpu-plan", type=chip, metavar="CHIP", help=_GPU_PLAN)
    add("--overhead", nargs="?", const="cpu", choices=("cpu", "stub"), help=_OVERHEAD)
    add("--narrow", action="store_true", help="tiny models, to try the command itself")
    add("--chart", type=Path, metavar="FILE", help="write the chart as SVG too")


def run(arguments: argparse.Namespace, device: str) -> int:
    import torch

    from . import report

    if arguments.headline:
        arguments.work = arguments.work or ["sd15"]
        arguments.contenders = arguments.contenders or headline_contenders(device)
        arguments.restarts = False
    plans = _plans(arguments, device)
    if arguments.chart and (arguments.chart.is_dir() or not arguments.chart.parent.is_dir()):
        raise argparse.ArgumentTypeError(f"the chart cannot be written to {arguments.chart}")
    races, status = [], 0
    for plan in plans:
        try:
            races.append(race(plan, arguments.contenders or usual_contenders(device)))
        except EngineFailure as error:
            print(f"{plan.title} could not be run: {error.finding.cause}", file=sys.stderr)
            status = 1
        else:
            print(report.as_text(races[-1]), end="\n\n", file=sys.stderr if arguments.json else sys.stdout, flush=True)
    if any("failure" in each["contenders"].get(REPLAY, {}) for each in races):  # the other engines are optional
        status = 1
    if arguments.json:
        print(json.dumps({"torch": torch.__version__, **_headline(races), "works": races}, indent=2))
    if arguments.chart and races:
        arguments.chart.write_text(report.as_svg(races), encoding="utf-8")
    return status


def race(plan: RacePlan, contenders: Sequence[str]) -> dict[str, Any]:
    from tqdm import tqdm

    from .race import Race

    def show(news: str) -> None:
        bar.set_postfix_str(news)
        bar.update()

    runner = Race(plan, contenders, show)
    with tqdm(total=runner.stages, desc=plan.work, leave=False, disable=None) as bar:
        return runner.run()


def _plans(arguments: argparse.Namespace, device: str) -> list[RacePlan]:
    import psutil
    import torch

    from ...cache.folder import typed_path
    from ...samples import full_size

    works, family, checkpoint = arguments.work or list(PARTS_OF_WORK), full_size.SD15, None
    if arguments.checkpoint is not None:
        try:
            checkpoint = (typed_path(arguments.checkpoint) or Path()).resolve()
            family = full_size.family_of(checkpoint)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        other = full_size.SD15 if family == full_size.SDXL else full_size.SDXL
        if arguments.narrow or other in (arguments.work or ()):
            wanted = "--narrow" if arguments.narrow else f"the work {other}"
            raise argparse.ArgumentTypeError(
                f"{checkpoint} holds a full-size {family} model, which does not suit {wanted}"
            )
        if FLUX in (arguments.work or ()):
            raise argparse.ArgumentTypeError(f"the work {FLUX} takes no checkpoint")
        works = [work for work in works if work not in (other, FLUX)]
    given = {name: getattr(arguments, name) for name in ("dtype", "rounds", "steps", "patience", "swaps", "restarts")}
    given.update(against=arguments.against, narrow=arguments.narrow, checkpoint=checkpoint and str(checkpoint))
    changes = {name: value for name, value in given.items() if value is not None}
    plans = [dataclasses.replace(usual_plan(work, device, family), **changes) for work in works]
    memory = psutil.virtual_memory().total if device == "cpu" else torch.cuda.get_device_properties(device).total_memory
    plans = [dataclasses.replace(plan, depth=depth_that_fits(memory, plan.dtype)) for plan in plans]
    return [dataclasses.replace(plan, size=size) for plan in plans for size in arguments.size or [plan.size]]


def _headline(races: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`replay` on the SD1.5 step, at the top level of the JSON, where programs read it."""
    step = next((each for each in races if (each["work"], each["against"]) == ("sd15", EAGER)), None)
    ours = step and step["contenders"].get(REPLAY)
    if step is None or not ours or "failure" in ours:
        return {}
    eager = step["contenders"][EAGER]
    return {
        "device": step["device"],
        "eager_seconds": eager["seconds"],
        "compiled_seconds": ours["seconds"],
        "relative_error": ours["error"],
        "first_call_seconds": ours["first_seconds"],
        "eager_peak_bytes": eager["peak_bytes"],
        "compiled_peak_bytes": ours["peak_bytes"],
        **{name: ours[name] for name in ("speedup", "guard_milliseconds", "weight_check_milliseconds")},
        **{name: ours["counters"][name] for name in ("graph_calls", "eager_calls", "captures")},
    }
