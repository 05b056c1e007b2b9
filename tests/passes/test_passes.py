"""Each rewrite against the graph that it started from."""

import random

import pytest
import torch
from torch.nn import functional

from helpers import error, rewritten
from onediff_sd_webui import passes
from onediff_sd_webui.kernels import winograd
from onediff_sd_webui.kernels.channels_last import channels_last_group_norm, to_channels_last


@pytest.mark.parametrize(
    ("function", "dtype", "remaining"),
    [
        (lambda x: functional.dropout(x.float().clone(), training=False).sin() / 1.0, torch.float32, ["sin"]),
        (lambda x: x.view(-1).view(2, 3).permute(0, 1).expand(2, -1).contiguous().sin() * 1, torch.float32, ["sin"]),
        (lambda x: x.float().bfloat16().sin(), torch.bfloat16, ["sin"]),
        (lambda x: x.bfloat16().float(), torch.float32, ["cast", "cast"]),
        (lambda x: (x * 9).long() / 1, torch.float32, ["mul", "cast", "div"]),
        (lambda x: (x * 9).div(1, rounding_mode="floor"), torch.float32, ["mul", "div"]),
        (lambda x: x.sin()[:, :2].T, torch.float32, ["sin", "getitem", "permute"]),
    ],
)
def test_no_ops(function, dtype, remaining):
    assert rewritten(passes.drop_no_ops, function, [torch.randn(2, 3).to(dtype)], tolerance=0) == remaining


def test_repeats():
    def function(x):
        return x.sin() + x.sin() + (x.long() * 1).div(2) + (x.long() * 1.0) + x.cos() * 2 + x.cos() * 3

    ops = rewritten(passes.merge_repeats, function, [torch.randn(5)], tolerance=0)
    assert [ops.count(name) for name in ("sin", "cos", "cast", "mul")] == [1, 1, 1, 4]


@pytest.mark.parametrize("seed", range(60))
def test_any_convolution(seed):
    pick = random.Random(seed).choice
    groups, window = pick([1, 1, 1, 2]), pick([(1, 1), (3, 3), (3, 3), (3, 1), (2, 2)])
    channels, outputs = pick([4, 64, 96]), pick([2, 64, 80])
    x = torch.randn(pick([1, 2, 3]), channels, pick([5, 8, 33, 46]), pick([6, 31, 48]))
    weight, bias = torch.randn(outputs, channels // groups, *window), pick([None, torch.randn(outputs * 2)[::2]])
    if pick([False, True]):
        x, weight = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
    steps = pick([1, 1, 1, 2, (2, 1)]), pick([0, 1, 1, 2, (1, 0), "valid"]), pick([1, 1, 1, 1, 2])
    rewritten(passes.rewrite, lambda x: functional.conv2d(x, weight, bias, *steps, groups), [x], [weight, bias])


@pytest.mark.parametrize("shape", [(2, 32, 32), (1, 45, 47), (3, 70, 66), (40, 7, 8), (1, 3, 1100)])
@pytest.mark.parametrize("padding", [0, 1, 2])
def test_winograd(shape, padding):
    x, weight, bias = torch.randn(shape[0], 64, *shape[1:]), torch.randn(80, 64, 3, 3), torch.randn(80)
    ops = rewritten(passes.use_winograd, lambda x: functional.conv2d(x, weight, bias, 1, padding), [x], [weight, bias])
    assert "winograd_conv" in ops


def test_a_large_weight_with_few_tiles_is_transformed_on_each_call():
    x, weight = torch.randn(2, 1400, 16, 16), torch.randn(1280, 1400, 3, 3)
    ops = rewritten(passes.use_winograd, lambda x: functional.conv2d(x, weight, padding=1), [x], [weight])
    assert ops == ["winograd_conv"]


def test_winograd_without_kept_filters_gives_the_same(monkeypatch):
    monkeypatch.setattr(winograd, "WEIGHT_BLOCK", 64 * 32)
    x, weight = torch.randn(2, 64, 32, 32), torch.randn(80, 64, 3, 3)
    kept = winograd.winograd_conv(x, weight, winograd.winograd_filters(weight), None, 1)
    assert error(kept, functional.conv2d(x, weight, padding=1)) < 1e-5
    assert torch.equal(winograd.winograd_conv(x, weight, None, None, 1), kept)


def test_half_precision_keeps_torchs_own_kernels():
    x, weight = torch.randn(2, 64, 32, 32).bfloat16(), torch.randn(64, 64, 3, 3).bfloat16()
    assert rewritten(passes.rewrite, lambda x: functional.conv2d(x, weight), [x], [weight], 0) == ["conv2d"]


@pytest.mark.parametrize(
    ("dim", "swap", "approximate", "fused"),
    [(-1, False, "none", True), (-1, True, "none", False), (1, False, "none", False), (-1, False, "tanh", False)],
)
def test_geglu(dim, swap, approximate, fused):
    weight, bias = torch.randn(64, 16), torch.randn(64)
    last = torch.randn(8, 32 if dim == -1 else 64)

    def function(x):
        value, gate = functional.linear(x, weight, bias).chunk(2, dim)[:: -1 if swap else 1]
        return functional.linear(value * functional.gelu(gate, approximate=approximate), last)

    ops = rewritten(passes.fuse_geglu, function, [torch.randn(2, 1100, 16)], [weight, bias, last])
    assert (ops == ["onednn_feed_forward"]) is fused
    assert "linear" in rewritten(passes.fuse_geglu, function, [torch.randn(2, 8, 16)], [weight, bias, last])


@pytest.mark.parametrize(("side", "expected"), [(4, "conv2d"), (32, "onednn_patch_conv")])
def test_a_small_convolution_stays_off_onednn(side, expected):
    x, weight = torch.randn(1, 64, side, side), torch.randn(64, 64, 1, 1)
    assert rewritten(passes.use_onednn, lambda x: functional.conv2d(x, weight), [x], [weight]) == [expected]


@pytest.mark.parametrize("shape", [(300, 128), (2, 150, 128), (2, 3, 50, 128)])
def test_onednn_linear_reads_any_layout(shape):
    weight, bias = torch.randn(128, 96).T, torch.randn(192)[::2]
    x = torch.randn(*shape[::-1]).permute(*reversed(range(len(shape))))
    ops = rewritten(passes.use_onednn, lambda x: functional.linear(x, weight, bias), [x], [weight, bias])
    assert ops == ["onednn_linear"]


@pytest.mark.parametrize("mean", [0, 100])
def test_channels_last_group_norm_is_exact_far_from_zero(mean):
    weight, bias, x = torch.randn(64), torch.randn(64), torch.randn(2, 64, 40, 40)

    def function(x):
        return functional.silu(functional.group_norm(x + mean, 32, weight, bias))

    ops = rewritten(passes.use_channels_last, function, [x], [weight, bias])
    assert ops == ["add", "to_channels_last", "channels_last_group_norm"]


def test_channels_last_group_norm_is_exact_on_a_large_image_with_a_few_loud_pixels():
    x = torch.randn(1, 16, 512, 512)
    x[:, :, 0, :4] *= 3000  # as in SDXL's VAE
    normal = channels_last_group_norm(to_channels_last(x), 4, None, None, 1e-6, False)
    assert error(normal, functional.group_norm(x.double(), 4, eps=1e-6)) < 1e-6


def test_a_norm_that_is_also_read_without_its_silu_keeps_its_value():
    def function(x):
        normal = functional.group_norm(x, 2)
        return functional.silu(normal) + normal.view(-1).view(x.shape)

    assert "silu" in rewritten(passes.use_channels_last, function, [torch.randn(2, 8, 4, 4)])
