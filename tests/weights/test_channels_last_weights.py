"""The host's filters lie channels-last only while graphs run, and nobody can tell from their values."""

import copy
import io

import pytest
import safetensors.torch
import torch

from helpers import Net, by_graph, counting, error, merge_a_lora, net_input
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines.native import gpu_pass
from onediff_sd_webui.engines.replay.engine import Replay
from onediff_sd_webui.hosts.python.host import PythonHost
from onediff_sd_webui.runtime.job import Settings
from onediff_sd_webui.runtime.model import CompiledModel
from onediff_sd_webui.weights import channels_last

pytestmark = pytest.mark.skipif(not hasattr(torch._C, "_storage_Use_Count"), reason="this torch never turns a filter")


@pytest.fixture
def job(cache_dir, monkeypatch):
    """With the graph that a GPU would get."""
    monkeypatch.setattr(gpu_pass, "_suits", lambda _: True)
    monkeypatch.setattr(Replay, "own_passes", lambda *_: [gpu_pass.use_cuda_kernels])
    graphs = Graphs(cache_dir)

    def begin(net, turns=True):
        model = CompiledModel.of(net) or CompiledModel(net, PythonHost())
        return model.job(Settings(graphs, "replay", channels_last=turns))

    return begin


def turned(net):
    return sum(not weight.is_contiguous() for weight in net.parameters())


def traces(net):
    return [
        (id(each), each.data_ptr(), each.stride(), each.is_inference() or each._version) for each in net.parameters()
    ]


@pytest.mark.parametrize("loaded_for_inference", [False, True])
@pytest.mark.parametrize("runs_for_inference", [False, True])
def test_they_are_turned_in_place_and_left_as_they_were(job, loaded_for_inference, runs_for_inference):
    with torch.inference_mode(loaded_for_inference):
        net = Net(16).requires_grad_(not loaded_for_inference)
    x, before, saved = net_input(), traces(net), safetensors.torch.save(net.state_dict())
    expected = net(x)
    for recordings in (1, 0):
        with counting() as moved, torch.inference_mode(runs_for_inference), torch.no_grad(), job(net):
            assert error(by_graph(net, x), expected) < 1e-5
            assert turned(net) == 3 and [each[:2] for each in traces(net)] == [each[:2] for each in before]
        assert moved.recordings == recordings
        assert traces(net) == before and safetensors.torch.save(net.state_dict()) == saved


def test_a_host_that_does_not_allow_it_keeps_its_layout(job):
    with job(net := Net(16), turns=False):
        by_graph(net, net_input())
        assert not turned(net)


def test_they_are_restored_after_an_error_and_before_the_models_own_code_runs(job):
    net, x = Net(16), net_input()
    expected = net(x[:1])
    with pytest.raises(KeyboardInterrupt), job(net):
        by_graph(net, x)
        with torch.device("cpu"):  # under which every region is eager
            assert torch.equal(net(x[:1]), expected) and not turned(net)
        by_graph(net, x)
        assert by_graph(net, x[:1]).stride() == expected.stride() and turned(net)
        raise KeyboardInterrupt
    assert not turned(net) and torch.equal(net(x[:1]), expected)


def test_a_lora_that_is_merged_or_a_checkpoint_that_is_saved_meanwhile_is_whole(job):
    net, x = Net(16), net_input()
    twin, file = copy.deepcopy(net), io.BytesIO()
    with job(net):
        by_graph(net, x)
        for each in (net, twin):
            torch.manual_seed(1)
            merge_a_lora(each)
        assert turned(net) and error(by_graph(net, x), twin(x)) < 1e-5
        torch.save(held := net.state_dict(), file)
    assert not turned(net)
    for state in (torch.load(io.BytesIO(file.getvalue())), held, net.state_dict()):
        torch.testing.assert_close(state, twin.state_dict())


def test_a_filter_whose_memory_others_see_or_that_the_host_turned_is_left_alone(job):
    net = Net(16)
    alias, values = net.blocks[0].conv.weight.data, net.blocks[0].conv.weight.clone()
    net.blocks[1].to(memory_format=torch.channels_last)
    with job(net):
        by_graph(net, net_input())
        assert turned(net) == 2 and torch.equal(alias, values)
    assert turned(net) == 1


def test_one_that_there_is_no_memory_to_restore_is_restored_later(monkeypatch):
    def no_memory(*_):
        raise torch.cuda.OutOfMemoryError

    weight, kept = torch.randn(8, 8, 3, 3), channels_last.ChannelsLastWeights()
    values = weight.clone()
    kept.turn("a", [weight])
    with monkeypatch.context() as patch:
        patch.setattr(channels_last, "_reorder", no_memory)
        kept.restore()
    kept.restore("another region")
    assert not weight.is_contiguous()
    kept.restore()
    assert weight.is_contiguous() and torch.equal(weight, values)


def test_a_torch_that_cannot_tell_who_shares_a_filter_turns_none_and_keeps_the_graph(job, monkeypatch):
    monkeypatch.delattr(torch._C, "_storage_Use_Count")
    net, x = Net(16), net_input()
    expected = net(x)
    with job(net):
        assert error(by_graph(net, x), expected) < 1e-5
        assert turned(net) == 0
