"""Counts the tasks of SD1.5's layers for more threads than the machine may have. No task is run."""

import ctypes
import math
import sys

import pytest
import torch

from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.kernels import scratch
from onediff_sd_webui.kernels.cpp import launches
from onediff_sd_webui.kernels.declared.attention import native_attention
from onediff_sd_webui.kernels.declared.convolution import native_conv
from onediff_sd_webui.kernels.declared.int8 import native_int8_linear
from onediff_sd_webui.kernels.declared.linear import native_linear

pytestmark = [pytest.mark.native, pytest.mark.skipif(sys.platform != "linux", reason="it stands in for GOMP_parallel")]
LEVELS = {64: 320, 32: 640, 16: 1280, 8: 1280}  # the channels for each side of the latents
TASKS_IN_A_JOB = 3  # that word of the struct in `team.h`


def layers_at(side, channels):
    tokens, image = torch.empty(2, side * side, channels), torch.empty(2, side, side, channels).permute(0, 3, 1, 2)
    heads = tokens.unflatten(-1, (8, -1)).transpose(1, 2)
    yield "linear", native_linear, (tokens, torch.empty(channels, channels), None, False, None)
    yield "GEGLU", native_linear, (tokens, torch.empty(8 * channels, channels), None, True, None)
    yield "int8", native_int8_linear, (tokens, torch.empty(channels, channels), None, False, None)
    if side > 8:  # which has too few tiles and queries to divide
        yield "3x3", native_conv, (image, torch.empty(channels, channels, 3, 3), None, 1, None, False, False, None)
        yield "attention", native_attention, (heads, heads, heads, None)


@pytest.mark.parametrize(("threads", "least_share"), [(8, 0.75), (16, 0.75), (64, 0.6)])
def test_each_layer_keeps_the_threads_busy(threads, least_share, cache_dir, monkeypatch):
    assert ENGINES["native"].load_kernels(Graphs(cache_dir), torch.device("cpu")) is None
    tasks, shares = [], {}
    entry_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int64), ctypes.c_uint, ctypes.c_uint)
    entry = entry_type(lambda _member, job, *_: tasks.append(job[TASKS_IN_A_JOB]))
    monkeypatch.setattr(launches, "openmp_entry", lambda: ctypes.cast(entry, ctypes.c_void_p).value)
    monkeypatch.setattr(launches, "idle_teams", [])
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for side, channels in LEVELS.items():
        for name, kernel, arguments in layers_at(side, channels):
            kernel.on_its_code(*arguments)
            shares[name, side] = (count := tasks.pop()) / (threads * math.ceil(count / threads))
    scratch.release_scratch()
    assert {layer: share for layer, share in shares.items() if share < least_share} == {}
