"""int8's CUDA kernels on the emulator, and the graphs that a GPU gets."""

import collections
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import fetching_host
from helpers import as_on_a_gpu, error, op_names, record, run_graph, seed_parameters
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.kernels.declared.int8 import WIDEST_ON_A_GPU, ScaledTerm, int8_finish, int8_rows
from onediff_sd_webui.kernels.registry import DTYPES
from onediff_sd_webui.modes.int8 import layers, rewrite, trial
from onediff_sd_webui.passes import Late
from planned_calls import checked_against_its_plan

pytestmark = pytest.mark.native


def test_rows_of_any_width_from_any_terms(launched):
    for seed in range(24):
        pick = random.Random(seed).choice
        dtype, lead = pick(list(DTYPES.values())), pick([(1,), (3,), (2, 2)])
        widths = pick([[64], [320], [384], [1024, 4096], [8, 120], [3072, 12288], [WIDEST_ON_A_GPU]])

        def operand(width, sides=lead, pick=pick, dtype=dtype):
            return torch.randn(*sides, 2 * width).to(dtype).chunk(2, -1)[pick([0, 1])]

        terms = [[operand(each), pick(range(4)), pick([None, operand(each, ())]), None] for each in widths]
        scale, shift = operand(sum(widths), ()).float(), operand(sum(widths))
        after = pick([None, [1e-6], [1e-5, True, None, None, scale, 1.0, shift]])
        given = dtype, terms, after, pick([63, 127]), pick([0, 0, 1, 16, 64])
        (values, scales), (right_values, right_scales) = (
            checked_against_its_plan(int8_rows)(*given),
            int8_rows.reference(*given),
        )
        assert error(scales, right_scales) < 1e-5 and values.abs().amax(-1).eq(given[3]).all()
        assert (values.int() - right_values).abs().max() <= 1 and values.ne(right_values).float().mean() < 0.01


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_value_is_read_as_torch_reads_it(launched, stored):
    every_value = torch.arange(256, dtype=torch.uint8).view(stored)[None]
    read = checked_against_its_plan(int8_finish)(torch.float32, ScaledTerm(every_value))
    torch.testing.assert_close(read, every_value.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("on_the_emulator", [False, True])
def test_a_token_of_any_size_keeps_its_precision_and_a_nan_survives(on_the_emulator, request):
    if on_the_emulator:
        request.getfixturevalue("launched")
    x, weight = torch.randn(40, 512) * torch.logspace(-20, 20, 40)[:, None], torch.randn(64, 512)
    x[0], x[1, 5], x[2, 300], weight[3] = 0, torch.nan, torch.inf, 0
    actual = trial.linear(x, weight)
    assert not actual[0].any() and not actual[1:3].isfinite().any() and not actual[3:, 3].any()
    assert max(map(error, actual[3:], functional.linear(x, weight)[3:])) < 0.03


class Block(nn.Module):
    """Flux's single block and the feed-forward of its double one, without RoPE."""

    def __init__(self, width=128):
        super().__init__()
        self.q, self.k, self.v, self.wide, self.first = (nn.Linear(width, width) for _ in range(5))
        self.joined, self.last = nn.Linear(2 * width, width), nn.Linear(width, width)

    def forward(self, x, modulation):
        scale, shift, gate = modulation.chunk(3, -1)
        normal = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        attended = functional.scaled_dot_product_attention(*(x(normal)[:, None] for x in (self.q, self.k, self.v)))
        wide = functional.gelu(self.wide(normal), approximate="tanh")
        x = x + gate * self.joined(torch.cat([attended.reshape(x.shape), wide], 2))
        return x + self.last(functional.gelu(self.first(functional.layer_norm(x, x.shape[-1:])), approximate="tanh"))


@pytest.fixture
def recorded(monkeypatch):
    monkeypatch.setattr(layers, "ON_A_GPU", layers.Limits(8, 64))
    monkeypatch.setattr(rewrite, "largest_weight", lambda _: 63)  # since oneDNN multiplies them here
    block, inputs = seed_parameters(Block()), [torch.randn(2, 5, 128), torch.randn(2, 1, 384)]
    return inputs, *record(block, inputs, list(block.parameters()))


@pytest.mark.parametrize("is_block", [False, True])
def test_nothing_but_attention_is_left_between_the_matmuls(launched, recorded, is_block):
    inputs, graph, weights, eager = recorded
    graph = as_on_a_gpu(graph, is_block=is_block, of_modes=[Late(rewrite.use_int8)], of_engine=[use_cuda_kernels])
    assert 1e-3 < error(run_graph(graph, inputs, weights), eager) < 0.03
    # Seven weights and four inputs are rounded. Q, K, V and the two residuals are finished.
    assert collections.Counter(launched) == {"int8_rows": 7 + 4, "int8_finish": 5}
    assert not {"linear", "merged_linear", "stacked_weights", "gelu", "add", "mul", "cat"} & set(op_names(graph))


def test_no_fusion_reads_a_fetched_weight_after_its_release(launched, recorded):
    inputs, graph, weights, eager = recorded
    expected_events = fetching_host.fetch_each_weight(graph)
    graph = as_on_a_gpu(graph, of_modes=[Late(rewrite.use_int8)], of_engine=[use_cuda_kernels])
    fetching_host.events.clear()
    assert 1e-3 < error(run_graph(graph, inputs, weights), eager) < 0.03
    assert fetching_host.events == expected_events and op_names(graph).count("int8_matmul") == 7
