"""Forge, Forge Neo and reForge: the WebUI's scripts around ComfyUI's way of loading and patching models."""

import ast
import contextlib
import importlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from torch import nn

from ....capture.host import Sampling
from ....capture.vouched import Vouched
from ....graph.nodes import Ineligible
from ...patchers import loading, options
from ...patchers.host import PatchedModels, with_noise_of
from . import forge_weights
from .adapter import Adapter

# What the versions of Forge Neo keep on the model's wrapper while their torch.compile is on.
_COMPILING = ("_orig_mod", "_torch_compile_config", "_orig_apply_model")


class _ForgeFamily(Adapter, PatchedModels):
    memory_manager: str

    def unet(self) -> nn.Module:
        patcher = self._patcher("unet")
        wrapper = getattr(patcher, "model", None)
        model = getattr(wrapper, "diffusion_model", None)
        if hasattr(model, "_orig_mod") or any(hasattr(wrapper, name) for name in _COMPILING):
            raise Ineligible("the WebUI's own torch.compile is on; turn one of the two off")
        if not isinstance(model, nn.Module) or not self.is_model_code(type(model).__module__):
            raise Ineligible(f"its {type(model).__name__} is not one of the WebUI's own models")
        return model

    def vae(self) -> nn.Module | None:
        return getattr(self._patcher("vae"), "first_stage_model", None)

    def control_models(self, p: Any) -> list[nn.Module]:
        models = [getattr(control, "control_model", None) for control in self._patcher("unet").list_controlnets()]
        return [model for model in models if isinstance(model, nn.Module)]

    def active_loras(self) -> list[tuple[str, float]]:
        # They keep the strengths only in this text.
        merged = ast.literal_eval(getattr(self.sd_model, "current_lora_hash", "[]"))
        return [(PurePath(file).stem, strength) for file, strength, *_ in merged]

    def skips_steps(self) -> str | None:
        return options.step_skipper(self._patcher("unet").model_options)

    def told_of_memory(self, bytes_held: Callable[[], int]) -> contextlib.AbstractContextManager[None]:
        return self.less_our_memory(importlib.import_module(self.memory_manager), bytes_held)

    def _patcher(self, name: str) -> Any:
        return getattr(getattr(self.sd_model, "forge_objects", None), name, None)


class Forge(_ForgeFamily):
    """Forge Neo too."""

    title = "Forge"  # Neo's version says "neo"
    package, memory_manager = "backend", "backend.memory_management"
    ignored_attributes = PatchedModels.ignored_attributes.union(
        ("total_mem", "weight_mem", "extra_mem", "forge_patched_weights", "gguf_baked")
    )

    def unet(self) -> nn.Module:
        model = super().unet()
        if type(model).__module__ == "backend.nn.svdq":  # it also swaps weights between blocks in the middle of a step
            raise Ineligible("Nunchaku runs it on kernels of its own")
        return model

    def settle_weights(self, model: nn.Module) -> None:
        forge_weights.settle(model)

    def vouch_for(self, module: nn.Module) -> Vouched | None:
        vouched = super().vouch_for(module)
        is_its_own = type(module).__module__ == "backend.operations"
        return loading.LENT if vouched and is_its_own and forge_weights.unpacks_gguf(module) else vouched

    def family(self) -> str:
        return super().family() or type(self.sd_model).__name__

    def sampling(self) -> Sampling:
        predictor = self._patcher("unet").model.predictor
        predicts = getattr(predictor, "prediction_type", None) if type(predictor).__name__ == "Prediction" else None
        sigmas = (lambda: predictor.sigmas) if predicts in ("epsilon", "v_prediction") else None
        return super().sampling()._replace(sigmas=sigmas, predicts_v=predicts == "v_prediction")


class ReForge(_ForgeFamily):
    title = "reForge"
    package, memory_manager = "ldm_patched", "ldm_patched.modules.model_management"
    ignored_attributes = PatchedModels.ignored_attributes | {"ldm_patched_patched_weights"}

    def sampling(self) -> Sampling:
        return with_noise_of(self._patcher("unet").model.model_sampling, super().sampling())
