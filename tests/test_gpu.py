"""The engines on a real GPU. Needs only the package's requirements, diffusers and pytest."""

import copy

import pytest
import torch

import onediff_sd_webui as od
from helpers import by_engine, by_graph, counting, diffusers_unet, error, merge_a_lora, restart, unet_inputs
from onediff_sd_webui.engines.cuda_device import CudaDevice
from onediff_sd_webui.engines.inductor import client as inductor
from onediff_sd_webui.engines.oneflow import client as oneflow

pytestmark = pytest.mark.gpu
TOLERANCE = 1e-2


def on_gpu(*size):
    return [tensor.cuda().half() for tensor in unet_inputs(*size)]


@pytest.fixture
def unets():
    eager = diffusers_unet().cuda().half()
    return od.compile(copy.deepcopy(eager), backend="replay"), eager


def sample(unets, steps=6, size=()):
    """Compares only after the last step, so that an overwritten result shows."""
    compiled, eager = unets
    with counting() as moved, torch.autocast("cuda"):
        calls = [on_gpu(*size) for _ in range(steps)]
        results = [by_graph(compiled, *inputs).sample for inputs in calls]
        assert (
            max(error(result, eager(*inputs).sample) for result, inputs in zip(results, calls, strict=True)) < TOLERANCE
        )
    return moved


def test_each_size_is_captured_once_and_they_replay_in_any_order(unets):
    assert [sample(unets, size=size).captures for size in [(32, 32), (64, 48), (32, 32), (64, 48)]] == [1, 1, 0, 0]


def test_a_smaller_size_fits_in_the_pool_of_a_larger(unets):
    def reserved_after(size):
        sample(unets, size=size)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    empty, large, both = reserved_after((8, 8)), reserved_after((192, 192)), reserved_after((176, 176))
    assert both - large < (large - empty) / 2


def test_a_merged_lora_needs_no_capture_and_a_moved_model_one(unets):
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


def test_a_timestep_on_the_cpu_is_not_frozen_into_the_capture(unets):
    (compiled, eager), (latents, _, text) = unets, on_gpu()
    with counting() as moved:
        for timestep in torch.tensor([999, 600, 300, 1]):
            expected = eager(latents, timestep, text).sample
            assert error(by_graph(compiled, latents, timestep, text).sample, expected) < TOLERANCE
    assert moved.captures == 1


def test_random_numbers_still_work_after_a_spoiled_capture():
    device = CudaDevice(torch.device("cuda", 0))
    with pytest.raises(RuntimeError):
        device.capture(lambda: [torch.ones(1, device="cuda").item()], None)
    assert torch.randn(64, device="cuda").std() > 0


def test_fp16_under_autocast_errs_at_most_twice_as_much_as_eager(unets):
    (compiled, eager), inputs = unets, on_gpu()
    exact = copy.deepcopy(eager).cpu().float()(*(tensor.cpu().float() for tensor in inputs)).sample
    assert sample(unets).captures == 1
    with torch.autocast("cuda"):
        assert error(by_graph(compiled, *inputs).sample.cpu(), exact) <= 2 * error(eager(*inputs).sample.cpu(), exact)


@pytest.mark.parametrize(("engine", "client"), [("inductor", inductor), ("oneflow", oneflow)])
def test_a_built_engine_follows_a_lora_on_the_last_card(engine, client):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    if missing := client.why_unavailable(device):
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
