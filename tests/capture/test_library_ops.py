"""The ops of comfy-kitchen are nodes of a block's graph, also those that write in place."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import onediff_sd_webui as od
from helpers import by_graph, counting, error, report_of
from onediff_sd_webui.capture.host import Host

if not hasattr(torch.library, "custom_op"):
    pytest.skip("comfy-kitchen needs a newer torch", allow_module_level=True)
kitchen = pytest.importorskip("comfy_kitchen")

HEADS, SIDE = 2, 8


@torch.library.custom_op("onediff_tests::turn", mutates_args=("k", "q"))
def turn(angle: float, q: torch.Tensor, k: torch.Tensor) -> None:
    """It has no twin that works out of place."""
    q.mul_(angle)
    k.add_(q)


@pytest.fixture(autouse=True)
def the_tests_library_is_trusted(monkeypatch):
    monkeypatch.setattr(Host, "op_libraries", Host.op_libraries | {"onediff_tests"})


def turned(q, k, *_):
    torch.ops.onediff_tests.turn(0.5, q, k=k)
    return q, k


def through_other_views(q, k, freqs, scale):
    kitchen.rms_rope_split_half_(q.view(q.shape), k.view(k.shape), freqs, scale)
    return q, k


ROPES = {
    "new results": lambda q, k, freqs, scale: kitchen.rms_rope(q, k, freqs, scale, epsilon=1e-5),
    "one result": lambda q, k, freqs, scale: (kitchen.apply_rope1(q, freqs), k),
    "both in place": lambda q, k, freqs, scale: kitchen.rms_rope_(q, k, freqs, scale),
    "one in place": lambda q, k, freqs, scale: (q, kitchen.apply_rope1_(k, freqs)),
    "through other views": through_other_views,
    "no twin": turned,
}


class Attention(nn.Module):
    def __init__(self, rope, reads_the_buffer):
        super().__init__()
        self.qkv, self.scale = nn.Linear(16, 3 * HEADS * SIDE), nn.Parameter(torch.rand(SIDE) + 0.5)
        self.rope, self.reads_the_buffer = rope, reads_the_buffer

    def forward(self, x, freqs):
        buffer = self.qkv(x)
        q, k, v = buffer.unflatten(-1, (3, HEADS, SIDE)).unbind(2)
        q, k = self.rope(q, k, freqs, self.scale)
        attended = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)))
        return attended + buffer.sin().sum() if self.reads_the_buffer else attended


def frequencies():
    return torch.randn(1, 5, 1, SIDE // 2, 2, 2)


@pytest.mark.parametrize("reads_the_buffer", [False, True])
@pytest.mark.parametrize("rope", ROPES)
def test_a_block_is_one_graph_and_a_warm_start_does_no_arithmetic_to_record_it(rope, reads_the_buffer):
    block = Attention(ROPES[rope], reads_the_buffer).requires_grad_(False)
    for extra_calls in (1, 0):
        compiled = od.compile(block.forward, backend="replay")
        with counting() as moved:
            for _ in range(2):
                given = torch.randn(1, 5, 16), frequencies()
                assert error(by_graph(compiled, *given), block(*given)) < 1e-5
        report = report_of(compiled)
        assert (report.graph_runs, report.breaks, moved.recordings, moved.extra_calls) == (2, set(), 1, extra_calls)
    ops = [op.name for each in compiled.executables for op in each.runner.program.body.ops]
    assert ops.count("host_call") == 1
    assert reads_the_buffer or not {"with_view", "view_of"} & set(ops)  # V is read without a copy of the buffer


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_caller_sees_both_writes_to_its_own_buffer(overlaps):
    def step(buffer, freqs):
        q, k = buffer[:, :, :HEADS], buffer[:, :, HEADS - overlaps :][:, :, :HEADS]
        return kitchen.apply_rope_(q, k, freqs)[1] * 2 if not overlaps else turned(q.clone(), k)[1] + turned(k, k)[0]

    compiled = od.compile(step)
    for _ in range(3):
        twin, freqs = (buffer := torch.randn(1, 5, 3 * HEADS, SIDE)).clone(), frequencies()
        assert error(by_graph(compiled, buffer, freqs), step(twin, freqs)) < 1e-6
        assert error(buffer, twin) < 1e-6
    assert bool(report_of(compiled).breaks) == overlaps


def test_a_replaced_wrapper_is_noticed(monkeypatch):
    def step(q, freqs):
        return kitchen.apply_rope1(q, freqs) + 1

    compiled, given = od.compile(step), (torch.randn(1, 5, HEADS, SIDE), frequencies())
    before = by_graph(compiled, *given)
    monkeypatch.setattr(kitchen, "apply_rope1", kitchen.apply_rope_split_half1)
    assert error(by_graph(compiled, *given), step(*given)) < 1e-6 < error(before, step(*given))
