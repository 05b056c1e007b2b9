"""Times the C++ kernels from the system's compiler against those from `install compiler`, at SD1.5's sizes.

They take turns on one thread, by its CPU time. The status is 1 if the private compiler's are over 10% slower anywhere.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch

from onediff_sd_webui.engines import private_compiler, toolchain
from onediff_sd_webui.engines.libraries import open_library
from onediff_sd_webui.engines.native.cpu_builder import compile_library
from onediff_sd_webui.kernels.cpp.launches import Cpp
from onediff_sd_webui.kernels.declared.attention import native_attention
from onediff_sd_webui.kernels.declared.convolution import native_conv
from onediff_sd_webui.kernels.declared.linear import native_linear
from onediff_sd_webui.kernels.registry import LOADED, Loaded

LIMIT = 1.1


def linear(rows, depth, width, gated=False):
    return native_linear, (torch.randn(rows, depth), torch.randn(width, depth), torch.randn(width), gated, None)


def convolution(channels, side):
    x = torch.randn(2, channels, side, side).contiguous(memory_format=torch.channels_last)
    return native_conv, (x, torch.randn(channels, channels, 3, 3), torch.randn(channels), 1, None, False, False, None)


def attention(heads, queries, keys, size):
    return native_attention, (*(torch.randn(1, heads, each, size) for each in (queries, keys, keys)), None)


CASES = {
    "linear 8192 x 320 x 320": lambda: linear(8192, 320, 320),
    "GEGLU 2048 x 640 x 5120": lambda: linear(2048, 640, 5120, gated=True),
    "linear 512 x 5120 x 1280": lambda: linear(512, 5120, 1280),
    "convolution 320 at 64 px": lambda: convolution(320, 64),
    "convolution 640 at 32 px": lambda: convolution(640, 32),
    "convolution 1280 at 16 px": lambda: convolution(1280, 16),
    "convolution 1280 at 8 px": lambda: convolution(1280, 8),
    "attention 4096 x 4096 x 40": lambda: attention(1, 4096, 4096, 40),
    "attention 1024 x 1024 x 80": lambda: attention(8, 1024, 1024, 80),
    "attention 4096 x 77 x 40": lambda: attention(8, 4096, 77, 40),
}


def built_by(compiler, target):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        content = compile_library(compiler, Path(folder), target)
    print(f"{compiler} built them in {time.perf_counter() - began:.1f} s")
    return Loaded(Cpp, open_library(content))


def best_times(builds, kernel, arguments, seconds):
    times, end = [[] for _ in builds], time.thread_time() + seconds
    while time.thread_time() < end or len(times[0]) < 3:
        for build, own in zip(builds, times, strict=True):
            LOADED[torch.device("cpu"), torch.float32] = build
            began = time.thread_time()
            kernel.on_its_code(*arguments)
            own.append(time.thread_time() - began)
    return list(map(min, times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each case")
    parser.add_argument("--target", default="native", help="as for -march")
    options = parser.parse_args()
    if not (toolchain.cpp_compiler() and private_compiler.installed_at()):
        parser.error("it needs g++, and onediff-webui install compiler")
    torch.set_num_threads(1)
    builds = [built_by(each, options.target) for each in (toolchain.cpp_compiler(), str(private_compiler.program()))]
    print(f"{'ms':<28} {'system':>8} {'private':>8}")
    ratios = []
    for name, case in CASES.items():
        system, private = best_times(builds, *case(), options.seconds)
        ratios.append(private / system)
        print(f"{name:<28} {system * 1e3:8.1f} {private * 1e3:8.1f} {ratios[-1]:6.2f}", flush=True)
    return int(max(ratios) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
