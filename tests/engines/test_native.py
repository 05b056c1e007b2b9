"""The C++ kernels against torch in double precision, and the engine that builds, keeps and runs them."""

import functools
import json
import random
import shutil
from unittest import mock

import pytest
import torch
from torch.nn import functional

import handicaps
import onediff_sd_webui as od
from helpers import (
    Net,
    by_engine,
    counting,
    diffusers_unet,
    error,
    ldm_unet,
    merge_a_lora,
    net_input,
    op_names,
    recorded_unet,
    report_of,
    restart,
    rewritten,
    run_graph,
    sdxl_layout,
    unet_inputs,
)
from onediff_sd_webui import passes
from onediff_sd_webui.cache import machine, measurements
from onediff_sd_webui.cache.store import Store
from onediff_sd_webui.engines import toolchain
from onediff_sd_webui.engines.libraries import open_library
from onediff_sd_webui.engines.native import cpu_builder, cpu_kernels
from onediff_sd_webui.engines.native import engine as native
from onediff_sd_webui.engines.native.cpu_pass import use_cpp_kernels
from onediff_sd_webui.engines.native.kernel_trials import fault_of
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.graph.nodes import calls, spec
from onediff_sd_webui.kernels import scratch
from onediff_sd_webui.kernels.cpp.launches import Cpp, CppLaunches
from onediff_sd_webui.kernels.declared.attention import native_attention
from onediff_sd_webui.kernels.declared.convolution import native_conv
from onediff_sd_webui.kernels.declared.digest import digest
from onediff_sd_webui.kernels.declared.linear import has_bf16, native_linear
from onediff_sd_webui.kernels.declared.norm_table import native_norm_table, native_normalise
from onediff_sd_webui.kernels.declared.tokens import Norm, joined_norms
from onediff_sd_webui.kernels.registry import DTYPES, KERNELS, LOADED, Loaded, Unsuited, trials_in
from onediff_sd_webui.kernels.samples import AWKWARD, Sampler
from onediff_sd_webui.weights.digests import digest_of, factors_on
from planned_calls import checked_against_its_plan

pytestmark = pytest.mark.native
CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
TARGETS = {"x86-64": "sse2", "haswell": "avx2", "skylake-avx512": "avx512vl", "cooperlake": "avx512_bf16"}


@pytest.fixture(scope="module", params=TARGETS)
def built(request, tmp_path_factory):
    if TARGETS[request.param] not in machine.cpu_features().split():
        pytest.skip(f"this processor cannot run code for {request.param}")
    folder = tmp_path_factory.mktemp("kernels")
    return open_library(cpu_builder.compile_library(toolchain.kernel_compiler(), folder, request.param))


def poisoned(*shape):
    made = torch.empty(shape)
    with torch._C.DisableTorchFunction():  # or a trace would see a write, and make no plan
        return made.fill_(torch.nan)


@pytest.fixture
def kernels(built, monkeypatch):
    """Their memory starts as NaN, so that reading what was never written shows."""
    monkeypatch.setitem(LOADED, (CPU, torch.float32), Loaded(Cpp, built))
    monkeypatch.setattr(Unsuited, "__init__", lambda _: pytest.fail("torch answered"))
    monkeypatch.setattr(scratch.pool, "empty", poisoned)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    scratch.release_scratch()


def cases(count):
    for seed in range(count):
        pick = random.Random(seed).choice
        torch.set_num_threads(pick([1, 2, 3]))
        scratch.release_scratch()
        yield pick


def any_layout(pick, *shape):
    order = pick([range(len(shape)), [0, *range(2, len(shape)), 1][: len(shape)], range(len(shape))[::-1]])
    return torch.randn([shape[axis] for axis in order]).permute([list(order).index(i) for i in range(len(shape))])


def wide(x):
    return None if x is None else x.double()


def layer_norm(x, weight, bias):
    return joined_norms([Norm(x, 1e-5, True, weight, bias)], -1)


@pytest.mark.parametrize("trial", trials_in(Cpp))
def test_each_kernel_passes_its_trial(kernels, trial, monkeypatch):
    name, dtype = trial.split()
    monkeypatch.setitem(LOADED, (CPU, DTYPES[dtype]), LOADED[CPU, torch.float32])
    assert fault_of(KERNELS[name], AWKWARD, DTYPES[dtype], CPU) is None


def test_any_linear_layer(kernels):
    for pick in cases(60):
        rows, depth, width = pick([1, 5, 7, 77, 1100]), pick([1, 7, 48, 330, 1300]), pick([1, 15, 64, 200])
        gated = pick([False, True])
        x, weight = any_layout(pick, 2, rows, depth), any_layout(pick, width << gated, depth) / depth**0.5
        bias, addend = pick([None, torch.randn(width << gated)]), pick([None, any_layout(pick, 2, rows, width)])
        expected = functional.linear(x.double(), weight.double(), wide(bias))
        expected = expected[..., :width] * functional.gelu(expected[..., width:]) if gated else expected
        expected = expected if addend is None else expected + addend
        assert error(checked_against_its_plan(native_linear)(x, weight, bias, gated, addend), expected) < 3e-6


def test_any_linear_layer_in_bf16(kernels):
    chance = random.Random(0)
    for _ in range(40):
        rows, depth, width = (chance.choice([1, 5, 31, 33, 64, 130, most]) for most in (1100, 2700, 500))
        gated, x = chance.random() < 0.5, torch.randn(rows, depth)
        weight, bias, addend = torch.randn(width << gated, depth), torch.randn(width << gated), torch.randn(rows, width)
        rounded = [(each.bfloat16() if has_bf16() else each).double() for each in (x, weight)]
        expected = functional.linear(*rounded, bias.double())
        expected = expected[:, :width] * functional.gelu(expected[:, width:]) if gated else expected
        assert error(native_linear(x, weight, bias, gated, addend, True), expected + addend) < 1e-5


@pytest.mark.parametrize("dtype", HALVES)
def test_a_weight_of_16_bits_gives_the_bits_of_its_fp32_copy(kernels, dtype):
    for pick in cases(15):
        inputs, outputs, gated = pick([1, 7, 48, 330]), pick([2, 14, 70]), pick([False, True])
        x, weight = any_layout(pick, 2, inputs, 5, 9), any_layout(pick, outputs, inputs, 3, 3).to(dtype)
        for op, given, stored, *rest in (
            (native_conv, x, weight, None, 1, None, False, False, None),
            (native_linear, x.movedim(1, -1), weight[..., 0, 0], None, gated, None, pick([False, True])),
        ):
            assert torch.equal(checked_against_its_plan(op)(given, stored, *rest), op(given, stored.float(), *rest))
    every_value = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    read = native_linear(torch.ones(1, 1), every_value, None, False, None)
    torch.testing.assert_close(read, every_value.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("make", "dtype"), [(diffusers_unet, torch.float16), (ldm_unet, torch.bfloat16)])
def test_a_half_precision_unet_runs_on_the_kernels_with_no_wide_copy_of_a_weight(kernels, make, dtype):
    graph, inputs, weights, eager, exact = recorded_unet(make, dtype, size=8)
    passes.rewrite(graph, of_engine=[functools.partial(use_cpp_kernels, widened=HALVES)])
    layers = list(calls(graph, "native_linear", "native_conv"))
    assert len(layers) > 40 and {spec(each.args[1]).dtype for each in layers} == {dtype}
    assert not {"linear", "attention", "group_norm", "layer_norm"} & set(op_names(graph))
    result = run_graph(graph, inputs, weights)
    assert result.dtype == eager.dtype and error(result, exact) < error(eager, exact)


def test_what_a_model_rounds_before_its_layers_stays_rounded(kernels):
    weight = torch.eye(8).bfloat16()

    def embed(timestep):
        return functional.linear(torch.sin(timestep * 1000), weight)

    widened = functools.partial(use_cpp_kernels, widened=HALVES)
    assert "native_linear" in rewritten(widened, embed, [torch.rand(4, 8).bfloat16()], [weight], tolerance=0)


def test_the_bits_do_not_depend_on_the_number_of_threads(kernels):
    for name in ("native_linear", "native_conv", "native_attention", "native_norm_table"):
        arguments, results = KERNELS[name].samples(Sampler(2, 352, 20, 15, torch.float32, CPU))[0], []
        for threads in (1, 3, 8):
            torch.set_num_threads(threads)
            results.append(KERNELS[name](*arguments))
        assert all(torch.equal(results[0], each) for each in results)


def test_any_convolution(kernels):
    for pick in cases(80):
        inputs, outputs, doubles = pick([4, 18, 64, 150]), pick([3, 16, 70, 130]), pick([False, False, True])
        x = any_layout(pick, pick([1, 2, 3]), inputs, pick([3, 8, 21]), pick([3, 4, 38]))
        weight, bias = any_layout(pick, outputs, inputs, 3, 3), pick([None, torch.randn(outputs)])
        padding, table, then_silu, source = 1 if doubles else pick([0, 1, 1, 2]), None, False, x.double()
        if pick([False, True]):
            affine, then_silu = pick([(None, None), tuple(torch.randn(2, inputs))]), pick([False, True])
            table = checked_against_its_plan(native_norm_table)(x, 2, *affine, 1e-5)
            source = functional.group_norm(source, 2, *map(wide, affine))
            source = functional.silu(source) if then_silu else source
            assert error(checked_against_its_plan(native_normalise)(x, table, then_silu), source) < 1e-6
        source = functional.interpolate(source, scale_factor=2) if doubles else source
        expected = functional.conv2d(source, weight.double(), wide(bias), padding=padding)
        addend = pick([None, any_layout(pick, *expected.shape), torch.randn(len(x), outputs, 1, 1), torch.randn(1)])
        expected = expected if addend is None else expected + addend
        convolve = checked_against_its_plan(native_conv)
        assert error(convolve(x, weight, bias, padding, table, then_silu, doubles, addend), expected) < 1e-5


def test_any_attention(kernels):
    for pick in cases(50):
        queries, keys, size = pick([1, 17, 64, 300]), pick([1, 77, 85, 400]), pick([1, 8, 40, 80, 160])
        q, k = (any_layout(pick, 2, 3, tokens, size) for tokens in (queries, keys))
        v, scale = any_layout(pick, 2, 3, keys, pick([size, 5])), pick([None, 0.01, 3.0])
        expected = (q.double() @ k.double().mT * (scale or size**-0.5)).softmax(-1) @ v.double()
        assert error(checked_against_its_plan(native_attention)(q, k, v, scale), expected) < 1e-5


@pytest.mark.parametrize("leap", [-300, 5, 11, 80, 300])
@pytest.mark.parametrize("where", [slice(0, 1), slice(100, 101), slice(200, None), slice(399, None)], ids=str)
def test_attention_holds_when_the_scores_leap_from_one_block_of_keys_to_another(kernels, leap, where):
    q, k, v = (torch.randn(1, 2, tokens, 8) for tokens in (70, 400, 400))
    q[..., 0], k[..., 0] = torch.arange(70) % 3 == 0, 0
    k[:, :, where, 0] = leap
    expected = (q.double() @ k.double().mT).softmax(-1) @ v.double()
    assert error(native_attention(q, k, v, 1.0), expected) < 2e-5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("key", [0, 399])
def test_a_bad_score_in_any_block_of_keys_gives_nan(kernels, bad, key):
    q, k, v = (torch.rand(1, 2, tokens, 8) + 1 for tokens in (70, 400, 400))
    k[0, 0, key, 3] = bad
    spoilt, sound = native_attention(q, k, v, None)[0]
    assert spoilt.isnan().all() and sound.isfinite().all()


@pytest.mark.parametrize("mean", [0, 100])
def test_norms_are_exact_far_from_zero(kernels, mean):
    x, weight, bias = torch.randn(2, 70, 45, 37) + mean, torch.randn(37), torch.randn(37)
    expected = functional.layer_norm(x.double(), (37,), weight.double(), bias.double())
    assert error(checked_against_its_plan(layer_norm)(x, weight, bias), expected) < 2e-5
    table = native_norm_table(x, 7, None, None, 1e-5)
    assert error(native_normalise(x, table, False), functional.group_norm(x.double(), 7)) < 1e-5


def test_activations_hold_over_their_whole_range(kernels):
    x = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e30, -200, 200, 1e30])])
    identity = torch.tensor([0.0, 1, 0]).view(1, 3, 1)
    silu = native_normalise(x.view(1, 1, 1, -1).clamp(-1e6), identity, True).flatten()
    gelu = native_linear(x.clamp(-1e6)[:, None], torch.tensor([[0.0], [1]]), torch.tensor([1.0, 0]), True, None)
    for actual, exact in ((silu, functional.silu), (gelu.flatten(), functional.gelu)):
        torch.testing.assert_close(actual.double(), exact(x.double()), rtol=1e-6, atol=1e-6)


def test_a_nan_is_never_swallowed(kernels):
    clean, x = torch.randn(1, 8, 8, 8), torch.randn(1, 8, 8, 8)
    x[0, 3, 3, 3] = torch.nan
    table = native_norm_table(clean, 2, None, None, 1e-5)
    results = [
        native_linear(x, torch.randn(8, 8), None, True, None),
        native_conv(x, torch.randn(8, 8, 3, 3), None, 1, table, True, False, None),
        native_normalise(clean, native_norm_table(x, 2, None, None, 1e-5), True),
        layer_norm(x, None, None),
        *(native_attention(*three, None) for three in ((x, clean, clean), (clean, x, clean), (clean, clean, x))),
    ]
    assert all(result.isnan().any() for result in results)


@pytest.mark.parametrize("weight", [torch.ones(4, 7), torch.ones(4, 8).double()])
def test_a_kernel_is_never_given_memory_of_another_size(built, weight, monkeypatch):
    monkeypatch.setitem(LOADED, (CPU, torch.float32), Loaded(Cpp, built))
    with pytest.raises((RuntimeError, Unsuited)):
        native_linear.on_its_code(torch.ones(2, 8), weight, None, False, None)


@pytest.mark.parametrize(
    ("rows", "outputs", "op"), [(2, 1280, "linear"), (512, 8, "linear"), (16, 1280, "native_linear")]
)
def test_a_thin_layer_is_left_to_onednn(kernels, rows, outputs, op):
    weight, x = torch.randn(outputs, 1280), torch.randn(rows, 1280)
    assert rewritten(use_cpp_kernels, lambda x: functional.linear(x, weight), [x], [weight]) == [op]


def test_a_resblock_becomes_two_tables_and_three_matmuls(kernels):
    first, second, skip = torch.randn(32, 16, 3, 3), torch.randn(32, 32, 3, 3), torch.randn(32, 16, 1, 1)

    def resblock(x, timestep):
        h = functional.conv2d(functional.silu(functional.group_norm(x, 4)), first, padding=1) + timestep
        h = functional.conv2d(functional.silu(functional.group_norm(h, 4)), second, padding=1)
        return functional.conv2d(x, skip) + h

    inputs = [torch.randn(2, 16, 9, 9), torch.randn(2, 32, 1, 1)]
    names = rewritten(use_cpp_kernels, resblock, inputs, [first, second, skip])
    working = sorted(name for name in names if name not in ("permute", "reshape"))
    assert working == ["native_conv"] * 2 + ["native_linear"] + ["native_norm_table"] * 2


@pytest.mark.parametrize(
    ("how", "folded"),
    [
        ({"scale_factor": 2}, True),
        ({"size": (10, 12)}, True),
        ({"size": (9, 12)}, False),
        ({"scale_factor": 2.15}, False),
        ({"scale_factor": 2, "mode": "bilinear"}, False),
    ],
)
def test_only_an_exact_doubling_is_folded(kernels, how, folded):
    weight = torch.randn(8, 8, 3, 3)

    def upsample(x):
        return functional.conv2d(functional.interpolate(x, **how), weight, padding=1)

    assert (rewritten(use_cpp_kernels, upsample, [torch.randn(2, 8, 5, 6)], [weight]) == ["native_conv"]) is folded


@pytest.mark.parametrize("shape", [(), (3,), (1024,), (300, 1000), (70, 64, 3, 3)])
def test_the_digest_of_a_weight_is_the_same_with_the_kernels_and_without(kernels, shape, monkeypatch):
    weight, ran, launch = torch.randn(shape), [], CppLaunches.__call__
    monkeypatch.setattr(CppLaunches, "__call__", lambda *args, **fields: ran.append(launch(*args, **fields)))
    assert torch.equal(digest_of([weight]), digest.reference([weight], factors_on(CPU))) and ran


@pytest.mark.skipif(not scratch.is_pooled(1 << 30), reason="only Linux has the pool")
def test_pooled_memory_comes_back_only_when_its_last_view_is_gone():
    pool = scratch.Pool()
    view = pool.empty(1024, 1024)[5]
    address = view.untyped_storage().data_ptr()
    other = pool.empty(1024, 1024)
    assert other.data_ptr() != address
    del view
    assert pool.empty(1000, 1024).data_ptr() == address
    many = [pool.empty(8, 1024, 1024) for _ in range(8)]
    del many
    assert 0 < pool.idle_bytes <= scratch.MOST_IDLE_BYTES


@pytest.mark.parametrize("make", [diffusers_unet, ldm_unet, sdxl_layout])
def test_a_unet_matches_eager_and_follows_a_lora_with_no_copy_of_a_weight(make):
    unet = make()
    compiled = od.compile(unet.forward, backend="native")
    latents, timestep, text = unet_inputs(20, 28)
    inputs = (latents, timestep, [text, text], torch.randn(2, 24)) if make is sdxl_layout else (latents, timestep, text)
    results = []
    with counting() as moved:
        for _ in range(3):
            actual, expected = (
                getattr(x, "sample", x) for x in (by_engine("native", compiled, *inputs), unet(*inputs))
            )
            assert error(actual, expected) < 2e-5
            results.append(actual)
            merge_a_lora(unet)
    assert error(results[1], results[2]) > 0.01
    assert (moved.recordings, moved.compiles) == (1, 1)
    assert all(each.inputs for each in compiled.executables[0].runner.program.derived)


@pytest.fixture
def new_process(monkeypatch):
    def forget():
        restart()
        monkeypatch.setattr(ENGINES, "loaded", {})
        LOADED.clear()

    with mock.patch.dict(LOADED):
        yield forget


def kernels_entry(cache_dir):
    return next(entry for entry in Store(cache_dir).entries() if entry.about.subject.part == "Kernels")


def test_after_a_restart_it_needs_no_compiler_and_gives_the_same_bits(new_process, request):
    net, x = Net(), net_input()
    cold = by_engine("native", od.compile(net.forward, backend="native"), x)
    new_process()
    request.getfixturevalue("no_compiler")
    with counting() as moved:
        assert torch.equal(by_engine("native", od.compile(net.forward, backend="native"), x), cold)
    assert (moved.compiles, moved.cache_hits) == (0, 1)


def test_a_library_that_does_not_load_is_built_again(new_process, cache_dir):
    net, x = Net(), net_input()
    by_engine("native", od.compile(net.forward, backend="native"), x)
    entry, broken = kernels_entry(cache_dir), json.dumps({"library": "AAAA", "verdicts": {}})
    Store(cache_dir).write(entry.key, broken, entry.about)
    new_process()
    by_engine("native", od.compile(net.forward, backend="native"), x)
    assert Store(cache_dir).read(entry.key) != broken


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        ("no-such-compiler", "no C++ compiler was found"),
        pytest.param("false", "compiler failed", marks=pytest.mark.skipif(not shutil.which("false"), reason="Windows")),
    ],
)
def test_without_a_working_compiler_replay_answers_and_says_why(
    compiler, cause, new_process, no_compiler, monkeypatch, caplog
):
    new_process()
    monkeypatch.setenv("CXX", compiler)
    net, x = Net(), net_input()
    assert error(by_engine("replay", od.compile(net.forward, backend="native"), x), net(x)) < 1e-4
    assert cause in caplog.text


def test_a_kernel_that_gives_another_result_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(native_conv, "function", lambda *args, real=native_conv.function: 1.01 * real(*args))
    net, x = Net(), net_input()
    assert error(by_engine("replay", od.compile(net.forward, backend="native"), x), net(x)) < 1e-4
    assert "differed from eager's" in caplog.text


@pytest.mark.parametrize(
    ("smallest_model", "dtype", "instructions", "engine"),
    [
        (0, torch.float32, "", "native"),
        (0, torch.bfloat16, "_bf16", "replay"),
        (0, torch.bfloat16, "_fp16", "native"),
        (native.SMALLEST_MODEL_FOR_AUTO, torch.float32, "", "replay"),
    ],
)
def test_auto_takes_the_kernels_by_fixed_rules(smallest_model, dtype, instructions, engine, monkeypatch):
    features = [each for each in machine.cpu_features().split() if not each.endswith("16")]
    monkeypatch.setattr(machine, "cpu_features", lambda: " ".join([*features, f"avx512{instructions}"]))
    monkeypatch.setattr(measurements, "timed", timed := mock.Mock(return_value=(None, 1.0)))
    monkeypatch.setattr(native, "SMALLEST_MODEL_FOR_AUTO", smallest_model)
    net, x = Net().to(dtype), net_input().to(dtype)
    for compiles in (1, 0):
        with counting() as moved:
            assert error(by_engine(engine, od.compile(net.forward), x), net(x)) < (1e-4 if dtype.itemsize > 2 else 0.05)
        assert (moved.compiles, timed.call_count) == (compiles, 0)


def test_the_comparison_on_the_kernels_draws_none_of_the_hosts_random_numbers(cache_dir):
    net, x = Net(), net_input()
    before = torch.get_rng_state()
    with handicaps.at_any_size(), handicaps.losing():
        compiled = od.compile(net, options={"wait": True})
        compiled(x)
    assert report_of(compiled).engines == {"native"}
    assert torch.equal(torch.get_rng_state(), before)
    assert "auto" in {entry.about.engine for entry in Store(cache_dir).entries()}


@pytest.mark.parametrize("fault", [MemoryError(), OSError("failed to map segment from shared object")])
def test_a_passing_fault_while_the_kernels_load_costs_no_entry(fault, new_process, cache_dir, monkeypatch, request):
    net, x = Net(), net_input()
    by_engine("native", od.compile(net.forward, backend="native"), x)
    new_process()
    request.getfixturevalue("no_compiler")
    with monkeypatch.context() as patch:
        patch.setattr(cpu_kernels, "open_library", mock.Mock(side_effect=fault))
        assert error(od.compile(net.forward, backend="native")(x), net(x)) < 1e-4
    by_engine("native", od.compile(net.forward, backend="native"), x)
