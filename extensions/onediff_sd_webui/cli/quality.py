"""`quality`: how far each approximate mode moves the picture, beside its rivals in the same time."""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy
from PIL import Image
from skimage.metrics import structural_similarity
from tqdm import tqdm

from ..hosts.diffusers import loading
from ..hosts.diffusers.pipelines import compile_pipe, modes_used
from ..modes.base import Level
from ..modes.registry import MODES
from .drawing import pipeline_for
from .sheet import contact_sheet
from .table import format_table

_PICTURES_ON_A_SHEET = 12
_BEST_PSNR = 100.0  # for equal pictures
_WARM_UP_STEPS = 10  # with fewer, the step cache is off
_THRESHOLDS = (0.05, 0.08, 0.1, 0.15, 0.2, 0.3)  # of diffusers' first-block cache


@dataclasses.dataclass
class _Way:
    label: str
    steps: int
    images: list[Image.Image]
    seconds: float


class _Trial:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._pipe, self._given = pipeline_for(arguments)
        self._given.update(loading.make_ancestral(self._pipe) if arguments.ancestral else {})
        self._pipe.set_progress_bar_config(disable=True)
        self._backend, self._seeds = arguments.backend, range(arguments.seeds)

    def draw(self, label: str, modes: dict[str, Level], steps: int) -> _Way | None:
        """None where the mode stayed off."""
        compile_pipe(self._pipe, backend=self._backend, options={"wait": True, **modes})
        size = loading.batch_size(self._pipe)
        batches = [self._seeds[start : start + size] for start in range(0, len(self._seeds), size)]
        with loading.explaining("the model could not make an image"):
            for batch in {len(each): each for each in batches}.values():
                loading.draw(self._pipe, batch, min(steps, _WARM_UP_STEPS), **self._given)
            if not any(MODES[name].spans_steps for name in modes) and modes_used(self._pipe) != modes:
                return None
            images, start = [], time.perf_counter()
            for batch in tqdm(batches, desc=label, leave=False, disable=None):
                images += loading.draw(self._pipe, batch, steps, **self._given)
        return _Way(label, steps, images, time.perf_counter() - start) if modes_used(self._pipe) == modes else None

    def draw_with_diffusers_cache(self, steps: int) -> list[_Way]:
        """At each threshold, on top of our graphs. None for a model that it does not support."""
        ways = []
        for threshold in _THRESHOLDS if loading.takes_a_first_block_cache(self._pipe) else ():
            with loading.first_block_cache(self._pipe, threshold):
                ways.append(self.draw(f"diffusers' cache, {threshold}", {}, steps))
        return [way for way in ways if way]


def run(arguments: argparse.Namespace) -> int:
    """Raises CannotLoad."""
    trial, steps = _Trial(arguments), arguments.steps
    exact = trial.draw("exact", {}, steps)
    assert exact is not None
    ways: list[_Way | None] = [exact]
    caches = trial.draw_with_diffusers_cache(steps)
    for name, mode in MODES.items():
        for level in mode.levels[1:]:
            label = mode.title.lower() + ("" if mode.is_switch else f", {level}")
            ways.append(way := trial.draw(label, {name: level}, steps))
            if way and mode.spans_steps:
                fewer = min(steps, math.ceil(steps * way.seconds / exact.seconds))  # the doubt goes to the rival
                ways.append(trial.draw(f"exact, {fewer} steps", {}, fewer))
                slower = [each for each in caches if each.seconds >= way.seconds] or caches[:1]
                ways += slower[-1:]
    drawn = [way for way in ways if way is not None]
    rows = [_figures(way, exact) for way in drawn]
    cells = [
        (row["label"], f"{row['speedup']:.2f}x", f"{row['psnr']:.1f}", f"{row['ssim']:.3f}", f"{row['worst_ssim']:.3f}")
        for row in rows
    ]
    table = format_table([("", "Speed", "Mean PSNR, dB", "Mean SSIM", "Worst SSIM"), *cells])
    print(f"{arguments.seeds} seeds, {steps} steps\n{table}", file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(json.dumps({"model": arguments.model, "seeds": arguments.seeds, "ways": rows}, indent=2))
    if arguments.sheet:
        with loading.explaining(f"{arguments.sheet} cannot be written"):
            contact_sheet([(way.label, way.images[:_PICTURES_ON_A_SHEET]) for way in drawn]).save(arguments.sheet)
    return 0


def _figures(way: _Way, exact: _Way) -> dict[str, Any]:
    psnr, ssim = likeness(way.images, exact.images)
    figures: dict[str, Any] = {"psnr": numpy.mean(psnr), "ssim": numpy.mean(ssim), "worst_ssim": min(ssim)}
    timed = {"steps": way.steps, "seconds": way.seconds, "speedup": exact.seconds / way.seconds}
    return {"label": way.label, **timed, **{name: float(value) for name, value in figures.items()}}


def likeness(images: Sequence[Image.Image], references: Sequence[Image.Image]) -> tuple[list[float], list[float]]:
    """Each image's PSNR, and each one's SSIM."""
    pairs = [
        [numpy.asarray(each.convert("RGB"), float) for each in pair] for pair in zip(images, references, strict=True)
    ]
    errors = [float(numpy.mean((image - reference) ** 2)) for image, reference in pairs]
    psnr = [10 * math.log10(255**2 / error) if error else _BEST_PSNR for error in errors]
    return psnr, [float(structural_similarity(*pair, data_range=255, channel_axis=2)) for pair in pairs]
