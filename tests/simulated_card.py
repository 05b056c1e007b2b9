"""A card with a queue and a clock of its own. Graphs really run, on the CPU, and are charged the times given here."""

import contextlib
import math
from types import SimpleNamespace

import torch

from onediff_sd_webui.cache import measurements
from onediff_sd_webui.capture import host
from onediff_sd_webui.engines.base import Engine, Standing
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.engines.registry import EAGER, ENGINES
from onediff_sd_webui.engines.replay import engine as replay
from onediff_sd_webui.runtime import compile as compiling
from onediff_sd_webui.runtime import job as jobs
from onediff_sd_webui.runtime import rehearsal
from onediff_sd_webui.runtime.executable import Executable
from onediff_sd_webui.runtime.region import Region
from onediff_sd_webui.runtime.routes import Scope

WEIGHTS_IN_A_BLOCK = 4


class SimulatedGraph:
    """Like a CUDA graph, it rereads the memory that it captured and overwrites the same outputs."""

    def __init__(self, work, pool):
        self.work, self.pool = work, pool
        self.outputs = [torch.full_like(output, float("nan")) for output in work()]

    def replay(self):
        for output, value in zip(self.outputs, self.work(), strict=True):
            output.copy_(value)


class Favourite(Engine):
    """In the place of `native`. Its results differ from `replay`'s in the last bits."""

    def standing(self, task):
        return Standing.FAVOURITE


class Card:
    """Each cost is that of one block, in milliseconds: (the processor's launching, the card's work)."""

    host, native, replay = (1.0, 1.0), (0.5, 0.6), (0.7, 0.9)
    plain_layout = None  # `native` without channels-last; None: as with it
    copying = 0.02  # for the card, into and out of one capture
    free, used = 8 << 30, 1 << 30

    def __init__(self, patch):
        self.graphs, self.ran = [], []
        self._now = self._done_at = 0.0
        self._running, self._is_captured = None, False
        self._install(patch)

    def seconds(self, work):
        return self.timed(work)[2]

    def charge(self, launching, working):
        self._now += launching / 1000
        self._done_at = max(self._done_at, self._now - launching / 1000) + working / 1000

    def wait(self, _devices=()):
        self._now = max(self._now, self._done_at)

    def timed(self, work):
        self.wait()
        start, result = self._now, work()
        launching = self._now - start
        self.wait()
        return result, launching, self._now - start

    def is_idle(self):
        return self._done_at <= self._now

    def free_bytes(self):
        return self.free

    def used_bytes(self):
        return self.used

    def return_cached_memory(self):
        pass

    def warm_up(self, work):
        return work()

    def capture(self, work, sibling):
        self.graphs.append(graph := SimulatedGraph(work, sibling.pool if sibling else object()))
        return graph, graph.outputs

    @contextlib.contextmanager
    def replaying(self):
        self._is_captured = True
        self.charge(0.05, self.copying)
        yield
        self._is_captured = False

    def _charged(self, routine):
        def run(*args):
            executable = self._running
            has_plain_layout = executable.engine == "native" and not executable.lineup.channels_last
            launching, working = (has_plain_layout and self.plain_layout) or getattr(self, executable.engine)
            blocks = len(executable._binding.weight_slots) // WEIGHTS_IN_A_BLOCK
            self.charge(0 if self._is_captured else blocks * launching, blocks * working)
            return [each * (1 + 1e-6 * (executable.engine == "native")) for each in routine(*args)]

        run.peak_bytes = routine.peak_bytes
        return run

    def _install(self, patch):
        outputs, answer, prepare = Executable.outputs, Region.answer, Program.__init__

        def outputs_of(executable, *args):
            self._running = executable
            self.ran.append(executable.engine)
            return outputs(executable, *args)

        def answer_of(region, job, *args):
            if job.lineup.engine == EAGER and region.scope is Scope.BLOCK:
                self.ran.append(EAGER)
                self.charge(*self.host)
            return answer(region, job, *args)

        def prepare_for_the_card(program, graph):
            prepare(program, graph)
            program.capture_device, program.body = torch.device("cpu"), self._charged(program.body)
            program.ways = {shares: self._charged(each) for shares, each in program.ways.items()}

        for module in (measurements, rehearsal):
            patch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: self._now))
        patch.setattr(measurements, "_wait_for", self.wait)
        patch.setattr(compiling, "timed", lambda work, _: self.timed(work)[::2])
        patch.setattr(host, "_LIBRARIES", {*host._LIBRARIES, __name__})  # or its own code would be foreign
        patch.setattr(jobs, "SMALLEST_MODEL", 0)
        patch.setattr(replay, "CudaDevice", lambda _: self)
        patch.setattr(ENGINES, "loaded", {"native": Favourite("native")})
        patch.setattr(Program, "__init__", prepare_for_the_card)
        patch.setattr(Executable, "outputs", outputs_of)
        patch.setattr(Executable, "turns_images", property(lambda _: self.plain_layout is not None))
        patch.setattr(Region, "answer", answer_of)

    @property
    def bytes_in_captures(self):
        pools = ENGINES["replay"]._pools.values()
        return ENGINES.bytes_held + sum(x.capture.bytes for pool in pools for x in pool._members if x.capture)

    def hosts_step(self, blocks):
        return math.fsum([max(self.host)] * blocks) / 1000
