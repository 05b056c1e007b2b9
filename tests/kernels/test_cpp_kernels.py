"""The C++ kernels against torch in double precision, built for each processor that this one can stand for."""

import functools
import random

import pytest
import torch
from torch.nn import functional

from helpers import (
    diffusers_unet,
    error,
    ldm_unet,
    op_names,
    recorded_unet,
    rewritten,
    run_graph,
)
from onediff_sd_webui import passes
from onediff_sd_webui.cache import machine
from onediff_sd_webui.engines import toolchain
from onediff_sd_webui.engines.libraries import open_library
from onediff_sd_webui.engines.native import cpu_builder
from onediff_sd_webui.engines.native.cpu_pass import use_cpp_kernels
from onediff_sd_webui.engines.native.kernel_trials import fault_of
from onediff_sd_webui.graph.nodes import calls, spec
from onediff_sd_webui.kernels import scratch
from onediff_sd_webui.kernels.cpp.launches import Cpp, CppLaunches
from onediff_sd_webui.kernels.declared.attention import native_attention
from onediff_sd_webui.kernels.declared.convolution import native_conv
from onediff_sd_webui.kernels.declared.digest import digest
from onediff_sd_webui.kernels.declared.int8 import _rotated, group_of, native_int8_linear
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
TARGETS["alderlake"] = "avx_vnni"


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


def test_any_linear_layer_in_int8(kernels):
    for pick in cases(30):
        rows, depth, width = pick([1, 7, 77, 2100]), pick([64, 320, 384, 1280, 2304]), pick([8, 15, 64, 70])
        rows, gated = min(rows, 2100 * 320 // depth), pick([False, True])
        x, weight = any_layout(pick, 2, rows, depth), any_layout(pick, width << gated, depth) / depth**0.5
        given = x, weight, pick([None, torch.randn(width << gated)]), gated, pick([None, torch.randn(2, rows, width)])
        assert 1e-3 < error(checked_against_its_plan(native_int8_linear)(*given), native_linear(*given)) < 0.04


@pytest.mark.parametrize("depth", [64, 1024])
@pytest.mark.parametrize("filled", [1, 2, 8, 16, 64])
def test_no_sum_of_bytes_overflows_where_every_rotated_value_is_extreme(kernels, depth, filled):
    """Each row meets itself and its negative, which gives the largest sums that there are."""
    rotation = _rotated(torch.eye(depth)) / group_of(depth) ** 0.5
    patterns = torch.cat([torch.ones(1, depth), torch.randn(20, depth).sign()])
    masks = [(torch.arange(depth) % 64 < filled), torch.arange(depth) % (64 // filled) == 0]
    x = torch.cat([sign * patterns * mask for sign in (1, -1) for mask in masks]) @ rotation.T
    actual, expected = native_int8_linear(x, x, None, False, None), x.double() @ x.double().T
    assert (actual - expected).abs().max() < 0.04 * expected.max()


def test_in_int8_a_token_of_any_size_keeps_its_precision_and_a_nan_survives(kernels):
    x, weight = torch.randn(40, 512) * torch.logspace(-25, 25, 40)[:, None], torch.randn(64, 512)
    x[0], x[1, 5], x[2, 300], weight[3] = 0, torch.nan, torch.inf, 0
    actual = native_int8_linear(x, weight, None, False, None)
    assert not actual[0].any() and not actual[1:3].isfinite().any() and not actual[3:, 3].any()
    assert max(map(error, actual[3:], functional.linear(x, weight)[3:])) < 0.03
    weight[7, 9] = torch.nan
    assert native_int8_linear(x, weight, None, False, None)[:, 7].isnan().all()


@pytest.mark.parametrize("spoil", [lambda x: x[:, 77].add_(300), lambda x: x.add_(10)], ids=["outlier", "mean"])
def test_in_int8_neither_an_outlier_nor_a_shared_mean_adds_to_the_error(kernels, spoil):
    x, weight = torch.randn(64, 1024), torch.randn(64, 1024)
    spoil(x)
    assert error(native_int8_linear(x, weight, None, False, None), x @ weight.T) < 0.02


@pytest.mark.parametrize("dtype", [*HALVES, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_narrow_weight_gives_the_bits_of_its_fp32_copy(kernels, dtype):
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
    for name in ("native_linear", "native_int8_linear", "native_conv", "native_attention", "native_norm_table"):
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
