"""All that follows from a kernel's one declaration."""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import cuda_emulator
import onediff_sd_webui as od
from helpers import as_on_a_gpu, by_engine, error, op_names, record, run_graph
from onediff_sd_webui.cli.benchmark.counting import Counter
from onediff_sd_webui.engines import toolchain
from onediff_sd_webui.engines.native import cpu_builder
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.engines.native.kernel_trials import fault_of
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.graph.ops import OPS
from onediff_sd_webui.kernels import registry
from onediff_sd_webui.kernels.cpp.launches import Cpp, CppLaunches
from onediff_sd_webui.kernels.cuda import nvrtc
from onediff_sd_webui.kernels.cuda.launches import Cuda
from onediff_sd_webui.kernels.fields import Struct, structs_of_entries
from onediff_sd_webui.kernels.registry import DTYPES, KERNELS, LOADED, Loaded
from onediff_sd_webui.kernels.samples import AWKWARD

CPU = torch.device("cpu")
SOURCE = """
struct Rows {
  const float* values;  // or null (never both); struct Rows {
  Size strides[2];

  Size count() const { return 2; }
};

struct Job {
  float *out, *other;
  // A whole line of comment.
  Rows rows[2], last;
  double eps;
};

extern "C" Size on_a_cpu(const Team& team, const Job& job) {}
KERNEL(THREADS, 2) on_a_gpu(Rows job) {}
"""


@pytest.fixture
def toys(monkeypatch):
    monkeypatch.syspath_prepend(folder := str(Path(__file__).parent))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setattr(ENGINES, "loaded", {})
    with mock.patch.dict(KERNELS), mock.patch.dict(OPS), mock.patch.dict(LOADED):
        yield importlib.import_module("toy_kernels")
    del sys.modules["toy_kernels"]


def work(x):
    return (x**3 + torch.sin(x)) ** 2


@pytest.mark.native
def test_on_a_cpu_an_outside_kernel_is_built_tried_and_used_and_a_bad_one_is_left_out_alone(toys, monkeypatch, caplog):
    launched, launch = [], CppLaunches.__call__
    monkeypatch.setattr(CppLaunches, "__call__", lambda *args, **job: launched.append(args[1]) or launch(*args, **job))
    compiled, x = od.compile(work, backend="native"), torch.randn(5, 9)
    assert error(by_engine("native", compiled, x), work(x)) < 1e-6
    names = {op.name for op in compiled.executables[0].runner.program.body.ops}
    assert {"toy_cube", "toy_that_is_wrong"} <= names and set(launched) == {"cube"}
    assert LOADED[CPU, torch.float32].left_out == {"toy_that_is_wrong", "toy_that_crashes", "toy_with_another_struct"}
    assert "on this processor: toy_that_is_wrong in float32 (it did not give torch's result)" in caplog.text
    assert "SIGILL" in caplog.text and "only one of Python and the struct Cube has length" in caplog.text


@pytest.mark.native
def test_on_a_gpu_the_same_declaration_is_built_tried_used_and_counted(toys, emulator, monkeypatch):
    cuda_emulator.install(emulator, monkeypatch.setattr)
    cuda_emulator.build_kernels(emulator, "toys", nvrtc.source("float32"))
    LOADED[CPU, torch.float32] = Loaded(Cuda, module := cuda_emulator.Module(bytes(emulator / "toys.so")))
    assert [each for each in registry.trials_in(Cuda) if "toy" in each] == [f"toy_cube {name}" for name in DTYPES]
    assert fault_of(toys.toy_cube, AWKWARD, torch.float32, CPU) is None

    graph, _, eager = record(work, [x := torch.randn(5, 9)])
    graph, module.launched = as_on_a_gpu(graph, of_engine=[use_cuda_kernels]), []
    assert error(run_graph(graph, [x], []), eager) < 1e-6 and module.launched == ["cube"] and "sin" in op_names(graph)

    counter, on_meta = Counter(), x.to("meta")
    with counter.counting():
        toys.toy_cube(on_meta)
    assert (counter.launches, counter.bytes) == (1, 2 * x.nbytes)


def test_another_kernel_or_another_source_means_another_build(toys):
    with_toys = registry.identity()
    declared = KERNELS.pop("toy_cube")
    without = registry.identity()
    registry.kernel(toys.samples, toys.in_cpp())(declared.reference)
    assert len({with_toys, without, registry.identity()}) == 3


@pytest.mark.native
@pytest.mark.parametrize("trial", registry.trials_in(Cuda))
def test_each_cuda_kernel_passes_its_trial_on_the_emulator(trial, emulator, monkeypatch):
    name, dtype = trial.split()
    cuda_emulator.install(emulator, monkeypatch.setattr)
    module = cuda_emulator.Module(bytes(emulator / f"{dtype}.so"))
    monkeypatch.setitem(LOADED, (CPU, DTYPES[dtype]), Loaded(Cuda, module))
    assert fault_of(KERNELS[name], AWKWARD[:1], DTYPES[dtype], CPU) is None and module.launched


def test_fields_are_put_in_the_structs_own_order():
    job, x = structs_of_entries(SOURCE)["on_a_cpu"], torch.ones(1)
    words = job.in_order({"eps": 0.5, "last": [None, 5, 6], "rows": [x, 1, 2, x, 3, True], "other": None, "out": x})
    assert words == [x, None, x, 1, 2, x, 3, 1, None, 5, 6, 0.5]
    assert structs_of_entries(SOURCE)["on_a_gpu"].size_check == "static_assert(sizeof(Rows) == 24);"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"values": None}, "only one of Python and the struct Rows has strides"),
        ({"values": None, "strides": [1, 2], "width": 3}, "has width"),
        ({"values": None, "strides": [1]}, "Rows.strides takes integer, integer, but Python gave integer"),
        ({"values": None, "strides": [1, 2.0]}, "gave integer, double"),
        ({"values": 0, "strides": [1, 2]}, "takes pointer"),
    ],
)
def test_fields_that_differ_from_the_struct_are_refused(given, cause):
    with pytest.raises(TypeError, match=cause):
        structs_of_entries(SOURCE)["on_a_gpu"].in_order(given)


def test_a_narrow_field_is_refused():
    with pytest.raises(TypeError, match="no float"):
        structs_of_entries(SOURCE.replace("double eps", "float eps"))


@pytest.mark.native
def test_a_struct_that_was_misread_does_not_compile(monkeypatch, tmp_path):
    monkeypatch.setitem(KERNELS["digest"].codes[Cpp].structs, "digest", Struct("Digest", {"out": ("pointer",)}))
    monkeypatch.setattr(registry, "KERNELS", {"digest": KERNELS["digest"]})
    with pytest.raises(RuntimeError, match="static assertion failed"):
        cpu_builder.compile_library(toolchain.kernel_compiler(), tmp_path)
