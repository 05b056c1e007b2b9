"""Runs in a worker: one contender, which does as it is told and times itself."""

import dataclasses
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from torch import Tensor

from ...cache.graphs import Graphs
from ...engines.registry import AUTO, EAGER, REPLAY
from ...engines.workers.wire import Message, Progress
from ...hosts.python.host import PythonHost
from ...hosts.python.library import compile
from ...reporting import stats
from ...runtime.job import Settings
from ...runtime.model import CompiledModel
from ...runtime.region import Region
from ...runtime.routes import Route
from ...samples.full_size import VAE, Part
from . import floor, peers
from .plan import DTYPES, ENGINES, EXPORTERS, IMAGE, INDUCTOR, MODES, UNBUILT, RacePlan

_GUIDANCE = 7


class Lane:
    def __init__(self, name: str, plan: RacePlan, folder: Path) -> None:
        self._name, self._plan, self._folder = name, plan, folder
        self._device, self._dtype = torch.device(plan.device), getattr(torch, DTYPES[plan.dtype])
        self._parts = [Part(each, plan.narrow, plan.depth) for each in plan.parts]
        self._engine = name if name not in MODES else AUTO if plan.against == EAGER else plan.against
        self._engine = REPLAY if name == UNBUILT else self._engine
        self._runners: list[peers.Runner] = []
        self.result: Tensor | None = None
        if plan.on_gpu:
            torch.cuda.set_device(self._device)

    def prepare(self) -> Message:
        """Writes the weights, and counts the work."""
        total = in_3x3 = 0
        for part in self._parts:
            part.write_weights(self._weights_of(part), self._dtype, self._device, self._plan.checkpoint)
            calls = self._plan.steps if self._plan.work == IMAGE and part.name != VAE else 1
            counted = floor.operations(part, self._plan.size)
            total, in_3x3 = total + calls * counted[0], in_3x3 + calls * counted[1]
        device = torch.cuda.get_device_name() if self._plan.on_gpu else f"CPU, {torch.get_num_threads()} threads"
        size = sum((self._weights_of(part)).stat().st_size for part in self._parts)
        return {"device": device, "operations": total, "operations_in_3x3": in_3x3, "weight_bytes": size}

    def export(self) -> Message:
        self.reload()
        start = time.perf_counter()
        for part in self._parts:
            peers.export(self._name, part, self._inputs(part, 0), self._own_folder(part.name))
        return {"seconds": time.perf_counter() - start}

    def reload(self) -> Message:
        for part in self._parts:
            part.map_weights(self._weights_of(part), self._dtype, self._device)
        return {}

    def start(self) -> Message:
        """From a loaded model, or from an exported one's files, to the first result."""
        caches = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
        os.environ.update({variable: str(self._own_folder(name)) for variable, name in caches.items()})
        if self._name not in EXPORTERS:
            self.reload()
        start = time.perf_counter()
        self._runners = [self._runner(part) for part in self._parts]
        self.call(0)
        return {"seconds": time.perf_counter() - start, "compiles": stats().compiles}

    def call(self, step: int) -> Message:
        inputs = self._inputs(self._parts[0], step)
        self._wait()
        start = time.perf_counter()
        result = self._image(inputs) if self._plan.work == IMAGE else self._runners[0](*inputs)
        self._wait()
        seconds, self.result = time.perf_counter() - start, result.float().cpu().contiguous()
        for job in filter(None, (model.latest for part in self._parts if (model := CompiledModel.of(part.model)))):
            is_the_engine = self._engine == AUTO or job.report.engines == {self._engine}
            if not is_the_engine or job.report.modes != job.settings.modes or stats().eager_calls:
                raise RuntimeError(f"it did not answer every call: {'; '.join(stats().notices[-1:])}")
        return {"seconds": seconds}

    def swap(self) -> Message:
        """The merge is the host's work, whoever runs the model, so it is not timed."""
        compiles = stats().compiles
        for part in self._parts:
            part.merge_a_lora()
        return {**self.call(0), "compiles": stats().compiles - compiles}

    def state(self) -> Message:
        free = torch.cuda.mem_get_info()[0] if self._plan.on_gpu else None
        counters = {name: value for name, value in dataclasses.asdict(stats()).items() if name != "notices"}
        return {"peak_bytes": _peak_bytes(self._device), "free_vram": free, "counters": counters}

    def checks(self) -> Message:
        """Milliseconds in the guards and in the checks of values: just after a step, and with warm caches."""
        part = self._parts[0]
        region, inputs = cast(Region, part.model.forward), self._inputs(part, 0)
        assert region.job is not None
        samples = []
        for _ in range(10):
            start = time.perf_counter()
            call, _, reachable, route = region.router.look_up(
                region.job, region.scope, tuple(inputs), {"added_cond_kwargs": None, "return_dict": False}
            )
            middle = time.perf_counter()
            cast(Route, route).executables[0].arguments(region.job, call.inputs, reachable)
            samples.append((1000 * (middle - start), 1000 * (time.perf_counter() - middle)))
        return {
            f"{name}_milliseconds": {"cold": times[0], "warm": statistics.median(times[1:])}
            for name, times in zip(("guard", "weight_check"), zip(*samples, strict=True), strict=True)
        }

    def peak_rate(self) -> Message:
        return {"rate": floor.peak_rate(self._device, self._dtype, self._own_folder("graphs"))}

    def _runner(self, part: Part) -> peers.Runner:
        if self._name in EXPORTERS:
            return peers.load(self._name, self._own_folder(part.name))
        if self._name == UNBUILT:  # as in the WebUI, the stand-in stays for all steps of an image
            settings = Settings(Graphs(self._own_folder("graphs")), INDUCTOR, began_at=time.perf_counter())
            CompiledModel(part.model, PythonHost()).begin(settings)
        elif self._name in (*ENGINES, *MODES):
            options = {"cache_dir": self._own_folder("graphs"), "wait": True}
            if self._name in MODES and part is self._parts[0]:
                mode, options[mode.name] = MODES[self._name]
            compile(part.model, backend=self._engine, options=options)
            if self._plan.on_gpu and self._engine in (AUTO, "native"):  # as the WebUI lets it, and as the peers get
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
        elif self._name != EAGER:
            return peers.torch_compile(self._name, part, self._plan.on_gpu)
        return part

    def _image(self, inputs: list[Tensor]) -> Tensor:
        """Euler steps with guidance, and then the decoder."""
        (unet, decoder), (doubled, timestep, *prompt), steps = self._runners, inputs, self._plan.steps
        latents = doubled[:1]
        for step in range(steps):
            uncond, cond = unet(latents.repeat(2, 1, 1, 1), timestep * (1 - step / steps), *prompt).chunk(2)
            latents = latents - (uncond + _GUIDANCE * (cond - uncond)) / steps
        return decoder(latents)

    def _inputs(self, part: Part, step: int) -> list[Tensor]:
        return [each.to(self._device, self._dtype) for each in part.inputs(self._plan.size, step)]

    def _weights_of(self, part: Part) -> Path:
        return self._folder / f"{part.name}.weights"

    def _own_folder(self, name: str) -> Path:
        folder = self._folder / self._name / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _wait(self) -> None:
        if self._plan.on_gpu:
            torch.cuda.synchronize()


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_lanes: list[Lane] = []  # this process's one


@torch.no_grad()
def handle(message: Message, _blocks: list[bytearray], _report: Progress) -> tuple[Message, list[Any]]:
    if not _lanes:
        _lanes.append(Lane(message["name"], RacePlan(**message["plan"]), Path(message["folder"])))
    lane = _lanes[0]
    reply = getattr(lane, message["do"])(*message["arguments"])
    result, lane.result = lane.result, None
    return reply, [] if result is None else [result.numpy().tobytes()]
