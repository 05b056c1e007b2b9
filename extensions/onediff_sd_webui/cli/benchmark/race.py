"""Runs one work. Contenders that do not fit in memory together race in heats, each of which has the baseline.

Latents and timestep are new on each call, and equal for cond and uncond. The prompt stays, as in sampling. A first
result includes any export and build, and for our engines the eager call that verifies them. A warm start is the same in
a new process, with the caches kept. A LoRA swap is one call after a merge, less the median call, so it can be negative.
"""

import contextlib
import dataclasses
import importlib.util
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import psutil

from ...engines.diagnosis import EngineFailure
from ...engines.workers.process import Worker
from .plan import ENGINES, EXPORTERS, FROZEN, IMAGE, MODES, TUNED, RacePlan

Figures = dict[str, Any]
_SPARE_BYTES = 2 << 30
_GPU_WARM_UP = 4  # calls, which cover everyone's CUDA graph captures
_SWAP_IS_FOLLOWED = 0.25  # if the error is under this share of what the LoRA changed


class _Entrant:
    def __init__(self, name: str, plan: RacePlan, folder: Path) -> None:
        self.name, self._patience = name, plan.patience
        self._introduction = {"name": name, "plan": dataclasses.asdict(plan), "folder": str(folder)}
        self._worker: Worker | None = None

    def do(self, action: str, *arguments: Any) -> Figures:
        self._worker = self._worker or Worker(f"{__package__}.lane")
        request = {**self._introduction, "do": action, "arguments": arguments}
        reply, blocks = self._worker.ask(request, patience=self._patience)
        return {**reply, "result": numpy.frombuffer(blocks[0], numpy.float32)} if blocks else reply

    def close(self) -> None:
        """The next action starts a new process."""
        if self._worker is not None:
            self._worker.close()
        self._worker = None


class Race:
    def __init__(self, plan: RacePlan, names: Sequence[str], on_progress: Callable[[str], None]) -> None:
        """`on_progress` is told of each of the `stages` as it begins."""
        self._plan, self._on_progress = plan, on_progress
        self._names = [name for name in dict.fromkeys(names) if name != plan.against]
        self._figures: dict[str, Figures] = {name: {} for name in (plan.against, *self._names)}
        self._baseline_seconds: list[float] = []
        self._heat: list[_Entrant] = []
        self._rates: list[float] = []
        self.stages = 2 + len(self._names) * (2 + plan.rounds)

    def run(self) -> Figures:
        """Raises EngineFailure if the baseline cannot run."""
        with tempfile.TemporaryDirectory(prefix="onediff-bench-") as folder, contextlib.ExitStack() as cleanup:
            self._folder = Path(folder)
            self._baseline, *entrants = [_Entrant(name, self._plan, self._folder) for name in self._figures]
            for entrant in (self._baseline, *entrants):
                cleanup.callback(entrant.close)
            self._on_progress("writing the weights")
            self._facts = self._baseline.do("prepare")
            self._baseline.close()
            self._start_baseline()
            for entrant in entrants:
                if self._heat and not self._has_room_for(entrant.name):
                    self._run_heat()
                self._start(entrant)
            self._run_heat()
        self._figures[self._plan.against]["seconds"] = _spread(self._baseline_seconds)
        rate, total, in_3x3 = max(self._rates), self._facts["operations"], self._facts["operations_in_3x3"]
        floor = {"peak_rate": rate, "seconds": total / rate, "seconds_with_winograd": (total - 0.75 * in_3x3) / rate}
        for figures in self._figures.values():
            if "seconds" in figures:
                figures["share_of_floor"] = floor["seconds_with_winograd"] / figures["seconds"]["median"]
        plan = {"title": self._plan.title, **dataclasses.asdict(self._plan)}
        return {**plan, **self._facts, "floor": floor, "contenders": self._figures}

    def _start_baseline(self) -> None:
        self._on_progress(f"starting {self._plan.against}")
        first = self._baseline.do("start")
        self._warm_up(self._baseline)
        self._figures[self._plan.against].update(
            first_seconds=first["seconds"], peak_bytes=self._baseline.do("state")["peak_bytes"]
        )
        if self._plan.swaps:
            self._swapped = self._baseline.do("swap")["result"]
            self._unswapped = first["result"]
            self._baseline.do("reload")

    def _start(self, entrant: _Entrant) -> None:
        self._on_progress(f"starting {entrant.name}")
        figures, exporting = self._figures[entrant.name], 0.0
        if entrant.name in EXPORTERS and importlib.util.find_spec(EXPORTERS[entrant.name]) is None:
            figures["failure"] = 'it is not installed; run pip install ".[peers]"'
        elif entrant.name in EXPORTERS and (self._plan.on_gpu or self._plan.dtype != "fp32"):
            figures["failure"] = "it is raced only in fp32 on a CPU"
        elif entrant.name in MODES and MODES[entrant.name][0].spans_steps and self._plan.work != IMAGE:
            figures["failure"] = "it is raced only on a whole image"
        else:
            with self._failure_noted(entrant):
                if entrant.name in EXPORTERS:
                    exporting = entrant.do("export")["seconds"]
                    entrant.close()  # so that its peak memory is that of running
                figures["first_seconds"] = exporting + entrant.do("start")["seconds"]
                self._warm_up(entrant)
                self._heat.append(entrant)

    def _warm_up(self, entrant: _Entrant) -> None:
        for _ in range(_GPU_WARM_UP if self._plan.on_gpu else 0):
            entrant.do("call", 0)

    def _has_room_for(self, name: str) -> bool:
        weights = self._facts["weight_bytes"]
        if self._plan.on_gpu:
            return bool(self._baseline.do("state")["free_vram"] > 1.5 * weights + _SPARE_BYTES)
        own = weights * (1.3 if name in (*EXPORTERS, FROZEN, TUNED) else 0.3)
        # The shared weights count as available, though every turn needs them.
        return bool(psutil.virtual_memory().available - weights > own + _SPARE_BYTES)

    def _run_heat(self) -> None:
        turns: dict[str, list[tuple[float, float, float]]] = {entrant.name: [] for entrant in self._heat}
        for step in range(1, self._plan.rounds + 1) if self._heat or not self._baseline_seconds else ():
            baseline = self._baseline.do("call", step)
            self._baseline_seconds.append(baseline["seconds"])
            for entrant in list(self._heat):
                self._on_progress(f"timing {entrant.name}")
                with self._failure_noted(entrant):
                    turn = entrant.do("call", step)
                    error = _error(turn["result"], baseline["result"])
                    turns[entrant.name].append((turn["seconds"], baseline["seconds"] / turn["seconds"], error))
            self._rates.append(self._baseline.do("peak_rate")["rate"])
        for entrant in self._heat:
            seconds, speedups, errors = zip(*turns[entrant.name], strict=True)
            worst = float(numpy.max(errors))  # unlike Python's, this keeps a NaN
            self._figures[entrant.name].update(seconds=_spread(seconds), speedup=_spread(speedups), error=worst)
        for entrant in self._heat[::-1]:  # the peers first, since they hold the most memory
            self._on_progress(f"swapping and restarting {entrant.name}")
            with self._failure_noted(entrant):
                self._finish(entrant, self._figures[entrant.name])
            self._retire(entrant)

    def _finish(self, entrant: _Entrant, figures: Figures) -> None:
        state = entrant.do("state")
        figures["peak_bytes"] = state["peak_bytes"]
        if entrant.name in MODES:
            figures["counters"] = state["counters"]
        elif entrant.name in ENGINES:
            figures.update(counters=state["counters"], **(entrant.do("checks") if self._plan.work == "sd15" else {}))
        if self._plan.swaps and entrant.name in EXPORTERS:
            figures["follows_a_lora"] = False  # its weights are in its own files
        elif self._plan.swaps:
            swap = entrant.do("swap")
            if entrant.name in MODES:  # whose own error may be as large as the LoRA's effect
                limit = _error(swap["result"], self._unswapped)
            else:
                limit = _SWAP_IS_FOLLOWED * _error(self._unswapped, self._swapped)
            figures["follows_a_lora"] = _error(swap["result"], self._swapped) < limit
            figures.update(swap_seconds=swap["seconds"] - figures["seconds"]["median"], swap_compiles=swap["compiles"])
        if self._plan.restarts:
            entrant.close()
            restart = entrant.do("start")
            figures.update(warm_start_seconds=restart["seconds"], warm_start_compiles=restart["compiles"])

    @contextlib.contextmanager
    def _failure_noted(self, entrant: _Entrant) -> Iterator[None]:
        try:
            yield
        except EngineFailure as error:
            self._figures[entrant.name]["failure"] = error.finding.cause
            self._retire(entrant)

    def _retire(self, entrant: _Entrant) -> None:
        entrant.close()
        self._heat = [each for each in self._heat if each is not entrant]
        shutil.rmtree(self._folder / entrant.name, ignore_errors=True)


def _error(actual: Any, expected: Any) -> float:
    return float(numpy.linalg.norm(actual.astype(float) - expected) / numpy.linalg.norm(expected.astype(float)))


def _spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}
