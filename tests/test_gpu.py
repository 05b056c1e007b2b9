"""The engines on a real GPU. Needs only the package's requirements and pytest, and for most tests diffusers."""

import concurrent.futures
import copy
import ctypes
import gc
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import functional

import helpers
import onediff_sd_webui as od
from helpers import by_engine, by_graph, counting, error, merge_a_lora, report_of, restart, unet_inputs
from onediff_sd_webui.cache import measurements
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines import gpu_trials, toolchain
from onediff_sd_webui.engines.native import gpu_builder, gpu_kernels
from onediff_sd_webui.engines.oneflow import remote as oneflow
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.engines.replay import cuda_graphs
from onediff_sd_webui.engines.replay.cuda_device import CudaDevice
from onediff_sd_webui.hosts.comfyui.int8_weights import int8_layer
from onediff_sd_webui.hosts.python.host import PythonHost
from onediff_sd_webui.kernels.cuda import cards, driver, nvrtc
from onediff_sd_webui.kernels.cuda.launches import Cuda
from onediff_sd_webui.kernels.cuda.libraries import Library
from onediff_sd_webui.kernels.declared.rows import biased_sum
from onediff_sd_webui.kernels.declared.tokens import Norm, joined_norms
from onediff_sd_webui.kernels.registry import DTYPES, KERNELS, LOADED, Loaded
from onediff_sd_webui.modes.fast_math import trial as fast_trial
from onediff_sd_webui.modes.int8 import trial as int8_trial
from onediff_sd_webui.runtime import overflow
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel

pytestmark = pytest.mark.gpu
TOLERANCE = 1e-2
CARD, IS_IDLE = torch.device("cuda", 0), CudaDevice.is_idle


@pytest.fixture(autouse=True)
def every_capture_repays_itself(monkeypatch):
    """Or the card's speed would decide."""
    monkeypatch.setattr(cuda_graphs.CapturedRoutine, "_repays", lambda self, _: self._worth != cuda_graphs._WORTHLESS)
    monkeypatch.setattr(CudaDevice, "is_idle", lambda _: True)


def diffusers_unet(**layout):
    pytest.importorskip("diffusers")
    return helpers.diffusers_unet(**layout)


def on_gpu(*size):
    return [tensor.cuda().half() for tensor in unet_inputs(*size)]


@pytest.fixture
def unets():
    eager = diffusers_unet().cuda().half()
    return od.compile(copy.deepcopy(eager), backend="replay"), eager


def sample(unets, steps=6, size=(), limit=TOLERANCE):
    """Compares only after the last step, so that an overwritten result shows."""
    compiled, eager = unets
    with counting() as moved, torch.autocast("cuda"):
        calls = [on_gpu(*size) for _ in range(steps)]
        results = [by_graph(compiled, *inputs).sample for inputs in calls]
        assert max(error(result, eager(*inputs).sample) for result, inputs in zip(results, calls, strict=True)) < limit
    return moved


class TestKernels:
    @staticmethod
    def load(dtype, monkeypatch):
        """In this process, for compute-sanitizer. Returns the module, whose launches are counted."""
        module = driver.Module(nvrtc.Compiler().compile(dtype, cards.chip_of(CARD)), CARD)
        module.launch = mock.Mock(wraps=module.launch)
        monkeypatch.setitem(LOADED, (CARD, DTYPES[dtype]), Loaded(Cuda, module))
        return module

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_each_is_right_on_awkward_sizes(self, dtype, monkeypatch):
        self.load(dtype, monkeypatch)
        monkeypatch.setattr(gpu_trials, "race", lambda *_: "right")
        names = [name for name, each in KERNELS.items() if Cuda in each.codes]
        verdicts = {each: gpu_builder.try_kernel(each, DTYPES[dtype], CARD) for each in names}
        assert verdicts == dict.fromkeys(names, "right")

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_two_blocks_of_a_group_norm_fit_an_sm(self, dtype, monkeypatch):
        module, blocks = self.load(dtype, monkeypatch), ctypes.c_int()
        ask = module._driver.untyped("cuOccupancyMaxActiveBlocksPerMultiprocessor")
        for kernel in ("group_moments", "group_normalise"):
            module.bind(kernel, (1, 1), (512, 1))
            with module._in_context():
                status = ask(ctypes.byref(blocks), module._functions[kernel], 512, ctypes.c_size_t(0))
            assert status == 0 and blocks.value >= 2

    def test_rope_is_right_on_awkward_heads_that_share_a_table(self, monkeypatch):
        module, x = self.load("bfloat16", monkeypatch), torch.randn(2, 37, 5, 128).cuda().bfloat16().transpose(1, 2)
        parts = [list(Norm(x, 1e-6, matrices=torch.randn(37, 256).cuda()))]
        assert error(joined_norms(parts, 0), joined_norms.reference(parts, 0)) < TOLERANCE
        assert module.launch.call_count == 1

    def test_bf16_is_rounded_as_torch_rounds_it(self, monkeypatch):
        module, (x, addend) = self.load("bfloat16", monkeypatch), torch.randn(2, 1, 8, 8192, 1).cuda().bfloat16()
        assert torch.equal(biased_sum(x, x.new_zeros(8), addend), x + addend)
        assert module.launch.call_count == 1

    def test_auto_takes_them_all_unasked_and_a_seed_repeats_on_any_thread(self):
        eager, inputs = diffusers_unet().cuda().half(), on_gpu()
        unet = od.compile(copy.deepcopy(eager))
        results = [by_engine("native", unet, *inputs).sample for _ in range(2)]
        with concurrent.futures.ThreadPoolExecutor(1) as other:
            results.append(other.submit(torch.no_grad()(lambda: by_engine("native", unet, *inputs).sample)).result())
        assert error(results[0], eager(*inputs).sample) < TOLERANCE and all(torch.equal(results[0], e) for e in results)
        on_the_card = [LOADED[CARD, dtype] for dtype in DTYPES.values()]
        assert [set(each.left_out) - {gpu_kernels.CHANNELS_LAST} for each in on_the_card] == [set()] * 3

    def test_the_layouts_race_in_each_dtype(self):
        names = [f"{gpu_kernels.CHANNELS_LAST} {dtype}" for dtype in ("float16", "float32")]
        _, verdicts = gpu_trials.try_each(gpu_kernels.WORKER, {"modules": []}, names, CARD)
        print(verdicts)
        assert [set(each) for each in verdicts.values()] == [{"ours", "torch"}] * 2, verdicts

    def test_where_channels_last_loses_the_other_kernels_stay(self, monkeypatch):
        monkeypatch.setattr(gpu_kernels, "where_channels_last_loses", lambda _: [torch.float16])
        eager, inputs = diffusers_unet().cuda().half(), on_gpu()
        unet = od.compile(copy.deepcopy(eager).forward, backend="native")
        assert error(by_engine("native", unet, *inputs).sample, eager(*inputs).sample) < TOLERANCE
        names = {op.name for op in unet.executables[0].runner.program.body.ops}
        assert "summed_layer_norm" in names and not names & {"to_channels_last", "biased_group_norm"}


class TestFastMath:
    """Forced on, since a data-centre card would never choose it."""

    def test_both_kinds_pass_their_trial(self):
        _, verdicts = gpu_trials.try_each(fast_trial.WORKER, {}, ("products", "convolutions"), CARD)
        print(verdicts)
        assert [set(each) for each in verdicts.values()] == [{"ours", "torch"}] * 2, verdicts

    def test_it_is_near_eager_captured_and_leaves_no_flag_changed(self, monkeypatch):
        monkeypatch.setattr(fast_trial, "kinds_that_gain", lambda *_: ("products", "convolutions"))
        eager, flag = diffusers_unet().cuda().half(), getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", 0)
        with mock.patch.object(Library, "call", autospec=True, side_effect=Library.call) as calls:
            unet = od.compile(copy.deepcopy(eager), backend="native", options={"fast_math": True})
            assert sample((unet, eager), limit=0.03).captures == 1
        assert {"cublasLtMatmul", "cudnnConvolutionForward"} <= {call.args[1] for call in calls.call_args_list}
        assert report_of(unet).modes == {"fast_math": True}
        assert getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", 0) == flag

    def test_sums_that_would_overflow_give_no_nan(self, monkeypatch):
        monkeypatch.setattr(fast_trial, "kinds_that_gain", lambda *_: ("products",))
        net = torch.nn.Sequential(torch.nn.Linear(2048, 256)).cuda().half()
        net[0].weight[:, :1024], net[0].weight[:, 1024:] = 1, -1
        od.compile(net, backend="replay", options={"fast_math": True})
        for level in (0.01, 0.01, 300, 300):
            x = level * (1 + torch.rand(64, 2048, device="cuda")).half()
            assert by_graph(net, x).isfinite().all()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
class TestInt8:
    """Forced on, since a card may gain too little."""

    def test_it_passes_its_trial(self, dtype):
        _, verdicts = gpu_trials.try_each(int8_trial.WORKER, {"dtype": dtype}, [dtype], CARD)
        print(verdicts)
        assert set(verdicts[dtype]) == {"ours", "torch"}, verdicts

    def test_it_is_near_eager_captured_and_follows_a_lora(self, dtype, monkeypatch):
        monkeypatch.setattr(int8_trial, "LEAST_GAIN", 0)
        layers = torch.nn.LayerNorm(1024), torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)
        eager = torch.nn.Sequential(*layers).to(CARD, getattr(torch, dtype))
        compiled = od.compile(eager.forward, backend="native", options={"int8": True})
        with counting() as moved:
            for _ in range(6):
                x = torch.randn(1, 600, 1024).to(eager[1].weight)
                assert 1e-3 < error(by_graph(compiled, x), eager(x)) < 0.04
                merge_a_lora(eager)
        assert (moved.compiles, moved.captures, report_of(compiled).modes) == (1, 1, {"int8": True})

    def test_on_a_checkpoint_in_int8_it_gives_comfy_kitchens_result(self, dtype, monkeypatch, cache_dir):
        quantised = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor
        monkeypatch.setattr(int8_trial, "LEAST_GAIN", 0)
        x, measurements = torch.randn(4, 256).to(CARD, getattr(torch, dtype)), Graphs(cache_dir).measurements
        by_graph(od.compile(torch.nn.LayerNorm(256).to(x), backend="native"), x)  # which loads the kernels
        weight = quantised.from_float(x, "TensorWiseINT8Layout", per_channel=True, convrot=True)
        rival = int8_layer(SimpleNamespace(in_features=256, weight=weight, bias=None))
        int8_trial.refuse_without_gain(x.device, x.dtype, measurements, "native", rival)
        assert len(measurements.kept) == 2
        print(measurements.kept)


class TestAttention:
    @pytest.mark.parametrize(("heads", "size", "keys"), [(8, 40, 4096), (20, 64, 77), (1, 512, 4096)])
    def test_a_fused_kernel_wins_and_is_right(self, heads, size, keys):
        q, k = (torch.randn(2, tokens, heads, size, device="cuda").half().transpose(1, 2) for tokens in (4096, keys))
        compiled = od.compile(lambda q, k: functional.scaled_dot_product_attention(q, k, k), backend="replay")
        assert error(by_graph(compiled, q, k), functional.scaled_dot_product_attention(q, k, k)) < TOLERANCE
        assert "fused_attention" in [op.name for op in compiled.executables[0].runner.program.body.ops]

    @pytest.mark.parametrize("first", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
    @pytest.mark.parametrize("why", ["a mask", "causal", "little VRAM", "a busy machine"])
    def test_without_a_clear_race_it_gives_the_hosts_bits_also_after_a_restart(self, first, why, monkeypatch):
        if torch.__version__ < "2.6":
            pytest.skip("this torch's order is fixed")
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def attend(q, mask):
            with sdpa_kernel([getattr(SDPBackend, first), SDPBackend.FLASH_ATTENTION, SDPBackend.MATH], True):
                masked = mask if why == "a mask" else None
                return functional.scaled_dot_product_attention(q, q, q, masked, is_causal=why == "causal")

        q, mask = torch.randn(2, 1024, 8, 64).cuda().half().transpose(1, 2), torch.randn(1024, 1024).cuda().half()
        for is_first_start in (True, False):
            restart()
            with monkeypatch.context() as patch:
                if is_first_start:
                    patch.setattr(cards, "has_room", lambda *_: why != "little VRAM")
                    patch.setattr(measurements.Load, "was_high", lambda _: why == "a busy machine")
                compiled = od.compile(attend, backend="replay")
                results = [by_graph(compiled, q, mask) for _ in range(6)]  # the last ones come from a capture
            assert all(torch.equal(each, attend(q, mask)) for each in results)


class TestCaptures:
    def test_each_size_is_captured_once_and_they_replay_in_any_order(self, unets):
        assert [sample(unets, size=size).captures for size in [(32, 32), (64, 48), (32, 32), (64, 48)]] == [1, 1, 0, 0]

    @pytest.mark.skipif("cudaMallocAsync" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""), reason="it has no pools")
    def test_a_smaller_size_fits_in_the_pool_of_a_larger(self, unets):
        def reserved_after(size):
            sample(unets, size=size)
            torch.cuda.empty_cache()
            return torch.cuda.memory_reserved()

        empty, large, both = reserved_after((8, 8)), reserved_after((192, 192)), reserved_after((176, 176))
        assert both - large < (large - empty) / 2

    def test_a_merged_lora_needs_no_capture_and_a_moved_model_one(self, unets):
        sample(unets)
        for unet in unets:
            unet.conv_out.weight.mul_(2)
        assert sample(unets).captures == 0
        held = [parameter.data for parameter in unets[0].parameters()]  # or the allocator may give the same addresses
        unets[0].cpu().cuda()
        for tensor in held:
            tensor.zero_()
        moved = sample(unets)
        assert (moved.captures, moved.compiles) == (1, 0)

    def test_a_timestep_on_the_cpu_is_not_frozen_into_the_capture(self, unets):
        (compiled, eager), (latents, _, text) = unets, on_gpu()
        with counting() as moved:
            for timestep in torch.tensor([999, 600, 300, 1]):
                expected = eager(latents, timestep, text).sample
                assert error(by_graph(compiled, latents, timestep, text).sample, expected) < TOLERANCE
        assert moved.captures == 1

    def test_dropping_one_of_two_captures_leaves_the_other_whole(self):
        """Long sums with few results make cuBLAS use its workspace."""
        layers = [torch.nn.Linear(32768, 640).cuda().bfloat16() for _ in range(2)]
        x = torch.randn(640, 32768, device="cuda").bfloat16()
        kept, dropped = (od.compile(each.forward, backend="replay") for each in layers)
        with counting() as moved:
            for compiled in [kept, dropped] * 4:
                by_graph(compiled, x)
            del compiled, dropped
            gc.collect()
            torch.cuda.empty_cache()
            bystanders = [torch.ones(1 << 20, device="cuda") for _ in range(64)]
            assert error(by_graph(kept, x), layers[0](x)) < TOLERANCE
        assert moved.captures == 2 and all(each.eq(1).all() for each in bystanders)

    def test_all_still_works_after_a_spoiled_capture(self):
        device = CudaDevice(torch.device("cuda", 0))
        with pytest.raises(RuntimeError):
            device.capture(lambda: [torch.ones(1, device="cuda").item()], None)
        assert torch.randn(64, device="cuda").std() > 0
        torch.cuda.empty_cache()  # which fails while the allocator takes itself for capturing
        assert device.capture(lambda: [torch.ones(1, device="cuda")], None)

    def test_released_captures_give_their_memory_back(self, unets):
        sample(unets, size=(8, 8))
        ENGINES.free_memory()
        before = torch.cuda.mem_get_info()[0]
        assert sample(unets, size=(128, 128)).captures == 1
        held = before - torch.cuda.mem_get_info()[0]
        ENGINES.free_memory()
        assert before - torch.cuda.mem_get_info()[0] < held / 2


class TestTransformers:
    @staticmethod
    def run(compiled, eager, steps=6):
        with counting() as moved:
            for step in range(steps):
                inputs = [each.cuda().bfloat16() for each in eager.inputs(256, step)]
                assert error(compiled(*inputs), eager(*inputs)) < 2 * TOLERANCE
        assert moved.graph_calls >= 3 * steps and moved.eager_calls == 0, od.stats().notices[-3:]
        assert report_of(compiled.model).engines == {"native"}
        return moved

    @pytest.fixture
    def fluxes(self):
        eager = full_size("flux", torch.bfloat16, depth=1)
        return copy.deepcopy(eager), eager

    def test_flux_is_right_in_bf16_and_follows_a_lora(self, fluxes):
        od.compile(fluxes[0].model, backend="native")
        assert self.run(*fluxes).captures
        for each in fluxes:
            each.merge_a_lora()
        assert self.run(*fluxes).recordings == 0

    def test_weights_in_fp8(self, fluxes):
        for each in fluxes:
            each.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
        od.compile(fluxes[0].model, backend="native")
        self.run(*fluxes)

    @pytest.mark.parametrize("use_stream", [False, True])
    def test_weights_that_are_fetched_layer_by_layer(self, use_stream, fluxes):
        fluxes[0].cpu().model.enable_group_offload(CARD, offload_type="leaf_level", use_stream=use_stream)
        od.compile(fluxes[0].model, backend="native")
        self.run(*fluxes, steps=4)


def test_the_pieces_around_a_graph_break_are_captured_and_the_break_draws_what_eager_does():
    first, second = (torch.nn.Linear(256, 256).cuda().half() for _ in range(2))

    def noisy(x):
        hidden = functional.silu(first(x))
        return second(hidden + torch.randn_like(hidden))

    compiled, x = od.compile(noisy, backend="replay"), torch.randn(64, 256, device="cuda").half()
    with counting() as moved:
        for seed in range(6):
            results = [(torch.manual_seed(seed), each(x))[1] for each in (compiled, noisy)]
            assert error(*results) < TOLERANCE
    assert (moved.captures, moved.eager_calls) == (2, 0)


def test_fp16_under_autocast_errs_at_most_twice_as_much_as_eager(unets):
    (compiled, eager), inputs = unets, on_gpu()
    exact = copy.deepcopy(eager).cpu().float()(*(tensor.cpu().float() for tensor in inputs)).sample
    assert sample(unets).captures == 1
    with torch.autocast("cuda"):
        assert error(by_graph(compiled, *inputs).sample.cpu(), exact) <= 2 * error(eager(*inputs).sample.cpu(), exact)


@pytest.mark.parametrize(
    ("engine", "why_not"), [("inductor", toolchain.why_no_kernels), ("oneflow", oneflow.why_unavailable)]
)
def test_a_built_engine_follows_a_lora_on_the_last_card(engine, why_not):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    if missing := why_not(device):
        pytest.skip(str(missing))
    unet, inputs = diffusers_unet().to(device).half(), [tensor.to(device) for tensor in on_gpu()]
    for compiles in (2, 0):
        restart()
        compiled = od.compile(unet.forward, backend=engine, options={"wait": True})
        with counting() as moved:
            for _ in range(4):
                assert error(by_engine(engine, compiled, *inputs).sample, unet(*inputs).sample) < TOLERANCE
                merge_a_lora(unet)
        assert moved.compiles == compiles


def full_size(name, dtype=torch.float16, **shape):
    pytest.importorskip("diffusers")
    from onediff_sd_webui.samples.full_size import Part

    part = Part(name, **shape).to(dtype).to_empty(device="cuda")
    for key, weight in part.named_parameters():
        bound = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.05
        centre = weight.dim() == 1 and key.endswith("weight")
        weight.uniform_(centre - bound, centre + bound)
    return part


def steps_of(part, size, count):
    return [[tensor.cuda().half() for tensor in part.inputs(size, step)] for step in range(count)]


def compiled_twin(part, engine):
    """It shares the weights, and gives the same result as `part`."""
    return od.compile(part.forward, backend=engine)


def run_steps(part, compiled, engine, steps):
    with counting() as moved, torch.autocast("cuda"):
        results = [by_engine(engine, compiled, *inputs) for inputs in steps]
        assert max(error(result, part(*inputs)) for result, inputs in zip(results, steps, strict=True)) < TOLERANCE
    return moved, results[-1]


@pytest.mark.parametrize("engine", ["replay", "native"])
def test_one_capture_of_sd15_follows_a_prompt_and_a_lora_and_a_moved_model_takes_one_more(engine):
    part = full_size("sd15")
    compiled, steps = compiled_twin(part, engine), steps_of(part, 512, 7)
    moved, before = run_steps(part, compiled, engine, steps)
    assert moved.captures == 1
    assert compiled.executables[0].runner.program.halved_inputs
    assert 0 < compiled.job.memory.derived.bytes_held < 0.1 * compiled.job.memory.derived.model_bytes

    for change in (lambda: [inputs[2].mul_(-4) for inputs in steps], part.merge_a_lora):
        change()
        moved, after = run_steps(part, compiled, engine, steps)
        assert (moved.captures, moved.recordings) == (0, 0)
        assert error(after, before) > 2 * TOLERANCE
        before = after

    held = [weight.data for weight in part.parameters()]
    part.cpu().cuda()
    for tensor in held:
        tensor.zero_()
    moved, _ = run_steps(part, compiled, engine, steps)
    assert (moved.captures, moved.compiles) == (1, 0)

    for inputs in steps:
        inputs[0][1].neg_()  # cond and uncond now differ from the start
    assert run_steps(part, compiled, engine, steps)[0].captures == 1


@pytest.mark.parametrize(("name", "dtype"), [("sd15", torch.float16), ("flux", torch.bfloat16)])
def test_auto_compares_the_step_once_and_a_restart_gives_the_first_images_bits(name, dtype):
    part, images = full_size(name, dtype, depth=1), []
    steps = [[each.cuda().to(dtype) for each in part.inputs(256, step)] for step in range(6)]
    expected = [part(*inputs) for inputs in steps]
    for is_first in (True, False):
        restart()
        od.compile(part.model)
        with counting() as moved:
            images.append([part(*inputs) for inputs in steps])
        assert moved.graph_calls and (moved.extra_calls >= 4 if is_first else moved.extra_calls == moved.compiles == 0)
        assert od.stats().speedup or report_of(part.model).stepped_aside
    assert max(map(error, images[0], expected)) < 2 * TOLERANCE and all(map(torch.equal, *images))


def test_pieces_that_find_the_card_busy_are_not_captured(monkeypatch):
    monkeypatch.setattr(CudaDevice, "is_idle", IS_IDLE)
    wide, small = torch.randn(16384, 16384, device="cuda").half(), torch.randn(8, 64, device="cuda").half()
    norm = od.compile(torch.nn.LayerNorm(64).cuda().half().forward, backend="replay")
    by_graph(norm, small)
    with counting() as moved:
        for _ in range(6):
            wide @ wide
            by_graph(norm, small)
    assert moved.captures == 0


def test_under_fast_math_a_transformers_blocks_share_one_read(monkeypatch):
    monkeypatch.setattr(fast_trial, "kinds_that_gain", lambda *_: ("products",))
    part = full_size("flux", depth=2)
    od.compile(part.model, backend="replay", options={"fast_math": True})
    *first, last = steps_of(part, 256, 7)
    for inputs in first:
        part(*inputs)
    with mock.patch.object(overflow, "_are_finite", wraps=overflow._are_finite) as reads:
        assert part(*last).isfinite().all()
    assert (reads.call_count, report_of(part.model).modes) == (1, {"fast_math": True})


def test_a_step_reads_from_the_gpu_once():
    part = full_size("sd15")
    compiled, steps = compiled_twin(part, "replay"), steps_of(part, 256, 5)
    for inputs in steps[:4]:
        by_graph(compiled, *inputs)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as reads:
            by_graph(compiled, *steps[4])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(reads) == 1


@pytest.mark.parametrize("engine", ["replay", "native"])
def test_the_vae_matches_eager(engine):
    part = full_size("vae")
    run_steps(part, compiled_twin(part, engine), engine, steps_of(part, 512, 2))


def test_sdxl_at_1024_runs_as_a_graph_in_8_gb():
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    if total < 7.5 * 2**30:
        pytest.skip("the card has less than 8 GB")
    torch.cuda.set_per_process_memory_fraction(min(1.0, 8e9 / total))
    try:
        part = full_size("sdxl")
        run_steps(part, compiled_twin(part, "native"), "native", steps_of(part, 1024, 5))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_job_as_in_the_webui_restores_the_filters_and_peaks_within_a_tenth_of_eager(cache_dir):
    def peak_of(work):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda"):
            return [work(*inputs) for inputs in steps], torch.cuda.max_memory_reserved()

    part = full_size("sd15")
    steps, model = steps_of(part, 512, 6), CompiledModel(part.model, PythonHost())
    (expected, eager_peak), settings = peak_of(part), Settings(Graphs(cache_dir), channels_last=True)
    for captures in (1, 0):
        with counting() as moved, model.job(settings) as report:
            results, peak = peak_of(part)
            assert not all(weight.is_contiguous() for weight in part.parameters())
        assert (moved.captures, report.engines) == (captures, {"native"}) and max(
            map(error, results, expected)
        ) < TOLERANCE
        assert all(weight.is_contiguous() for weight in part.parameters())
        assert peak <= 1.1 * eager_peak


def test_the_step_cache_is_captured_and_follows_a_lora():
    modes = {"step_cache": "light"}
    eager = diffusers_unet(widths=(64, 256)).cuda().half()
    unet, (latents, timestep, text) = od.compile(copy.deepcopy(eager), backend="replay", options=modes), on_gpu()
    for captures in (2, 0):
        with counting() as moved:
            for step in range(10):
                inputs = latents, torch.full_like(timestep, 10.0 - step), text
                assert error(by_graph(unet, *inputs).sample, eager(*inputs).sample) < 0.1
        assert moved.captures == captures
        for each in (unet, eager):
            torch.manual_seed(1)
            merge_a_lora(each)
    assert modes.items() <= unet._onediff.latest.report.modes.items()
