"""Weights that are results of nodes: cast from fp8, or fetched by the host and then released."""

import collections

import pytest
import torch
from torch.nn import functional

import fetching_host
import transformer_pipelines
from fetching_host import fetch_around, fetch_each_weight
from helpers import as_on_a_gpu, diffusers_unet, error, op_names, record, run_graph, unet_inputs
from onediff_sd_webui import passes
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.engines.native.cpu_pass import use_cpp_kernels
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.engines.program import Program
from onediff_sd_webui.engines.registry import ENGINES
from onediff_sd_webui.graph import serialise
from onediff_sd_webui.graph.nodes import (
    LATENTS,
    Ineligible,
    add_call,
    calls,
    is_weight,
    placeholders,
    replace,
    spec,
)
from onediff_sd_webui.modes.fast_math import layers as fast_layers


def unet():
    model, (latents, timestep, text) = diffusers_unet(), unet_inputs(16, 16, 1)
    inputs = [latents.repeat(2, 1, 1, 1), timestep.repeat(2), torch.cat([text, -text])]
    return model, inputs


def flux():
    pytest.importorskip("diffusers.hooks")
    inputs = [torch.randn(shape) for shape in ((1, 24, 16), (1, 9, 48), (1, 32), (1,), (24, 3), (9, 3))]
    return transformer_pipelines.flux_transformer(), inputs


def recorded(make):
    model, inputs = make()
    graph, weights, eager = record(lambda *given: model(*given).sample, inputs, list(model.parameters()))
    return graph, inputs, weights, eager


def on_replay(graph):
    passes.rewrite(graph)
    return graph


def on_cpp_kernels(graph):
    passes.rewrite(graph, of_engine=[use_cpp_kernels])
    return graph


def on_cuda_kernels(graph):
    return as_on_a_gpu(graph, of_engine=[use_cuda_kernels])


@pytest.fixture
def cpp_kernels(cache_dir):
    assert ENGINES["native"].load_kernels(Graphs(cache_dir), torch.device("cpu")) is None


def kernels_in(graph):
    names = ("native_linear", "native_conv", "native_norm_table", "biased_group_norm", "summed_layer_norm")
    return collections.Counter(name for name in op_names(graph) if name in names)


@pytest.mark.native
@pytest.mark.parametrize("rewrite", [on_replay, on_cpp_kernels, on_cuda_kernels])
@pytest.mark.parametrize("make", [unet, flux])
def test_fetched_weights_feed_our_kernels_in_the_hosts_order(cpp_kernels, make, rewrite):
    graph, inputs, weights, eager = recorded(make)
    resident = rewrite(serialise.loads(serialise.dumps(graph)))
    expected_events = fetch_each_weight(graph)
    graph = rewrite(graph)
    fetching_host.events.clear()
    assert error(run_graph(graph, inputs, weights), eager) < 1e-5
    assert fetching_host.events == expected_events
    assert kernels_in(graph).keys() == kernels_in(resident).keys()
    if rewrite is on_cpp_kernels:
        assert "linear" not in op_names(graph) and op_names(graph).count("conv2d") <= 1  # the downsampler's


@pytest.mark.native
@pytest.mark.parametrize("make", [unet, flux])
def test_weights_that_are_cast_from_fp8_feed_our_kernels(cpp_kernels, make):
    graph, inputs, weights, _ = recorded(make)
    stored = [each.to(torch.float8_e4m3fn) for each in weights]
    expected = run_graph(graph, inputs, [each.float() for each in stored])
    for weight in filter(is_weight, placeholders(graph)):
        wide, weight.meta["spec"] = spec(weight), spec(weight)._replace(dtype=torch.float8_e4m3fn)
        for user in list(weight.users):
            with graph.inserting_before(user):
                user.replace_input_with(weight, add_call(graph, "cast", wide, weight, wide.dtype, wide.device))
    on_cpp_kernels(graph)
    assert error(run_graph(graph, inputs, stored), expected) < 1e-5
    assert "linear" not in op_names(graph) and op_names(graph).count("conv2d") <= 1


def fetched_layer(function):
    """`function` takes x, a weight and the rest. The weight is released after the first call that reads it."""
    x, weight = torch.randn(64, 64), torch.randn(64, 64)
    graph, weights, eager = record(lambda x: function(x, weight), [x], [weight])
    (reader,) = placeholders(graph)[-1].users
    fetch_around(reader, reader)
    return graph, [x], weights, eager


@pytest.mark.native
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, w: functional.linear(x, w) + x, ["native_linear", "release_for_a_test"]),
        (lambda x, w: functional.linear(x, w) + x.sin(), ["native_linear", "release_for_a_test", "sin", "add"]),
        (lambda x, w: functional.linear(x, w * 1), ["mul", "release_for_a_test", "native_linear"]),
    ],
)
def test_a_sum_is_fused_only_if_its_addend_exists_before_the_release(cpp_kernels, function, expected):
    graph, inputs, weights, eager = fetched_layer(function)
    assert op_names(on_cpp_kernels(graph))[2:-1] == expected
    assert error(run_graph(graph, inputs, weights), eager) < 1e-6


def test_a_view_of_a_fetched_weight_is_copied_before_its_release():
    graph, inputs, weights, eager = fetched_layer(lambda x, w: x @ w.T.reshape(-1)[None].reshape(64, 64))
    (release,), (copy, *_) = calls(graph, "release_for_a_test"), calls(graph, "reshape")
    copy.append(release)
    assert torch.equal(run_graph(graph, inputs, weights), eager)


def test_a_pass_that_reads_a_weight_after_its_release_is_refused():
    def careless(graph):
        (total,), (layer,) = calls(graph, "add"), calls(graph, "linear")
        replace(total, "linear", *layer.args[:2], total.args[1])

    graph, *_ = fetched_layer(lambda x, w: functional.linear(x, w) + x[0])
    with pytest.raises(Ineligible, match="after the host has released it"):
        passes.rewrite(graph, of_engine=[careless])


def test_a_program_that_calls_the_host_is_not_captured():
    def on_a_gpu(graph):
        return Program(serialise.loads(serialise.dumps(graph).replace('"cpu"', '"cuda:0"')))

    weight = torch.randn(4, 4)
    graph, *_ = record(lambda x: functional.linear(x, weight), [torch.randn(4, 4)], [weight])
    assert on_a_gpu(graph).capture_device is not None
    fetch_each_weight(graph)
    assert on_a_gpu(graph).capture_device is None


def test_fast_math_reaches_a_fetched_weight(monkeypatch):
    monkeypatch.setattr(fast_layers.trial, "kinds_that_gain", lambda *_: [fast_layers.MATMULS])
    graph, inputs, weights, eager = fetched_layer(functional.linear)
    placeholders(graph)[0].meta["role"] = LATENTS
    plan = fast_layers.plan(graph, False, None).fit(graph, [*inputs, *weights])
    passes.rewrite(graph, of_modes=[plan.rewrite])
    assert "fast_linear" in op_names(graph) and 1e-4 < error(run_graph(graph, inputs, weights), eager) < 1e-2
