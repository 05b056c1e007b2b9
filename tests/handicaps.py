"""Decides who wins `auto`'s comparison in a real host, whatever else the machine is doing. The probes get a copy."""

import contextlib
import functools
import time
from unittest.mock import patch

from onediff_sd_webui.cache import measurements
from onediff_sd_webui.engines.native import engine as native
from onediff_sd_webui.modes.int8 import trial as int8_trial
from onediff_sd_webui.runtime import hearing, job, rehearsal
from onediff_sd_webui.runtime.executable import Executable

_REPEAT, _OUTPUTS = rehearsal.Rehearsal.run, Executable.outputs


@contextlib.contextmanager
def _undisturbed(repeat, by_block):
    with (
        patch.object(rehearsal.Rehearsal, "run", repeat),
        patch.object(hearing, "LONGEST_STEP", 0 if by_block else 1e9),
        patch.object(measurements, "_processor_seconds_of_others", lambda: 0),
    ):
        yield


def losing(engines=(), by_block=False):
    """Each repetition really runs, and is then given a time: 1 s for the host, 2 s on these engines, or else 0.5 s."""

    def with_a_given_time(self, function):
        self._job.report.engines.clear()
        _REPEAT(self, function)
        ran = self._job.report.engines
        return rehearsal.Lap(*[2 if ran & set(engines) else 0.5 if ran else 1] * 2)

    return _undisturbed(with_a_given_time, by_block)


@contextlib.contextmanager
def every_engine_slowed(by_block=False):
    """On the real clock: each graph takes five times as long, and 50 ms more."""

    def slowly(*args):
        start, outputs = time.perf_counter(), _OUTPUTS(*args)
        time.sleep(0.05 + 4 * (time.perf_counter() - start))
        return outputs

    with _undisturbed(_REPEAT, by_block), patch.object(Executable, "outputs", slowly):
        yield


@contextlib.contextmanager
def at_any_size():
    with patch.object(job, "SMALLEST_MODEL", 0), patch.object(native, "SMALLEST_MODEL_FOR_AUTO", 0):
        yield


@functools.cache
def let_onediff_win():
    """From now on. So does int8, which loses on a processor with bf16 instructions if the model is in bf16."""
    int8_trial.LEAST_GAIN = 0
    (for_good := losing()).__enter__()
    return for_good
