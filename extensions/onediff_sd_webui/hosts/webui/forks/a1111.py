"""What the runtime must know about AUTOMATIC1111's WebUI."""

import math
import os
from collections.abc import Callable, Collection, Hashable, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

from modules import devices, sd_hijack_optimizations, sd_unet, shared
from modules.hypernetworks import hypernetwork
from torch import nn

from ....capture.attention import AttentionSpan, HostAttention, Method
from ....capture.host import Sampling, Trust, package_of, sigmas_of
from ....graph.nodes import Ineligible
from ...attention import ATTENTION_HELPERS, on_images, on_tokens, without_convolutions, without_projections
from . import a1111_lora as lora
from .adapter import Adapter, Offloading

_MODEL_PACKAGES = frozenset({"ldm", "sgm"})
_VAE_FILE = os.path.join("diffusionmodules", "model.py")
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
# sd-webui-controlnet writes these on the UNet on each step, and only its own code reads them.
_CONTROLNETS_NOTES = frozenset({"cond_mark", "current_h_shape", "current_sampling_percent", "is_in_high_res_fix"})
_WITHOUT_A_HYPERNETWORK = ("apply_hypernetworks", "attention_CrossAttention_forward", "<genexpr>")
_ATTENTION_FUNCTIONS = {  # None: it only calls torch's
    "cross_attention_attnblock_forward": Method.CHUNKED,
    "scaled_dot_product_attention_forward": None,
    "sdp_attnblock_forward": None,
    "split_cross_attention_forward": Method.CHUNKED,
    "split_cross_attention_forward_invokeAI": Method.CHUNKED,
    "split_cross_attention_forward_v1": Method.CHUNKED,
    "sub_quad_attention_forward": Method.CHUNKED,
    "sub_quad_attnblock_forward": Method.CHUNKED,
    "xformers_attention_forward": Method.FUSED,
    "xformers_attnblock_forward": Method.FUSED,
}


class A1111(Adapter):
    title = "AUTOMATIC1111"
    ignored_attributes = Adapter.ignored_attributes | lora.BOOKKEEPING | _CONTROLNETS_NOTES
    constant_packages = frozenset({"omegaconf"})

    def unet(self) -> nn.Module:
        unet = getattr(getattr(self.sd_model, "model", None), "diffusion_model", None)
        if not isinstance(unet, nn.Module) or package_of(type(unet).__module__) not in _MODEL_PACKAGES:
            raise Ineligible(f"only the UNets of SD1, SD2 and SDXL are compiled, and it has a {type(unet).__name__}")
        return unet

    def vae(self) -> nn.Module | None:
        return getattr(self.sd_model, "first_stage_model", None)

    def control_models(self, p: Any) -> list[nn.Module]:
        """Those of sd-webui-controlnet's units. Its adapters have no blocks that could be compiled."""
        hooks = [getattr(script, "latest_network", None) for script in getattr(p.scripts, "alwayson_scripts", ())]
        units = [unit for hook in hooks for unit in getattr(hook, "control_params", None) or ()]
        models = [getattr(getattr(unit, "control_model", None), "control_model", None) for unit in units]
        return [model for model in models if isinstance(model, nn.Module) and hasattr(model, "zero_convs")]

    def offloading(self) -> Offloading:
        if not getattr(self.sd_model, "lowvram", False):
            return Offloading.NONE
        return Offloading.WITHIN_A_STEP if shared.cmd_opts.lowvram else Offloading.BETWEEN_PARTS

    def active_loras(self) -> list[tuple[str, float]]:
        return lora.active()

    def sampling(self) -> Sampling:
        predicts = getattr(self.sd_model, "parameterization", None)
        sigmas = (lambda: sigmas_of(self.sd_model.alphas_cumprod)) if predicts in ("eps", "v") else None
        return super().sampling()._replace(sigmas=sigmas, predicts_v=predicts == "v")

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
        if package_of(name) in ATTENTION_HELPERS:
            return Trust.LIBRARY
        if name in _HOST_MODULES or lora.owns(namespace) or _is_hypertile_wrapper(code, namespace):
            return Trust.HOST
        if namespace is vars(hypernetwork) and code.co_name in _WITHOUT_A_HYPERNETWORK:
            return Trust.HOST
        # Classes that an extension inserts into the UNet are not the model's own.
        return super().trust(code, namespace, _MODEL_PACKAGES)

    def patch_in(self, module: nn.Module) -> str | None:
        if lora.has_unmerged_network(module):
            return 'its LoRA is unmerged ("Lora/Networks: use old method" is on)'
        is_reached = shared.loaded_hypernetworks and type(module).__name__.endswith("CrossAttention")
        return "it has a hypernetwork" if is_reached else None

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
        if code.co_name == "forward":  # the VAE's own, which the host leaves in place when it uses xformers
            return "proj_out" in code.co_names and code.co_filename.endswith(_VAE_FILE)
        return code.co_name == "attention_CrossAttention_forward" and code.co_filename == hypernetwork.__file__

    def attention_span(self, frame: FrameType) -> AttentionSpan | None:
        layer, upcast = frame.f_locals["self"], bool(shared.opts.upcast_attn)
        name, forward = frame.f_code.co_name, FunctionType(frame.f_code, frame.f_globals)
        method = _ATTENTION_FUNCTIONS.get(name)
        if hasattr(layer, "proj_out"):
            return _vae_attention_span(layer, upcast, method and on_images(name, method, without_convolutions(forward)))
        head_size = layer.to_q.weight.shape[0] // layer.heads
        # The variants disagree about masks and unusual scales, so such calls are recorded as they run.
        if frame.f_locals.get("mask") is not None or not math.isclose(layer.scale, head_size**-0.5):
            return None
        return _cross_attention_span(layer, upcast, method and on_tokens(name, method, without_projections(forward)))

    def weight_updater(self, modules: Sequence[nn.Module]) -> Callable[[], None]:
        return lora.Merger(modules, self._note_merge)

    def _note_merge(self, seconds: float) -> None:
        self.merge_seconds += seconds


def _is_hypertile_wrapper(code: CodeType, namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__") == "hypertile" and code.co_name == "wrapper"


def _cross_attention_span(layer: Any, upcast: bool, own: HostAttention | None) -> AttentionSpan:
    projections = (layer.to_q.weight, layer.to_k.weight, layer.to_v.weight)
    return AttentionSpan(projections, layer.to_out[0].weight, layer.heads, upcast, own)


def _vae_attention_span(layer: Any, upcast: bool, own: HostAttention | None) -> AttentionSpan:
    return AttentionSpan((layer.q.weight, layer.k.weight, layer.v.weight), layer.proj_out.weight, 1, upcast, own)
