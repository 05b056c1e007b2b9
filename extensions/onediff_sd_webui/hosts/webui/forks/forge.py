"""What the runtime must know about Forge, whose extensions patch the UNet through `transformer_options`."""

import ast
import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

import torch
from backend import attention, memory_management
from backend.nn import unet, vae
from torch import nn

from ....capture.attention import AttentionSpan, Method
from ....capture.holes import Hole
from ....capture.host import Args, Kwargs, Sampling, Trust, package_of
from ....capture.patches import describe_callable
from ....graph.nodes import Ineligible
from ..patching import wrapped
from .adapter import ATTENTION_HELPERS, Adapter, cross_attention_span, vae_attention_span
from .attention import on_images, on_tokens

_MODEL_MODULES = frozenset({unet.__name__, vae.__name__})
_HOST_MODULES = frozenset(
    f"backend.{name}"
    for name in ("attention", "memory_management", "misc.sub_quadratic_attention", "operations", "stream")
)
_PATCH_KEYS = frozenset(
    {"patches", "patches_replace", "block_modifiers", "block_inner_modifiers", "group_norm_wrapper"}
)
# Only patches read these.
_NOTES_FOR_PATCHES = frozenset(
    {
        "block",
        "block_index",
        "cond_indices",
        "cond_mark",
        "cond_or_uncond",
        "original_shape",
        "sigmas",
        "transformer_index",
        "uncond_indices",
    }
)
_PATCHES_BETWEEN_BLOCKS = frozenset({"input_block_patch", "input_block_patch_after_skip", "output_block_patch"})
# None: it only calls torch's. Any other is one that the user added, such as SageAttention.
_ATTENTION_FUNCTIONS = {
    "attention_basic": None,
    "attention_pytorch": None,
    "attention_split": Method.CHUNKED,
    "attention_sub_quad": Method.CHUNKED,
    "attention_xformers": Method.FUSED,
    "normal_attention_single_head_spatial": Method.CHUNKED,
    "pytorch_attention_single_head_spatial": None,
    "xformers_attention_single_head_spatial": Method.FUSED,
}


class Forge(Adapter):
    def unet(self) -> nn.Module:
        model = getattr(getattr(self._patcher("unet"), "model", None), "diffusion_model", None)
        if not isinstance(model, nn.Module) or not isinstance(model, unet.IntegratedUNet2DConditionModel):
            raise Ineligible(f"only the UNets of SD1, SD2 and SDXL are compiled, and it has a {type(model).__name__}")
        if not isinstance(model.storage_dtype, torch.dtype):
            raise Ineligible(f"its weights are quantised ({model.storage_dtype})")
        return model

    def vae(self) -> nn.Module | None:
        return getattr(self._patcher("vae"), "first_stage_model", None)

    def control_models(self, p: Any) -> list[nn.Module]:
        models = [getattr(control, "control_model", None) for control in self._patcher("unet").list_controlnets()]
        return [model for model in models if isinstance(model, nn.Module)]

    def active_loras(self) -> list[tuple[str, float]]:
        # Forge keeps the strengths only in this text.
        merged = ast.literal_eval(getattr(self.sd_model, "current_lora_hash", "[]"))
        return [(PurePath(file).stem, strength) for file, strength, *_ in merged]

    def sampling(self) -> Sampling:
        predictor = self._patcher("unet").model.predictor
        predicts = getattr(predictor, "prediction_type", None) if type(predictor).__name__ == "Prediction" else None
        sigmas = (lambda: predictor.sigmas) if predicts in ("epsilon", "v_prediction") else None
        return super().sampling()._replace(sigmas=sigmas, predicts_v=predicts == "v_prediction")

    def trust(self, code: CodeType, namespace: dict[str, Any], model_packages: Collection[str]) -> Trust:
        name = namespace.get("__name__")
        if package_of(name) in ATTENTION_HELPERS:
            return Trust.LIBRARY
        if name in _HOST_MODULES:
            return Trust.HOST
        return Trust.MODEL if name in _MODEL_MODULES else super().trust(code, namespace, ())

    def graph_arguments(
        self, module: nn.Module | None, args: Args, kwargs: Kwargs, has_holes: bool
    ) -> tuple[Args, Kwargs]:
        if isinstance(module, unet.IntegratedUNet2DConditionModel):
            kwargs = {name: value for name, value in kwargs.items() if name != "control_model"}  # never read
            kwargs["transformer_options"] = self._for_a_graph(module, kwargs.get("transformer_options", {}), has_holes)
            if kwargs.get("control") is not None:  # the UNet empties these lists
                kwargs["control"] = {place: list(residuals) for place, residuals in kwargs["control"].items()}
        elif isinstance(module, (unet.ResBlock, unet.SpatialTransformer)) and len(args) == 3:
            if isinstance(module, unet.SpatialTransformer):  # as its forward leaves it, for later patches
                args[2]["block_index"] = len(module.transformer_blocks) - 1
            args = (*args[:2], self._for_a_graph(module, args[2], has_holes))
        return args, kwargs

    def is_attention(self, code: CodeType) -> bool:
        if code.co_name != "forward" or code.co_filename not in (unet.__file__, vae.__file__):
            return False
        return any(name.startswith("attention_function") for name in code.co_names)

    def attention_span(self, frame: FrameType) -> AttentionSpan | None:
        layer = frame.f_locals["self"]
        function = frame.f_globals[
            next(each for each in frame.f_code.co_names if each.startswith("attention_function"))
        ]
        name = getattr(function, "__name__", type(function).__name__)
        method = _ATTENTION_FUNCTIONS.get(name, Method.CHOSEN)
        if hasattr(layer, "proj_out"):
            return vae_attention_span(layer, False, method and on_images(name, method, function))
        if frame.f_locals.get("mask") is not None:
            return None
        upcast = attention.get_attn_precision(None) == torch.float32
        return cross_attention_span(layer, upcast, method and on_tokens(name, method, function))

    def told_of_memory(self, bytes_held: Callable[[], int]) -> contextlib.AbstractContextManager[None]:
        def less_ours(free_memory: Callable[..., Any], dev: Any = None, torch_free_too: bool = False) -> Any:
            total, in_torch = free_memory(dev, True)
            ours = min(in_torch, bytes_held()) if torch.device(dev or self.device()).type == "cuda" else 0
            return (total - ours, in_torch - ours) if torch_free_too else total - ours

        return wrapped(memory_management, "get_free_memory", less_ours)

    def _patcher(self, name: str) -> Any:
        return getattr(getattr(self.sd_model, "forge_objects", None), name, None)

    def _for_a_graph(self, module: nn.Module, options: dict[str, Any], has_holes: bool) -> dict[str, Any]:
        if not has_holes and next(_patches_in(module, options), None) is None:
            return {key: value for key, value in options.items() if key not in _PATCH_KEYS | _NOTES_FOR_PATCHES}
        return {key: self._as_holes(key, value) if key in _PATCH_KEYS else value for key, value in options.items()}

    def _as_holes(self, kind: str, patches: Any) -> Any:
        if isinstance(patches, dict):
            return {key: self._as_holes(key if isinstance(key, str) else kind, each) for key, each in patches.items()}
        if isinstance(patches, list):
            return [self._as_holes(kind, each) for each in patches]
        return Hole(patches, f"it is a patch ({kind}: {describe_callable(self, patches)})")


def _patches_in(module: nn.Module, options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The patches that a call of this UNet, ResBlock or transformer would run."""
    is_whole = isinstance(module, unet.IntegratedUNet2DConditionModel)
    if "group_norm_wrapper" in options and not isinstance(module, unet.SpatialTransformer):
        yield "group_norm_wrapper", options["group_norm_wrapper"]
    if isinstance(module, unet.ResBlock):
        return
    for kind, patches in options.get("patches", {}).items():
        if is_whole or kind not in _PATCHES_BETWEEN_BLOCKS:
            yield from ((kind, patch) for patch in patches)
    for kind, by_place in options.get("patches_replace", {}).items():
        for place, patch in by_place.items():
            if is_whole or not isinstance(place, tuple) or place[:2] == options.get("block"):
                yield kind, patch
    for kind in ("block_modifiers", "block_inner_modifiers") if is_whole else ():
        yield from ((kind, patch) for patch in options.get(kind, ()))
