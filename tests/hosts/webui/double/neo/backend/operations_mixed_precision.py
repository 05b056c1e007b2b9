"""The layers of a quantised checkpoint. They always cast, and those that were not quantised have no layout."""

from torch import nn
from torch.nn import functional

from .operations import ForgeWeights, main_stream_worker, weights_manual_cast
from .quant_ops import QuantizedTensor, ck

FP8, INT8 = "TensorCoreFP8Layout", "TensorWiseINT8Layout"


class Linear(nn.Module, ForgeWeights):
    def __init__(self, plain, layout=None, full_precision_mm=False):
        super().__init__()
        self.in_features, self.bias, self._full_precision_mm = plain.in_features, plain.bias, full_precision_mm
        self.weight = nn.Parameter(QuantizedTensor.from_float(plain.weight, layout), False) if layout else plain.weight
        if layout:
            self.layout_type = layout

    def forward(self, input, *args, **kwargs):
        assert not input.requires_grad
        rows, keeps_8_bits = input.flatten(0, -2), not (self._full_precision_mm or self.weight_function)
        if keeps_8_bits and getattr(self, "layout_type", None) == FP8:
            rows = QuantizedTensor.from_float(rows, FP8)
        weight, bias, signal = weights_manual_cast(self, x=rows)
        with main_stream_worker(weight, bias, signal):
            return functional.linear(rows, weight, bias).unflatten(0, input.shape[:-1])


def linear_input_act(linear, x, input_act, residual=None):
    """An int8 layer is not called."""
    x = functional.gelu(x, approximate=input_act.removeprefix("gelu_"))
    if getattr(linear, "layout_type", None) != INT8:
        return residual + linear(x)
    weight, bias, signal = weights_manual_cast(linear, x)
    with main_stream_worker(weight, bias, signal):
        if isinstance(weight, QuantizedTensor):
            return residual + ck.int8_linear(x, weight._qdata, weight._params.scale, bias, x.dtype)
        return residual + functional.linear(x, weight, bias)
