import json

import comfy_aimdo
import torch
from torch import nn
from torch.nn import functional

from . import model_management

if hasattr(torch.library, "custom_op"):  # which comfy-kitchen needs
    import comfy_kitchen
    from comfy_kitchen.tensor import QuantizedTensor, TensorCoreFP8Layout, register_layout_class

    register_layout_class("TensorCoreFP8E4M3Layout", TensorCoreFP8Layout)


def _is_quantised(tensor):
    return hasattr(tensor, "_layout_cls")


def _widened(weight):
    return weight.dequantize() if _is_quantised(weight) else weight


def _placed(weight, memory):
    """A copy whose values lie in these bytes."""
    data = weight._qdata if _is_quantised(weight) else weight
    copy = memory[: data.numel() * data.element_size()].view(data.dtype).view(data.shape).copy_(data)
    return weight._copy_with(qdata=copy) if _is_quantised(weight) else copy


def start_transfers(layers):
    """Pins each layer's page, or else borrows from a stream's buffer. Returns that stream."""
    stream, offset = None, 0
    for layer in layers:
        signature = comfy_aimdo.model_vbar.vbar_fault(layer._v)
        state = layer._prefetch = {"signature": signature, "resident": signature and signature == layer._v_signature}
        if not state["resident"]:
            stream, place = stream or model_management.get_offload_stream(None), layer._v
            if signature is None:
                place, offset = stream.get(place[2], offset), offset + place[2]
            state["weight"] = _placed(layer.weight, comfy_aimdo.torch.aimdo_to_tensor(place, None))
    return stream


def _transferred(layer, want_requant):
    state, lora = layer._prefetch, layer.weight_lowvram_function
    if state["resident"]:
        return layer._v_weight
    weight = kept = state["weight"]
    if lora:
        weight = lora(_widened(kept))
        if _is_quantised(kept):
            rounded = kept.requantize_from_float(weight, scale="recalculate")
            weight = rounded if want_requant else weight
            if state["signature"]:
                kept.copy_(rounded)
    layer._v_signature = state["signature"]
    if state["signature"]:
        layer._v_weight, layer._v_bias, state["resident"] = kept, layer.bias.detach(), True
    return weight


def cast_bias_weight(
    s, input=None, dtype=None, device=None, bias_dtype=None, offloadable=False, compute_dtype=None, want_requant=False
):
    if not hasattr(s, "_v"):
        weight, receipt = s.weight, (None, s.weight, s.bias)
        for change in s.weight_function:
            weight = change(_widened(weight).clone())
    elif hasattr(s, "_prefetch"):
        weight, receipt = _transferred(s, want_requant), (None, None, None)
    else:
        stream = start_transfers([s])
        weight, receipt = _transferred(s, want_requant), (stream, s._prefetch["signature"] and input.device, None)
        del s._prefetch
    return (weight, s.bias, receipt) if offloadable else (weight, s.bias)


def uncast_bias_weight(s, weight, bias, offload_stream):
    stream, pinned_on, _ = offload_stream
    if isinstance(pinned_on, torch.device):
        comfy_aimdo.model_vbar.vbar_unpin(s._v)
    if stream:
        stream.wait_stream(None)


def _with_weights(layer, x, compute, **how):
    weight, bias, receipt = cast_bias_weight(layer, x, offloadable=True, **how)
    try:
        return compute(weight, bias)
    finally:
        uncast_bias_weight(layer, weight, bias, receipt)


def linear_input_act(linear, x, input_act):
    if getattr(linear.weight, "_layout_cls", None) != "TensorWiseINT8Layout":
        return linear(functional.gelu(x, approximate="tanh"))

    def compute(weight, bias):
        if not _is_quantised(weight):
            return functional.linear(functional.gelu(x, approximate="tanh"), weight, bias)
        data, scale = weight._qdata, weight._params.scale
        return comfy_kitchen.int8_linear(x, data, scale, bias, x.dtype, convrot=True, input_act=input_act)

    return _with_weights(linear, x, compute, want_requant=True)


class _Casting:
    comfy_cast_weights, weight_function, bias_function = False, (), ()


class disable_weight_init:
    class Linear(nn.Linear, _Casting):
        def forward(self, input):
            model_management.throw_exception_if_processing_interrupted()
            casts = self.comfy_cast_weights or self.weight_function
            return self.forward_comfy_cast_weights(input) if casts else super().forward(input)

        def forward_comfy_cast_weights(self, input):
            return _with_weights(self, input, lambda weight, bias: functional.linear(input, weight, bias))

    class LayerNorm(nn.LayerNorm, _Casting):
        """The model fetches its weights itself."""


def mixed_precision_ops(quant_config, compute_dtype, full_precision_mm=False, disabled=()):
    class MixedPrecisionOps(disable_weight_init):
        class Linear(nn.Module, _Casting):
            def __init__(self, in_features, out_features):
                super().__init__()
                self.in_features, self.out_features, self._full_precision_mm = in_features, out_features, False

            def _load_from_state_dict(self, state, prefix, *_):
                weight = state[f"{prefix}weight"]
                if f"{prefix}comfy_quant" in state:
                    self.quant_format = json.loads(bytes(state[f"{prefix}comfy_quant"].tolist()))["format"]
                    self._full_precision_mm, is_int8 = self.quant_format in disabled, "int8" in self.quant_format
                    self.layout_type = "TensorWiseINT8Layout" if is_int8 else "TensorCoreFP8E4M3Layout"
                    fields = state[f"{prefix}weight_scale"], compute_dtype, tuple(weight.shape)
                    kind = comfy_kitchen.tensor.get_layout_class(self.layout_type).Params
                    weight = QuantizedTensor(
                        weight, self.layout_type, kind(*fields, **{"convrot": True} if is_int8 else {})
                    )
                self.weight = nn.Parameter(weight, requires_grad=False)
                self.bias = nn.Parameter(state[f"{prefix}bias"], requires_grad=False)

            def forward(self, input):
                model_management.throw_exception_if_processing_interrupted()
                assert not input.requires_grad
                is_fast = hasattr(self, "layout_type") and not (self._full_precision_mm or self.weight_function)
                in_fp8 = is_fast and "FP8" in self.layout_type
                rows = QuantizedTensor.from_float(input.flatten(0, -2), self.layout_type) if in_fp8 else input
                result = _with_weights(self, input, lambda *both: functional.linear(rows, *both), want_requant=is_fast)
                return result.unflatten(0, input.shape[:-1]) if in_fp8 else result

    return MixedPrecisionOps
