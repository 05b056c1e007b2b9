"""Fast math: bf16 on this CPU, and a card's fp16 sums on stand-ins for NVIDIA's libraries."""

import contextlib
import copy
import ctypes
import struct

import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import (
    as_on_a_gpu,
    by_engine,
    by_graph,
    by_graphs,
    counting,
    diffusers_unet,
    error,
    foreign,
    ldm_unet,
    merge_a_lora,
    op_names,
    recorded_unet,
    report_of,
    run_graph,
    skip_unless_cpu_has,
)
from onediff_sd_webui import passes
from onediff_sd_webui.engines import gpu_trials
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.kernels.cuda import cards, cublas, cudnn
from onediff_sd_webui.kernels.cuda.libraries import NvidiaError
from onediff_sd_webui.modes.fast_math import kernels, layers, trial
from onediff_sd_webui.runtime import overflow

FAST = {"fast_math": True}
BOTH = (kernels.MATMULS, kernels.CONVOLUTIONS)


@pytest.mark.parametrize("backend", ["replay", pytest.param("native", marks=pytest.mark.native)])
def test_on_a_cpu_it_is_near_eager_and_follows_a_lora_with_no_copy_of_a_weight(backend, monkeypatch):
    if not trial.has_bf16_instructions():
        pytest.skip("this processor has no bf16 instructions")
    monkeypatch.setattr(trial, "LEAST_GAIN", 0)
    plain, given = (
        diffusers_unet(),
        (torch.randn(1, 4, 16, 16).repeat(2, 1, 1, 1), torch.ones(2), torch.randn(2, 77, 48)),
    )
    unet = od.compile(copy.deepcopy(plain), backend=backend, options=od.Options(fast_math=True))
    for compiles in (1, 0):
        with counting() as moved:
            assert 1e-5 < error(by_engine(backend, unet, *given).sample, plain(*given).sample) < 0.01
        assert moved.compiles == compiles and report_of(unet).modes == FAST
        for each in (unet, plain):
            torch.manual_seed(1)
            merge_a_lora(each)
    by_engine(backend, exact := od.compile(copy.deepcopy(plain), backend=backend), *given)
    assert unet._onediff.memory.derived.bytes_held <= exact._onediff.memory.derived.bytes_held
    assert error(by_graph(od.compile(unet, backend=backend), *given).sample, plain(*given).sample) < 1e-4


def at(address, *shape):
    count = torch.Size(shape).numel()
    return torch.frombuffer((ctypes.c_char * (2 * count)).from_address(address), dtype=torch.float16).view(shape)


class Libraries:
    """Both, as NVIDIA's manuals describe them. Sums are rounded to fp16 after each 16 terms."""

    def __init__(self):
        self.live, self.sums, self.declines = {}, [], False

    def create(self, name, *settings):
        self.live[handle := object()] = settings if "Layout" in name else {"made": settings}
        return handle

    def call(self, name, *arguments):
        assert len(arguments) == len({**cublas.PROTOTYPES, **cudnn.PROTOTYPES}[name])
        if "Destroy" in name:
            del self.live[arguments[0]]
        elif name.endswith("SetAttribute"):
            self.live[arguments[0]][arguments[1]] = arguments[2][: arguments[3]]
        elif name.endswith("dDescriptor"):
            self.live[arguments[0]] = arguments[1:]
        elif name in ("cublasLtMatmul", "cudnnConvolutionForward"):
            if self.declines:
                raise NvidiaError(f"{name} failed with status 15")
            self.sums.append(name)
            getattr(self, name)(*(self.live.get(each, each) for each in arguments[1:]))

    def cublasLtMatmul(self, matmul, alpha, a, of_a, b, of_b, beta, c, of_c, d, of_d, *_):
        def matrix(address, layout):
            kind, rows, columns, leading = layout
            assert kind == cublas.CUDA_R_16F
            return at(address, columns, leading).T[:rows]

        assert matmul["made"] == (cublas.CUBLAS_COMPUTE_16F, cublas.CUDA_R_16F) and (c, of_c) == (d, of_d)
        assert struct.unpack("ee", alpha + beta) == (1, 0)
        left, right, out = matrix(a, of_a), matrix(b, of_b), matrix(d, of_d).zero_()
        left = left.T if matmul.get(cublas.CUBLASLT_MATMUL_DESC_TRANSA) == struct.pack("i", 1) else left
        for part, other in zip(left.split(16, 1), right.split(16), strict=True):
            out.copy_(out.float() + part.float() @ other.float())
        if cublas.CUBLASLT_MATMUL_DESC_EPILOGUE in matmul:
            out += at(*struct.unpack("P", matmul[cublas.CUBLASLT_MATMUL_DESC_BIAS_POINTER]), len(out), 1)

    def cudnnConvolutionForward(self, alpha, of_x, x, of_w, w, conv, _algorithm, _workspace, _size, beta, of_y, y):
        def image(address, layout, kind, n, c, h, w):
            assert (layout, kind) == (cudnn.CUDNN_TENSOR_NHWC, cudnn.CUDNN_DATA_HALF)
            return at(address, n, h, w, c).permute(0, 3, 1, 2)

        assert struct.unpack("ff", alpha + beta) == (1, 0) and conv[6:] == (1, cudnn.CUDNN_DATA_HALF)
        x, w, out = image(x, *of_x), image(w, of_w[1], of_w[0], *of_w[2:]), image(y, *of_y).zero_()
        for part, other in zip(x.split(16, 1), w.split(16, 1), strict=True):
            out.copy_(out.float() + torch.conv2d(part.float(), other.float(), None, conv[2:4], conv[:2], conv[4:6]))


@pytest.fixture
def nvidia(monkeypatch):
    skip_unless_cpu_has(torch.float16)
    libraries = Libraries()
    for module, handle in ((cublas, "handle"), (cudnn, ("handle", contextlib.nullcontext()))):
        monkeypatch.setattr(module, "library", lambda: libraries)
        monkeypatch.setattr(module, "_handle", lambda _, handle=handle: handle)
        monkeypatch.setattr(module, "current_stream", lambda _: contextlib.nullcontext(0))
    monkeypatch.setattr(cards, "is_nvidia", lambda _: True)
    monkeypatch.setattr(cards, "has_room", lambda *_: False)  # for a race of attention
    libraries.verdicts = {kind: {"ours": 1, "torch": 1.8} for kind in BOTH}
    monkeypatch.setattr(gpu_trials, "try_each", lambda *_: ({}, libraries.verdicts))
    yield libraries
    assert not libraries.live


@pytest.mark.parametrize("kind", BOTH)
def test_the_trial_in_the_worker_passes_on_right_libraries_only(nvidia, kind, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(trial, "_ways", lambda kind, _, device, ways=trial._ways: ways(kind, False, device))
    monkeypatch.setattr(gpu_trials, "race", lambda *_: "timed")
    assert trial.handle({"device": "cpu", "try": kind}, [], None)[0] == "timed" and nvidia.sums
    monkeypatch.setattr(nvidia, nvidia.sums[0], lambda *_: None)
    assert "fault" in trial.handle({"device": "cpu", "try": kind}, [], None)[0]


def test_what_the_libraries_cannot_take_is_computed_exactly(nvidia):
    x, weight, filters = torch.randn(3, 64, 5, 72).half(), torch.randn(64, 72).half(), torch.randn(64, 64, 3, 3).half()
    misaligned = torch.randn(65).half()[1:]
    for arguments in [(x[..., :70], weight[:, :70], None), (x, weight[:60], None), (x, weight, misaligned)]:
        assert torch.equal(kernels.fast_linear(*arguments), functional.linear(*arguments))
    for steps in [((1, 1), (1, 1), (2, 2), 1), ((1, 1), "same", (1, 1), 1)]:
        assert torch.equal(kernels.fast_conv2d(x, filters, None, *steps), torch.conv2d(x, filters, None, *steps))
    nvidia.declines = True
    assert torch.equal(kernels.fast_linear(x, weight, None), functional.linear(x, weight)) and not nvidia.sums


@pytest.mark.parametrize("make", [ldm_unet, diffusers_unet])
def test_in_a_gpus_graph_the_large_layers_of_the_image_sum_in_fp16(nvidia, make, monkeypatch):
    monkeypatch.setattr(passes.projections, "SHARE_ON_A_GPU", 1)
    monkeypatch.setattr(passes.upsampling, "MIN_PIXELS", 1)
    graph, inputs, weights, _, exact = recorded_unet(make, torch.float16, size=16)
    plan = layers._fitted(BOTH, torch.float16, graph, [*inputs, *weights])
    graph = as_on_a_gpu(graph, of_modes=[plan.rewrite], of_engine=[use_cuda_kernels])
    names = op_names(graph)
    assert {"fast_linear", "fast_merged_linear", "fast_conv2d", "fast_upsampled_conv"} <= set(names)
    assert names.count("merged_linear") >= 1 and 2 <= names.count("conv2d") <= 3  # the timestep's; the first and last
    assert error(run_graph(graph, inputs, weights), exact) < 1e-2
    assert len(nvidia.sums) == sum(name.startswith("fast_") for name in names)


class Cancelling(nn.Module):
    """The second layer's sum is small, but on the way it grows with the input."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(128, 64)
        self.second.weight.data = torch.cat([torch.full((64, 64), 4.0), torch.full((64, 64), -4.0)], 1)
        self.half()

    def forward(self, x):
        return self.first(functional.layer_norm(x, (64,))) + self.second(torch.cat([x, x], -1))


def test_a_layer_that_would_overflow_stays_exact_from_the_first_call_or_after_a_retry(nvidia):
    plain, quiet = Cancelling(), torch.rand(40, 64).half() / 64
    loud = (500 + 100 * torch.rand(40, 64)).half()
    assert not kernels.fast_linear(torch.cat([loud, loud], -1), plain.second.weight, None).isfinite().any()
    for calls, fast_layers in (([loud, loud], [1, 1]), ([quiet, quiet, loud, loud], [2, 2, 3, 1])):
        net = od.compile(copy.deepcopy(plain), backend="replay", options=FAST)
        for x, count in zip(calls, fast_layers, strict=True):
            nvidia.sums.clear()
            assert error(by_graph(net, x), plain(x)) < 1e-2 and len(nvidia.sums) == count
        assert report_of(net).modes == FAST


class CancellingBlock(Cancelling):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        return Cancelling.forward(self, x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(CancellingBlock() for _ in range(3))

    def forward(self, x, timestep):
        return sum(block(x) for block in self.blocks).nan_to_num()  # which would hide an overflow


@pytest.mark.parametrize(("is_hooked", "reads"), [(False, 1), (True, 3)])
def test_a_step_looks_for_overflows_once_unless_foreign_code_would_see_one(is_hooked, reads, nvidia, monkeypatch):
    plain, seen, looks, look = Stack().half(), [], [], overflow._are_finite
    quiet, loud = torch.rand(40, 64).half() / 64, (500 + 100 * torch.rand(40, 64)).half()
    net = copy.deepcopy(plain)
    if is_hooked:
        code = "def hook(_module, _args, result): seen.append(bool(result.isfinite().all()))"
        net.blocks[1].register_forward_hook(foreign(code, seen=seen)["hook"])
    od.compile(net, backend="replay", options=FAST)(quiet, 1)
    monkeypatch.setattr(overflow, "_are_finite", lambda sums: looks.append(None) or look(sums))
    assert error(by_graphs(3, net, quiet, 1), plain(quiet, 1)) < 1e-2 and len(looks) == reads
    assert error(net(loud, 1), plain(loud, 1)) < 1e-2 and seen == [True] * 3 * is_hooked


def test_a_nan_that_eager_gives_too_is_passed_on(nvidia):
    net, x = od.compile(Cancelling(), backend="replay", options=FAST), torch.rand(40, 64).half() / 64
    by_graph(net, x)
    assert net(x * torch.nan).isnan().all() and by_graph(net, x).isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "verdict", "cause"),
    [
        (torch.float16, {"ours": 1, "torch": 1.05}, "it would gain nothing on this device (a layer runs at 1.05x)"),
        (torch.float16, {"fault": "its worker died"}, "its kernels do not work on this card (its worker died)"),
        (torch.bfloat16, None, "it needs fp16 on an NVIDIA card or fp32 on a CPU, and this is bfloat16"),
        (torch.float32, None, "this processor has no bf16 instructions"),
    ],
)
def test_where_it_gains_nothing_it_says_so_and_stays_off(nvidia, dtype, verdict, cause, monkeypatch, caplog):
    monkeypatch.setattr(trial, "has_bf16_instructions", bool)
    nvidia.verdicts = dict.fromkeys(BOTH, verdict)
    net, x = nn.Sequential(nn.Linear(64, 64)).to(dtype), torch.randn(40, 64).to(dtype)
    expected = net(x)
    assert torch.equal(by_graph(od.compile(net, backend="replay", options=FAST), x), expected)
    assert f"fast math is off because {cause}" in caplog.text and (report_of(net).modes, nvidia.sums) == ({}, [])


def test_a_kind_of_layer_that_failed_its_trial_stays_exact_alone(nvidia):
    nvidia.verdicts[kernels.CONVOLUTIONS] = {"fault": "its worker died"}
    net = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.Linear(64, 64)).half()
    by_graph(od.compile(net, backend="replay", options=FAST), torch.randn(1, 64, 2, 64).half())
    assert nvidia.sums == ["cublasLtMatmul"]
