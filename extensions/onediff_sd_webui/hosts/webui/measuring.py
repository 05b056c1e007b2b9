"""Makes one job's image with and without OneDiff, and compares time, memory and pixels."""

import contextlib
import copy
import dataclasses
import platform
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from modules import paths, processing, shared

from ...modes.presets import PRESETS
from ...modes.registry import levels_in
from ..trials import WARM_UP_STEPS, memory_of, peak_bytes
from . import infotext
from .comparison import Comparison, Trial
from .forks.adapter import Adapter
from .request import Request

_MOST_PAGES = 8
_FOR_EACH_IMAGE = ("images", "infotexts", "all_prompts", "all_negative_prompts", "all_seeds", "all_subseeds")


class _Stage(NamedTuple):
    words: str
    is_on: bool
    is_short: bool = False
    chooses_anew: bool = False


# The short one is first, since another number of steps makes the host encode the prompt again.
_STAGES = (
    _Stage("Warming up", is_on=False, is_short=True),
    _Stage("Preparing OneDiff", is_on=True, chooses_anew=True),
    _Stage("Timing with OneDiff", is_on=True),
    _Stage("Timing without OneDiff", is_on=False),
)


class Measurer:
    def __init__(self, host: Adapter, free_memory: Callable[[], None], summary: Callable[[], str]) -> None:
        self.share_done: float | None = None  # while it runs
        self._states: dict[str, Comparison | str] = {}  # by page; a text while it runs, or if it did not finish
        self._page = ""  # that measured last
        self._host, self._free_memory, self._summary = host, free_memory, summary
        self._tokens: set[str] = set()

    @property
    def is_running(self) -> bool:
        return self.share_done is not None

    def seen_by(self, page: str) -> tuple[Comparison | str | None, float | None]:
        """Its own measurement, with the share that is done if it is running. Another's pictures are private."""
        return self._states.get(page), self.share_done if page == self._page else None

    def forget_failures(self) -> None:
        self._states = {page: each for page, each in self._states.items() if isinstance(each, Comparison)}

    def _note(self, state: Comparison | str) -> None:
        others = [each for each in self._states.items() if each[0] != self._page][-_MOST_PAGES:]
        self._states = {**dict(others), self._page: state}

    def takes(self, token: str) -> bool:
        """Once for each, since the page may send it with the next job too."""
        is_new = bool(token) and token not in self._tokens
        self._tokens.add(token)
        return is_new

    def run(self, p: Any, request: Request, process: Callable[[Any, Request], Any], token: str) -> Any:
        """Returns what the gallery shows. No image is saved. A token is the page's name, a space and any text."""
        self._page = token.rpartition(" ")[0]
        with _last_parameters_kept():
            return self._compare(p, request, process)

    def _compare(self, p: Any, request: Request, process: Callable[[Any, Request], Any]) -> Any:
        processing.fix_seed(p)
        shared.state.job_count = len(_STAGES)
        device, trials, results, summary = torch.device(self._host.device()), [], [], ""
        try:
            for number, stage in enumerate(_STAGES):
                shared.state.textinfo = f"{stage.words} ({number + 1} of {len(_STAGES)})"
                self._note(shared.state.textinfo)
                self.share_done = number / len(_STAGES)
                if not stage.is_on:
                    self._free_memory()  # before the clock starts
                with peak_bytes(device) as peak:
                    start = time.perf_counter()
                    asked = dataclasses.replace(request, enabled=stage.is_on, chooses_anew=stage.chooses_anew)
                    results.append(process(_copy_of(p, stage), asked))
                    seconds = time.perf_counter() - start
                if self._host.is_interrupted():
                    self._note("The measurement was interrupted.")
                    results[-1].images, results[-1].infotexts = [], []  # which nobody asked for
                    return results[-1]
                trials.append(Trial(results[-1].images[0], seconds, peak[0]))
                summary = self._summary() if stage.is_on else summary
        except Exception:
            self._note("The measurement failed. The error is under the gallery.")
            raise
        finally:
            self.share_done = None
        (_, first, fast, plain), (*_, shown, other) = trials, results
        facts = self._facts(p, shown.extra_generation_params, device)
        memory = memory_of(device)
        choice = "Your own choice of modes" if levels_in(request.modes) else PRESETS[request.preset].title
        subject = f"{choice}, at {p.width}x{p.height}."
        self._note(Comparison(fast, plain, first.seconds, *_differences(fast, plain), memory, summary, facts, subject))
        for name in _FOR_EACH_IMAGE:
            setattr(shown, name, [getattr(each, name)[0] for each in (shown, other)])
        return shown

    def _facts(self, p: Any, written: dict[str, Any], device: torch.device) -> dict[str, Any]:
        """Nothing here is typed by the user, or names a file."""
        host = f"{self._host.title} {processing.program_version() or '(version unknown)'}"
        return {
            "WebUI": f"{host} on {platform.system()}, torch {torch.__version__}",
            "Device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "Model": self._host.family() or "unknown",
            "Job": f"{p.width}x{p.height}, batch {p.batch_size}, {p.steps} steps, {p.sampler_name}"
            + (", Hires. fix" if getattr(p, "enable_hr", False) else ""),
            **{key: written[key] for key in infotext.job_keys() if key in written},
        }


@contextlib.contextmanager
def _last_parameters_kept() -> Iterator[None]:
    """The arrow under Generate reads them from this file."""
    file = Path(paths.data_path, "params.txt")
    before = file.read_bytes() if file.is_file() else None
    try:
        yield
    finally:
        if before is None:
            file.unlink(missing_ok=True)
        else:
            file.write_bytes(before)


def _copy_of(p: Any, stage: _Stage) -> Any:
    job = copy.copy(p)
    for name in ("extra_generation_params", "comments", "override_settings"):
        setattr(job, name, dict(getattr(p, name)))
    job.n_iter, job.do_not_save_samples, job.do_not_save_grid = 1, True, True
    if stage.is_short:
        job.steps = job.hr_second_pass_steps = min(p.steps, WARM_UP_STEPS)
        job.denoising_strength = p.denoising_strength and 1.0  # or img2img would round the steps down to none
    return job


def _differences(*trials: Trial) -> tuple[float, int]:
    """The mean and the largest, in levels of 255."""
    first, second = (numpy.asarray(trial.image.convert("RGB"), int) for trial in trials)
    difference = numpy.abs(first - second)
    return float(difference.mean()), int(difference.max())
