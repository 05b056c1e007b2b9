"""What the runtime must know about AUTOMATIC1111's WebUI."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Hashable, Sequence
from types import CodeType, FrameType
from typing import Any

from modules import devices, paths, sd_hijack_optimizations, sd_models, sd_unet, shared
from modules.hypernetworks import hypernetwork
from torch import nn

from ..graph.attention import AttentionSpan
from ..graph.nodes import Ineligible
from ..runtime.host import Host, Trust, package_of
from . import lora

_MODEL_PACKAGES = frozenset({"ldm", "sgm"})
_ATTENTION_HELPERS = frozenset({"psutil", "xformers"})
_HOST_MODULES = frozenset(
    f"modules.{name}"
    for name in (
        "devices",
        "options",
        "sd_hijack_optimizations",
        "sd_hijack_unet",
        "sd_hijack_utils",
        "sd_unet",
        "sub_quadratic_attention",
    )
)
_WITHOUT_A_HYPERNETWORK = ("apply_hypernetworks", "attention_CrossAttention_forward", "<genexpr>")
_ATTENTION_FUNCTIONS = (
    "scaled_dot_product_attention_forward",
    "split_cross_attention_forward",
    "split_cross_attention_forward_invokeAI",
    "split_cross_attention_forward_v1",
    "sub_quad_attention_forward",
    "xformers_attention_forward",
)


class A1111(Host):
    ignored_attributes = lora.BOOKKEEPING
    constant_packages = frozenset({"omegaconf"})

    def __init__(self) -> None:
        self._weights_version = 0

    def current_unet(self) -> nn.Module | None:
        return _unet_of(sd_models.model_data.sd_model)

    def loaded_unets(self) -> list[nn.Module | None]:
        return [self.current_unet(), *map(_unet_of, sd_models.model_data.loaded_sd_models)]

    def first_decoder_layer(self) -> nn.Module | None:
        return getattr(getattr(sd_models.model_data.sd_model, "first_stage_model", None), "post_quant_conv", None)

    def weights_may_have_changed(self) -> None:
        self._weights_version += 1

    def weights_version(self) -> Hashable:
        return self._weights_version

    def token(self) -> Hashable:
        if sd_unet.current_unet is not None:
            raise Ineligible('the setting "SD Unet" puts another UNet in its place')
        return (
            shared.opts.upcast_attn,
            devices.dtype_unet,
            devices.dtype_inference,
            devices.unet_needs_upcast,
            devices.force_fp16,
            bool(shared.loaded_hypernetworks),
            lora.unmerged_networks(),
        )

    def trust(self, code: CodeType, namespace: dict[str, Any], model_packages: Collection[str]) -> Trust:
        name = namespace.get("__name__")
        if package_of(name) in _ATTENTION_HELPERS:
            return Trust.LIBRARY
        if name in _HOST_MODULES or lora.owns(namespace) or _is_hypertile_wrapper(code, namespace):
            return Trust.HOST
        if namespace is vars(hypernetwork) and code.co_name in _WITHOUT_A_HYPERNETWORK:
            return Trust.HOST
        # Classes that an extension inserts into the UNet are not the model's own.
        return super().trust(code, namespace, _MODEL_PACKAGES)

    def describe(self, code: CodeType, namespace: dict[str, Any]) -> str:
        file = os.path.normpath(code.co_filename)
        for root in (paths.data_path, paths.script_path):
            file = file.removeprefix(os.path.join(os.path.abspath(root), ""))
        return f"{code.co_name} in {file}"

    def wraps_without_effect(self, module: nn.Module, forward: Any) -> bool:
        """Hypertile leaves its wrappers in place when it is switched off."""
        state = vars(module).get("__webui_hypertile_params")
        if state is None or state.enabled or not hasattr(forward, "__code__"):
            return False
        # It keeps the attention function of the day that it was first used, so the class's may be another.
        wraps_a_method = getattr(state.forward, "__self__", None) is module
        return wraps_a_method and _is_hypertile_wrapper(forward.__code__, forward.__globals__)

    def is_attention(self, code: CodeType) -> bool:
        if code.co_name in _ATTENTION_FUNCTIONS:
            return bool(code.co_filename == sd_hijack_optimizations.__file__)
        return code.co_name == "attention_CrossAttention_forward" and code.co_filename == hypernetwork.__file__

    def attention_span(self, frame: FrameType) -> AttentionSpan | None:
        layer = frame.f_locals["self"]
        head_size = layer.to_q.weight.shape[0] // layer.heads
        # The variants disagree about masks and unusual scales, so such calls are recorded as they run.
        if frame.f_locals.get("mask") is not None or not math.isclose(layer.scale, head_size**-0.5):
            return None
        projections = (layer.to_q.weight, layer.to_k.weight, layer.to_v.weight)
        return AttentionSpan(projections, layer.to_out[0].weight, layer.heads, bool(shared.opts.upcast_attn))

    def weight_updater(self, modules: Sequence[nn.Module]) -> Callable[[], None]:
        return lora.Merger(modules)

    def moves_weights_every_step(self) -> bool:
        return bool(shared.cmd_opts.lowvram)


def _unet_of(sd_model: Any) -> nn.Module | None:
    return getattr(getattr(sd_model, "model", None), "diffusion_model", None)


def _is_hypertile_wrapper(code: CodeType, namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") == "hypertile" and code.co_name == "wrapper"
