"""Forge, Forge Neo and reForge: the WebUI's scripts around ComfyUI's way of loading and patching models."""

import ast
import contextlib
import importlib
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from torch import nn

from ....capture.host import Sampling
from ....graph.nodes import Ineligible
from ...patchers import options
from ...patchers.host import PatchedModels, with_noise_of
from .adapter import Adapter


class _ForgeFamily(Adapter, PatchedModels):
    memory_manager: str
    ignored_attributes = PatchedModels.ignored_attributes

    def unet(self) -> nn.Module:
        patcher = self._patcher("unet")
        wrapper = getattr(patcher, "model", None)
        model = getattr(wrapper, "diffusion_model", None)
        if hasattr(model, "_orig_mod") or hasattr(wrapper, "_orig_mod") or hasattr(wrapper, "_torch_compile_config"):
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

    package, memory_manager = "backend", "backend.memory_management"

    def family(self) -> str:
        return super().family() or type(self.sd_model).__name__

    def sampling(self) -> Sampling:
        predictor = self._patcher("unet").model.predictor
        predicts = getattr(predictor, "prediction_type", None) if type(predictor).__name__ == "Prediction" else None
        sigmas = (lambda: predictor.sigmas) if predicts in ("epsilon", "v_prediction") else None
        return super().sampling()._replace(sigmas=sigmas, predicts_v=predicts == "v_prediction")


class ReForge(_ForgeFamily):
    package, memory_manager = "ldm_patched", "ldm_patched.modules.model_management"

    def sampling(self) -> Sampling:
        return with_noise_of(self._patcher("unet").model.model_sampling, super().sampling())
