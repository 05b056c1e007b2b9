"""NVRTC for real, and the other calls into NVIDIA's libraries against the headers that ship in their wheels."""

import ctypes
import os
import re
import struct
import sys
from pathlib import Path

import pytest
import torch

from cubins import needs_in
from onediff_sd_webui.kernels.cuda import cublas, cudnn, driver, libraries, nvrtc
from onediff_sd_webui.kernels.cuda.launches import Cuda
from onediff_sd_webui.kernels.registry import DTYPES, codes_in

CHIPS = {"12": (70, 75, 86, 89, 90), "13": (75, 80, 86, 89, 90, 100, 120)}
REGISTERS_OF_AN_SM, LEAST_SHARED_BYTES = 64 << 10, 64 << 10  # the second on sm_75
ENTRIES = [name for code in codes_in(Cuda) for name in code.structs]


def compiler_of(major):
    files = libraries.files_of("nvrtc", major)
    if not files:
        is_expected = major == "13" or (torch.version.cuda or "").startswith(major)
        (pytest.fail if is_expected and os.environ.get("ONEDIFF_TEST_ALL_ENGINES") else pytest.skip)(
            f"no NVRTC {major}"
        )
    return nvrtc.Compiler(files[0])


@pytest.mark.parametrize(("major", "chip"), [(major, chip) for major, chips in CHIPS.items() for chip in chips])
def test_the_kernels_compile_without_spills_and_two_blocks_of_a_group_norm_fit_an_sm(major, chip):
    compiler = compiler_of(major)
    for dtype in DTYPES:
        cubin = compiler.compile(dtype, chip)
        needs = needs_in(cubin)
        assert {name: each.stack_bytes for name, each in needs.items()} == dict.fromkeys(ENTRIES, 0)
        for each in (needs["group_moments"], needs["group_normalise"]):
            assert 2 * 512 * each.registers <= REGISTERS_OF_AN_SM and 0 < 2 * each.shared_bytes <= LEAST_SHARED_BYTES


@pytest.mark.parametrize("major", CHIPS)
def test_bf16_is_rounded_by_one_instruction_where_there_is_one(major):
    assert b"cvt.rn.bf16.f32" in compiler_of(major).compile("bfloat16", 990)


@pytest.mark.parametrize("major", CHIPS)
def test_a_later_chip_gets_ptx_which_has_wide_loads_and_no_atomics(major):
    ptx = compiler_of(major).compile("float16", 990).decode()
    kernels = ptx.split(".entry ")[1:]
    assert len(kernels) == len(ENTRIES) and ptx.endswith("\0")
    assert not re.search(r"\b(atom|red)\.|\.local", ptx)
    assert all(re.search(r"ld\.global\.(nc\.)?(v4\.[ub]32|v2\.[ub]64)", kernel) for kernel in kernels)


def test_a_compile_that_fails_says_why(monkeypatch):
    compiler = compiler_of("13")
    with pytest.raises(libraries.NvidiaError, match="too old"):
        compiler.compile("float16", 30)
    monkeypatch.setattr(nvrtc, "source", lambda _: "int x = nonsense;")
    with pytest.raises(libraries.NvidiaError, match="nonsense"):
        compiler.compile("float16", 86)


@pytest.mark.parametrize(
    ("stem", "major", "right", "others"),
    [
        ("nvrtc", "12", "torch/lib/nvrtc64_120_0.dll", ["nvrtc-builtins64_121.dll", "caffe2_nvrtc.dll"]),
        ("nvrtc", "13", "torch/lib/nvrtc64_130_0.dll", ["nvrtc64_130_0.alt.dll", "nvrtc64_120_0.dll"]),
        ("nvrtc", "12", "torch/lib/libnvrtc-b51b459d.so.12", ["libnvrtc-builtins.so.12.1"]),
        ("nvrtc", "11", "nvidia/cuda_nvrtc/lib/libnvrtc.so.11.2", ["libnvrtc.alt.so.11"]),
        ("nvrtc", "13", "nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll", []),
        ("nvrtc-builtins", r"\d\d", "torch/lib/nvrtc-builtins64_121.dll", ["nvrtc64_120_0.dll"]),
        ("cublasLt", "12", "torch/lib/cublasLt64_12.dll", ["cublas64_12.dll"]),
        ("cudnn", "8", "torch/lib/cudnn64_8.dll", ["cudnn_ops_infer64_8.dll"]),
        ("cudnn", "9", "nvidia/cudnn/lib/libcudnn.so.9", ["libcudnn_cnn.so.9"]),
    ],
)
def test_a_library_is_found_as_each_build_of_torch_names_it(stem, major, right, others, tmp_path, monkeypatch):
    file = tmp_path / "Ünï [x]" / right
    file.parent.mkdir(parents=True)
    for name in (file.name, *others):
        file.with_name(name).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "Ünï [x]")])
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "Ünï [x]" / "torch" / "__init__.py"))
    assert libraries.files_of(stem, major) == [file]


def header_text(*patterns):
    files = [file for entry in sys.path for each in patterns for file in Path(entry).glob(f"nvidia/*/include/{each}")]
    if not all(any(file.match(each) for file in files) for each in patterns):
        pytest.skip("only a CUDA build of torch brings these headers along")
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", "\n".join(file.read_text("utf-8") for file in files), flags=re.DOTALL)


def letter_of(parameter, text):
    if "*" in parameter or "[" in parameter:
        return "p"
    kind = parameter.replace("const ", "").split()[0]
    if re.search(rf"typedef[\w\s]+\*\s*{kind}\b", text):
        return "p"
    if kind in ("size_t", "int64_t", "uint64_t"):
        return "q"
    assert kind in ("int", "unsigned", "CUdevice") or re.search(rf"(}}|typedef enum \w+)\s*{kind}\b", text), kind
    return "i"


@pytest.mark.parametrize(
    ("module", "headers"),
    [
        (nvrtc, ["nvrtc.h"]),
        (driver, ["cuda.h"]),
        (cublas, ["cublasLt.h", "cublas_api.h", "library_types.h", "driver_types.h"]),
        (cudnn, ["cudnn*.h", "driver_types.h"]),
    ],
)
def test_prototypes_and_constants_are_those_of_the_headers(module, headers):
    text = header_text(*headers)
    for name, letters in module.PROTOTYPES.items():
        plain = name.removesuffix("_v2")
        renamed = re.search(rf"#define\s+{plain}\s+(\w+_v\d)\b", text)
        assert name == (renamed[1] if renamed else plain)
        parameters = re.search(rf"\b{plain}\s*\(([^()]*)\)\s*;", text)[1].split(",")
        assert "".join(letter_of(each, text) for each in parameters) == letters, name
    for name, value in vars(module).items():
        if name.startswith("CU"):
            assert int(re.search(rf"\b{name}\s*=\s*(\d+)", text)[1]) == value, name


def test_the_real_cublas_accepts_the_descriptors():
    if not torch.version.cuda:
        pytest.skip("only a CUDA build of torch brings it along")
    lt = cublas.library()
    matmul = lt.create("cublasLtMatmulDescCreate", cublas.CUBLAS_COMPUTE_16F, cublas.CUDA_R_16F)
    for attribute, form in ((cublas.CUBLASLT_MATMUL_DESC_TRANSA, "i"), (cublas.CUBLASLT_MATMUL_DESC_BIAS_POINTER, "P")):
        lt.call("cublasLtMatmulDescSetAttribute", matmul, attribute, struct.pack(form, 1), struct.calcsize(form))
    with pytest.raises(libraries.NvidiaError):
        lt.call(
            "cublasLtMatmulDescSetAttribute", matmul, cublas.CUBLASLT_MATMUL_DESC_EPILOGUE, b"\4", ctypes.c_int64(1)
        )
    lt.call("cublasLtMatmulDescDestroy", matmul)
    assert cudnn.library()
