"""What the runtime must know about ComfyUI, beyond its model code."""

import os
from collections.abc import Hashable
from types import CodeType
from typing import Any

from comfy import model_management

from ...capture.host import Sampling
from ..patchers.host import PatchedModels


class ComfyUI(PatchedModels):
    package = "comfy"

    def __init__(self) -> None:
        self.present = Sampling(None, None)
        self.weights_stay = True  # until the present pass ends
        self.passes = 0

    def device(self) -> str:
        return str(model_management.get_torch_device())

    def weights_version(self) -> Hashable:
        return self.passes if self.weights_stay else None

    def sampling(self) -> Sampling:
        return self.present

    def is_interrupted(self) -> bool:
        return bool(model_management.processing_interrupted())

    def describe(self, code: CodeType, namespace: dict[str, Any]) -> str:
        for name in ("custom_nodes", "comfy_extras"):  # ComfyUI names their modules by their absolute paths
            _, folder, rest = code.co_filename.rpartition(f"{name}{os.sep}")
            if folder:
                return f"{code.co_name} in {folder}{rest}"
        return super().describe(code, namespace)
