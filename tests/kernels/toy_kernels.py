"""Kernels from outside the package. Each is one declaration and its pattern, beside the sources in `toy/`."""

from pathlib import Path

import torch

from onediff_sd_webui.kernels.cpp.launches import FP32, Cpp
from onediff_sd_webui.kernels.cuda.launches import Cuda, parts_of
from onediff_sd_webui.kernels.registry import kernel

SOURCES = Path(__file__).parent / "toy"


def samples(make):
    return [(make.tokens(),)]


def in_cpp(entry="cube", **changed):
    def launch(launches, x):
        out = launches.result(*x.shape)
        launches(entry, **{"out": out, "x": launches.dense(x, *x.shape), "count": x.numel(), **changed})
        return out

    return Cpp(SOURCES / "cube.h", launch, FP32)


def in_cuda(launch, x):
    out = x.new_empty(x.shape)
    launch("cube", (parts_of(x.numel(), 128), 1), (128, 1), out=out, x=launch.operand(x, *x.shape), count=x.numel())
    return out


@kernel(samples, in_cpp(), Cuda(SOURCES / "cube.cu", in_cuda))
def toy_cube(x):
    return x * x * x


@toy_cube.stands_for("pow")
def a_third_power(node):
    return node.args[:1] if node.args[1:] == (3,) else None


@kernel(samples, in_cpp())
def toy_that_is_wrong(x):
    return torch.sin(x)


toy_that_is_wrong.stands_for("sin")(lambda node: node.args)


@kernel(samples, in_cpp("crash"))
def toy_that_crashes(x):
    return x * x * x


@kernel(samples, in_cpp(length=1))
def toy_with_another_struct(x):
    return x * x * x
