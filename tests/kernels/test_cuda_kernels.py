"""The CUDA kernels' own text on a CPU, against torch, with every access checked."""

import copy
import functools
import random

import pytest
import torch
from torch.nn import functional

import cuda_emulator
import transformer_pipelines
from helpers import as_on_a_gpu, diffusers_unet, error, ldm_unet, op_names, record, recorded_unet, run_graph
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.kernels.cuda import nvrtc
from onediff_sd_webui.kernels.cuda.launches import Cuda
from onediff_sd_webui.kernels.cuda.libraries import NvidiaError
from onediff_sd_webui.kernels.declared import group_norm
from onediff_sd_webui.kernels.declared.digest import digest
from onediff_sd_webui.kernels.declared.group_norm import biased_group_norm, joined_group_norm
from onediff_sd_webui.kernels.declared.rows import biased_sum, summed_layer_norm
from onediff_sd_webui.kernels.declared.tokens import GELU, Norm, Term, joined_norms, joined_terms
from onediff_sd_webui.kernels.plans import PlannedCall
from onediff_sd_webui.kernels.registry import DTYPES, KERNELS, LOADED, Loaded, Unsuited
from onediff_sd_webui.weights import digests
from planned_calls import by_plan, checked_against_its_plan
from token_samples import in_double, random_parts

pytestmark = pytest.mark.native
CPU = torch.device("cpu")
LIMITS = {torch.float16: 6e-4, torch.bfloat16: 5e-3, torch.float32: 2e-6}


@pytest.fixture
def card(emulator, monkeypatch):
    """The modules by dtype. Results start as NaN, so that an element that is never written shows."""
    cuda_emulator.install(emulator, monkeypatch.setattr)
    modules = {dtype: cuda_emulator.Module(bytes(emulator / f"{name}.so")) for name, dtype in DTYPES.items()}
    for dtype, module in modules.items():
        monkeypatch.setitem(LOADED, (CPU, dtype), Loaded(Cuda, module))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_strided", poisoning(torch.empty_strided))  # with which plans allocate
    return modules


def poisoning(allocate):
    @functools.wraps(allocate)
    def poisoned(*args, **kwargs):
        made = allocate(*args, **kwargs)
        with torch._C.DisableTorchFunction():  # or a trace would see a write, and make no plan
            return made.fill_(torch.nan) if made.is_floating_point() and made.numel() < 1 << 24 else made

    return poisoned


def geglu(x):
    value, gate = x.chunk(2, -1)
    return joined_terms([Term(gate, GELU, value)], -1)


def exact_geglu(x):
    value, gate = x.double().chunk(2, -1)
    return value * functional.gelu(gate)


def results_of(result):
    return [result] if torch.is_tensor(result) else list(result)


def assert_right(card, op, *arguments, limit=None):
    """On the kernel, and with the same bits by its plan, and whichever thread and block comes first."""
    dtype = arguments[0].dtype
    module, wide = card[dtype], [each.double() if torch.is_tensor(each) else each for each in arguments]
    module.launched.clear()
    module.runs_backwards = False
    actual = results_of(op(*arguments))
    assert module.launched
    module.runs_backwards = True
    for got, again, wanted in zip(
        actual, results_of(by_plan(op, *arguments)), results_of(op.reference(*wide)), strict=True
    ):
        assert got.dtype == dtype and torch.equal(got, again) and got.stride() == again.stride()
        assert error(got, wanted) < (limit or LIMITS[dtype])


@pytest.fixture(autouse=True)
def references_in_double(monkeypatch):
    monkeypatch.setattr(
        group_norm,
        "wide_group_norm",
        lambda x, *rest: functional.group_norm(x.double(), rest[0], *(e.double() for e in rest[1:3]), rest[3]).to(
            x.dtype
        ),
    )


def image(dtype, *shape, layout=torch.channels_last):
    return torch.randn(shape).to(dtype).contiguous(memory_format=layout)


@pytest.mark.parametrize("dtype", LIMITS)
def test_any_group_norm(card, dtype):
    chance = random.Random(0)
    for channels, groups in [(8, 1), (24, 3), (96, 32), (320, 32), (256, 256), (2560, 32), (4096, 2), (40, 20)]:
        batch, height, width = chance.randint(1, 3), chance.randint(1, 13), chance.randint(2, 17)
        layout = chance.choice([torch.channels_last, torch.contiguous_format])
        x, (bias, weight, offset) = (
            image(dtype, batch, channels, height, width, layout=layout),
            torch.randn(3, channels).to(dtype),
        )
        shift = torch.randn(batch, channels + 16).to(dtype)[:, 8:-8, None, None]
        added = chance.choice([(None, None), (bias, None), (bias, shift)])
        assert_right(card, biased_group_norm, x, *added, groups, weight, offset, 1e-5, chance.random() < 0.5)


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize(("own", "skipped", "groups"), [(8, 16, 3), (640, 320, 32), (32, 64, 32)])
def test_a_skip_is_joined_even_where_a_group_spans_both(card, dtype, own, skipped, groups):
    x, skip = image(dtype, 2, own, 7, 9), 3 + image(dtype, 2, skipped, 7, 9)
    assert_right(card, joined_group_norm, x, skip, groups, *torch.randn(2, own + skipped).to(dtype), 1e-6, True)


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("bands", [2, 4, 8])
def test_blocks_may_take_bands_of_groups(card, dtype, bands, monkeypatch):
    """The skip begins inside a band, the last slice is short, and the lanes are no power of two."""
    width = 960 // bands // 8
    monkeypatch.setattr(group_norm, "_norm_shape", lambda *_: ((width, 512 // width), bands, 37))
    x, skip, (bias, *vectors) = (
        image(dtype, 2, 640, 7, 13),
        3 + image(dtype, 2, 320, 7, 13),
        torch.randn(3, 960).to(dtype),
    )
    assert_right(card, joined_group_norm, x, skip, 32, *vectors, 1e-6, True)
    shift = torch.randn(2, 960, 1, 1).to(dtype)
    assert_right(card, biased_group_norm, torch.cat([x, skip], 1), bias, shift, 32, *vectors, 1e-6, False)


@pytest.mark.parametrize("shape", [(2, 320, 64, 64), (2, 640, 32, 32), (2, 1280, 16, 16)])
def test_a_group_norm_reads_far_fewer_moments_than_values_and_no_value_twice(card, shape):
    module, x, vector = card[torch.float16], image(torch.float16, *shape), torch.randn(shape[1]).half()
    fetched = {}
    for operand, module.watched_field in (("moments", 2), ("values", 3)):
        normal = biased_group_norm(x, None, None, 32, vector, vector, 1e-5, False)
        fetched[operand] = module.watched_bytes
    assert error(normal, biased_group_norm.reference(x.double(), None, None, 32, vector, vector, 1e-5, False)) < 6e-4
    assert fetched["values"] == x.nbytes and 0 < fetched["moments"] <= x.nbytes / 4


@pytest.mark.parametrize("heads_first", [True, False])
def test_rope_reads_its_table_once_for_many_heads(card, heads_first):
    module, x, table = card[torch.bfloat16], torch.randn(1, 32, 24, 128).bfloat16(), torch.randn(1, 32, 1, 256)
    x, table = (each.transpose(1, 2) if heads_first else each for each in (x, table))
    module.watched_field = 4 + 6 * 5  # after the extent, and six other operands
    parts = [list(Norm(x, 1e-6, matrices=table))]
    rotated = joined_norms(parts, 0)
    assert error(rotated, joined_norms.reference(*in_double(parts, 0))) < LIMITS[torch.bfloat16]
    assert table.nbytes <= module.watched_bytes <= x.nbytes / 3


def test_long_slices_far_from_zero_with_an_outlier_first(card, monkeypatch):
    monkeypatch.setattr(group_norm, "_NORM_BLOCKS", 3)
    x, (weight, offset) = image(torch.float32, 1, 512, 23, 29) + 300, torch.randn(2, 512)
    x[0, :, 0, 0] += 100
    assert_right(card, biased_group_norm, x, None, None, 32, weight, offset, 1e-5, False, limit=5e-5)
    loud = (9000 * torch.randn(1, 8, 16, 16)).half()  # its squares are far beyond fp16
    assert_right(card, biased_group_norm, loud, None, None, 2, *torch.randn(2, 8).half(), 1e-6, True)


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("shape", [(1, 8), (2, 77, 320), (3, 5, 1280), (7, 2048), (2, 1, 3, 264)])
def test_any_rows(card, dtype, shape):
    x, addend = (5 + torch.randn(shape)).to(dtype), torch.randn(shape).to(dtype)
    for added in (None, addend):
        vectors = torch.randn(2, shape[-1]).to(dtype)
        assert_right(card, summed_layer_norm, x, added, *vectors, 1e-5, limit=5 * LIMITS[dtype])
    both = torch.cat([x, 4 * addend], -1)
    assert error(checked_against_its_plan(geglu)(both), exact_geglu(both)) < LIMITS[dtype]
    assert card[dtype].launched[-1] == "term_rows"


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (3, 40, 7, 11)])
def test_any_sum(card, dtype, shape):
    for addend in (None, image(dtype, *shape), image(dtype, *shape, layout=torch.contiguous_format)):
        assert_right(card, biased_sum, image(dtype, *shape), torch.randn(shape[1]).to(dtype), addend)


def test_bf16_is_rounded_as_torch_rounds_it(card):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(1, 8, -1, 1)
    addend = x.flip(2).roll(3000, 2) / 3
    actual = biased_sum(x, torch.zeros(8).bfloat16(), addend)
    torch.testing.assert_close(actual, (x.float() + addend.float()).bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert card[torch.bfloat16].launched


@pytest.mark.parametrize("dtype", LIMITS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_is_never_swallowed(card, dtype, value):
    x, ones = image(dtype, 1, 16, 5, 5), torch.ones(16).to(dtype)
    x[0, 3, 4, 4] = value
    rows = x.permute(0, 2, 3, 1)
    assert biased_group_norm(x, None, None, 2, ones, ones, 1e-5, True)[0, :8].isnan().all()
    assert summed_layer_norm(rows, None, ones, ones, 1e-5)[0][0, 4, 4].isnan().all()
    assert not geglu(rows).isfinite().all()


def test_the_digest_is_the_one_that_torch_computes(card):
    weights = [torch.randn(shape).half() for shape in [(8,), (300, 1000), (2048,), (2056,), *[(24, 8)] * 70]]
    weights.append(image(torch.float16, 16, 8, 3, 3))
    assert torch.equal(digests.digest_of(weights), digest.reference(weights, digests.factors_on(CPU)))
    assert card[torch.float16].launched == ["digest"] * 2


def test_offsets_reach_beyond_32_bits(card, monkeypatch):
    """Only the last block runs, so the rest of this memory is never touched."""
    module, width = card[torch.float16], 1024
    module.runs_the_last_block_only = True
    rows = torch.empty(2**32 // width + 8, width, dtype=torch.float16)
    rows[-8:] = last = torch.randn(8, width).half()
    vector, as_image = torch.randn(width).half(), rows.view(1, -1, 1, width).permute(0, 3, 1, 2)
    expected = functional.layer_norm(last.float(), (width,), vector.float(), vector.float())[-1]
    assert error(summed_layer_norm(rows, None, vector, vector, 1e-5)[0][-1], expected) < 1e-3
    assert error(geglu(rows)[-1], exact_geglu(last.float())[-1]) < 1e-3
    assert error(biased_sum(as_image, vector, None)[0, :, -1, 0], last[-1].float() + vector) < 1e-3
    monkeypatch.setattr(group_norm, "_NORM_BLOCKS", 2**21)
    images = rows[8:].view(2**15, -1, 1, width).permute(0, 3, 1, 2)
    biased_group_norm(images, None, None, 32, vector, vector, 1e-5, False)
    assert module.launched == ["layer_norm", "term_rows", "add_biased", "group_moments", "group_normalise"]


def test_what_a_kernel_cannot_take_goes_to_torch(card, monkeypatch):
    x, vector = image(torch.float32, 2, 16, 3, 3), torch.randn(16)
    misaligned = torch.randn(17)[1:]
    calls = [
        (biased_sum, x, misaligned, None),
        (biased_sum, x, vector, x[:1]),
        (biased_sum, x, vector, x.double()),
        (biased_sum, x[:, :12], vector[:12], None),
        (biased_sum, x[:0], vector, None),
        (joined_terms, [Term(torch.randn(3, 12), GELU)], -1),
        (summed_layer_norm, torch.randn(2, 2056), None, *torch.randn(2, 2056), 1e-5),
        (biased_group_norm, image(torch.float32, 1, 4104, 2, 2), None, None, 2, *torch.randn(2, 4104), 1e-5, True),
        (biased_group_norm, image(torch.float32, 1, 512, 2, 2), None, None, 512, *torch.randn(2, 512), 1e-5, True),
        (biased_group_norm, image(torch.float32, 65536, 8, 1, 2), None, None, 2, *torch.randn(2, 8), 1e-5, True),
        (joined_group_norm, x[:, :4], x[:, 4:], 2, vector, vector, 1e-5, True),
    ]
    for op, *arguments in calls:
        assert all(map(torch.equal, results_of(op(*arguments)), results_of(op.reference(*arguments))))
    monkeypatch.setitem(LOADED, (CPU, torch.float32), Loaded(Cuda, card[torch.float32], left_out={"joined_terms"}))
    geglu(torch.randn(3, 32))
    assert card[torch.float32].launched == []
    biased_sum(x, vector, None)
    assert card[torch.float32].launched == ["add_biased"]


def test_a_plan_launches_only_on_aligned_addresses_and_on_the_kernels_that_are_loaded(card, monkeypatch):
    call, values, launched = PlannedCall(biased_sum), torch.randn(100), card[torch.float32].launched
    x = image(torch.float32, 1, 64, 2, 2)

    def launches_for(start):
        launched.clear()
        bias = values[start : start + 64]
        assert error(call.run(x, bias, None), x + bias.view(-1, 1, 1)) < 1e-6
        return len(launched)

    assert [launches_for(start) for start in (0, 4, 5, 9, 8)] == [1, 1, 0, 0, 1]
    with monkeypatch.context() as patch:
        patch.setitem(LOADED, (CPU, torch.float32), Loaded(Cuda, card[torch.float32], left_out={"biased_sum"}))
        assert launches_for(0) == 0
    assert launches_for(0) == 1


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        ("if (at >= job.elements) return;", "if (at > job.elements) return;", "outside the operands"),
        ("job.bias + at % job.width", "job.bias + at % 8 + 1", "misaligned"),
        ("of_threads[NORM_THREADS]", "of_threads[PACK]", "outside an array"),
        ("  Moments own = {};\n", "  Moments own = {};\n  if (!joiners.thread) return;\n", "only some threads"),
    ],
)
def test_the_emulator_catches_a_fault(card, emulator, monkeypatch, right, wrong, fault):
    name, text = fault.replace(" ", "_"), nvrtc.source("float32")
    cuda_emulator.build_kernels(emulator, name, text.replace(right, wrong))
    monkeypatch.setitem(
        LOADED, (CPU, torch.float32), Loaded(Cuda, cuda_emulator.Module(bytes(emulator / f"{name}.so")))
    )
    x, vector = image(torch.float32, 1, 16, 9, 9), torch.randn(16)
    with pytest.raises(NvidiaError, match=fault):
        biased_group_norm(biased_sum(x, vector, None), None, None, 2, vector, vector, 1e-5, True)


@pytest.mark.parametrize(("make", "dtype"), [(ldm_unet, torch.bfloat16), (diffusers_unet, torch.float32)])
def test_a_whole_unet_runs_on_the_kernels(card, monkeypatch, make, dtype):
    graph, inputs, weights, eager, exact = recorded_unet(make, dtype, size=8)
    graph = as_on_a_gpu(graph, of_engine=[use_cuda_kernels])
    names = set(op_names(graph))
    unused = {name for name, each in KERNELS.items() if Cuda in each.codes} - names
    assert unused == {"joined_norms", "digest", "int8_rows", "int8_finish"}
    assert not {"group_norm", "wide_group_norm", "layer_norm", "gelu"} & names
    unsuited = []
    monkeypatch.setattr(Unsuited, "__init__", lambda _: unsuited.append(None))
    assert error(run_graph(graph, inputs, weights), exact) < max(1e-5, 1.5 * error(eager, exact))
    assert len(unsuited) == 1  # the bias of the last convolution, which has four channels


@pytest.mark.parametrize("dtype", LIMITS)
def test_any_tokens(card, dtype):
    chance, module = random.Random(0), card[dtype]
    for _ in range(12):
        both = joined_norms, joined_terms
        for op, arguments in zip(both, random_parts(chance, dtype), strict=True):
            module.launched.clear()
            module.runs_backwards = chance.random() < 0.5
            assert error(op(*arguments), op.reference(*in_double(*arguments))) < LIMITS[dtype]
            assert len(module.launched) == len(arguments[0])
            checked_against_its_plan(op)(*arguments)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fluxs_blocks_in_half_precision_run_on_the_kernels_and_are_nearer_the_truth_than_eager(card, dtype):
    pytest.importorskip("diffusers.hooks")
    model = transformer_pipelines.flux_transformer().to(dtype)
    given = [torch.randn(shape).to(dtype) for shape in ((1, 24, 16), (1, 9, 48), (1, 32), (1,), (24, 3), (9, 3))]
    graph, weights, eager = record(lambda *given: model(*given).sample, given, list(model.parameters()))
    result = run_graph(as_on_a_gpu(graph, of_engine=[use_cuda_kernels]), given, weights)
    exact = copy.deepcopy(model).float()(*(each.float() for each in given)).sample
    assert card[dtype].launched.count("norm_rows") == 8 + 2 * 3 + 1 and error(result, exact) < 1.1 * error(eager, exact)
