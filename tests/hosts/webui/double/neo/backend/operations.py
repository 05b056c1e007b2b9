import contextlib

from torch import nn
from torch.nn import functional

from . import memory_management
from .quant_ops import QuantizedTensor


def get_weight_and_bias(layer):
    weight = layer.weight
    for merge in layer.weight_function:
        weight = merge(weight)
    return weight, layer.bias


def weights_manual_cast(layer, x=None, *, dtype=None, device=None, bias_dtype=None):
    is_offloaded, weights = hasattr(layer, "prev_parameters_manual_cast"), [layer.weight, layer.bias]
    if is_offloaded:
        memory_management.events.append(("fetch", layer))
        weights = [each if each is None else memory_management.upload(layer, each) for each in weights]
    weight, bias = weights
    if layer.weight_function and isinstance(weight, QuantizedTensor):
        weight = weight.dequantize()
    weight = weight.to(dtype or x.dtype)
    for merge in layer.weight_function:
        weight = merge(weight)
    return weight, bias if bias is None else bias.to(bias_dtype or x.dtype), (layer if is_offloaded else None, *weights)


@contextlib.contextmanager
def main_stream_worker(weight, bias, offload_stream):
    yield
    if (layer := offload_stream[0]) is not None:
        memory_management.events.append(("release", layer))
        memory_management.reuse_memory_of(layer)


class ForgeWeights:
    parameters_manual_cast = False
    weight_function = bias_function = ()


class Linear(nn.Linear, ForgeWeights):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scale_weight = self.scale_input = None  # as in early 2026, whatever the weight is

    def forward(self, x):
        if not self.parameters_manual_cast:
            return functional.linear(x, *get_weight_and_bias(self))
        weight, bias, signal = weights_manual_cast(self, x)
        with main_stream_worker(weight, bias, signal):
            return functional.linear(x, weight, bias)


class RMSNorm(nn.RMSNorm, ForgeWeights):
    bias = None

    def forward(self, x):
        if not self.parameters_manual_cast:
            return super().forward(x)
        weight, bias, signal = weights_manual_cast(self, x)
        with main_stream_worker(weight, bias, signal):
            return functional.rms_norm(x, self.normalized_shape, weight, self.eps)
