"""The mode int8 on a checkpoint that is in int8 already: the real comfy-kitchen, and our kernels on the emulator."""

import collections
import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from helpers import as_on_a_gpu, error, op_names, run_graph, seed_parameters
from onediff_sd_webui.cache.graphs import Graphs
from onediff_sd_webui.capture.record import Recorder
from onediff_sd_webui.engines.native.gpu_pass import use_cuda_kernels
from onediff_sd_webui.graph.nodes import Ineligible
from onediff_sd_webui.hosts.comfyui.int8_weights import int8_layer
from onediff_sd_webui.kernels import int8_matmul
from onediff_sd_webui.kernels.declared.int8 import int8_rows
from onediff_sd_webui.modes.int8 import layers, trial
from onediff_sd_webui.modes.registry import MODES

if not hasattr(torch.library, "custom_op"):
    pytest.skip("comfy-kitchen needs a newer torch", allow_module_level=True)
from comfy_kitchen.backends.eager import quantization
from comfy_kitchen.tensor import QuantizedTensor, int8_utils

pytestmark = pytest.mark.native
CPU, WIDTH = torch.device("cpu"), 256
FORMATS = {
    "turned by 256": {"per_channel": True, "convrot": True},
    "turned by 64": {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
    "a scale for each output": {"per_channel": True},
    "one scale": {},
}


@pytest.fixture(autouse=True)
def as_on_a_card(monkeypatch):
    monkeypatch.setattr(int8_matmul, "_on_onednn", lambda rows, weight: rows.float() @ weight.float().T)  # in 8 bits
    monkeypatch.setattr(layers, "is_on_a_card", lambda _: True)
    monkeypatch.setattr(layers, "ON_A_GPU", layers.Limits(8, 64))


class Linear(nn.Module):
    def __init__(self, inputs, outputs, has_bias=True, **how):
        super().__init__()
        plain = seed_parameters(nn.Linear(inputs, outputs, has_bias))
        self.in_features, self.bias = inputs, plain.bias
        self.weight = QuantizedTensor.from_float(plain.weight.detach(), "TensorWiseINT8Layout", **how)

    def forward(self, x):
        return functional.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("group", [16, 64, 256])
def test_tokens_are_turned_and_rounded_as_comfy_kitchen_does_it(launched, group):
    x = torch.randn(5, 768)
    values, scales = int8_rows(x.dtype, [[x]], None, 127, group)
    right_values, right_scales = quantization.quantize_and_rotate_rowwise(x, int8_utils._build_hadamard(group), group)
    assert launched == ["int8_rows"] and error(scales, right_scales.flatten()) < 1e-6
    assert (values.int() - right_values).abs().max() <= 1 and values.ne(right_values).float().mean() < 0.002


@pytest.mark.parametrize("how", FORMATS)
def test_the_fusions_go_around_the_hosts_weights_and_give_its_result(launched, how, cache_dir):
    sides = [(WIDTH, WIDTH, False)] * 2 + [(WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH)]
    first, second, up, down = (Linear(*each, **FORMATS[how]) for each in sides)
    recorder = Recorder(inputs := [torch.randn(2, 5, WIDTH), torch.randn(2, 1, 3 * WIDTH)], lambda _: None)

    def call(layer, x):
        result = recorder.call_host(layer, (x,), {})
        recorder.unheard(recorder.transcript.note_int8_layer, layer, int8_layer(layer), result)
        return result

    def block(x, modulation):
        scale, shift, gate = modulation.chunk(3, -1)
        normal = functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        x = call(first, normal).maximum(call(second, normal))
        return x + gate * call(down, functional.gelu(call(up, functional.layer_norm(x, [WIDTH])), approximate="tanh"))

    piece = recorder.cut([expected := recorder.record(block, *inputs)])
    plan = MODES["int8"].plan(piece.graph, True, True, Graphs(cache_dir).measurements)
    graph = as_on_a_gpu(piece.graph, is_block=True, of_modes=[plan.rewrite], of_engine=[use_cuda_kernels])
    assert error(piece.host_functions.lend_to(run_graph, graph, inputs, []), expected) < 2e-3  # a tie may differ
    assert collections.Counter(launched) == {"int8_rows": 3, "int8_finish": 3}
    assert not {"gelu", "add", "mul", "joined_norms", "joined_terms"} & set(op_names(graph))


@pytest.mark.parametrize("other", [{"transposed": True}, {"convrot_groupsize": 1024}])
def test_any_other_form_stays_in_the_hosts_code(other):
    layer = Linear(WIDTH, WIDTH, **FORMATS["turned by 256"])
    assert int8_layer(layer)
    vars(layer.weight._params).update(other)
    assert int8_layer(layer) is None


def test_a_weight_that_is_turned_otherwise_than_when_it_was_recorded_is_refused():
    layer = Linear(WIDTH, WIDTH, **FORMATS["turned by 64"])
    with pytest.raises(Ineligible, match="does more with a layer's input"):
        int8_layer(layer).multiply(layer, 256, torch.float32, torch.ones(1, WIDTH, dtype=torch.int8))


@pytest.mark.parametrize(
    ("gain", "group", "notice"),
    [(1.2, 256, None), (1.05, 256, r"gain nothing .* 1\.05x of the host's own int8"), (2, 64, "did not give")],
)
def test_it_is_compared_and_timed_against_the_hosts_own_kernel(gain, group, notice, cache_dir, monkeypatch):
    rival, measurements = int8_layer(Linear(WIDTH, WIDTH, **FORMATS["turned by 256"])), Graphs(cache_dir).measurements
    rival = rival._replace(hosts_linear=lambda *given, own=rival.hosts_linear: own(*given[:3], group))
    monkeypatch.setattr(trial, "_ON_A_GPU", (8, WIDTH, 2 * WIDTH))
    monkeypatch.setattr(trial, "_ways_on_a_cpu", lambda *_: dict.fromkeys(("ours", "torch"), lambda: torch.ones(1)))
    monkeypatch.setattr(measurements, "take", lambda *_: {"ours": 1, "torch": gain})
    with pytest.raises(Ineligible, match=notice) if notice else contextlib.nullcontext():
        trial.refuse_without_gain(CPU, torch.float32, measurements, "native", rival)
