"""What the extension asks of a WebUI. This base class stands for a fork that it does not know, and compiles nothing."""

import contextlib
import enum
import os
import sys
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, MappingProxyType
from typing import Any

from modules import devices, paths, sd_models, shared
from torch import nn

from ....capture.host import Host, Sampling
from ....graph.nodes import LATENTS, TIMESTEP, Ineligible
from .. import lora_fit

_FAMILIES = {"is_sdxl": "SDXL", "is_sd2": "SD2", "is_sd1": "SD1"}


class Offloading(enum.Enum):
    NONE = enum.auto()
    BETWEEN_PARTS = enum.auto()  # the UNet makes way for the VAE
    WITHIN_A_STEP = enum.auto()  # each block makes way for the next


class Adapter(Host):
    title = "An unknown fork"
    ignored_attributes = Host.ignored_attributes | {"last_z_shape"}
    parameters = MappingProxyType({LATENTS: ("x",), TIMESTEP: ("timesteps", "timestep", "t")})

    def __init__(self, name: str) -> None:
        self.name = name
        self.merge_seconds = 0.0  # all the time spent merging LoRAs in the middle of steps
        self.steps: int | None = None  # of the present sampling pass
        self.adds_noise = False  # likewise
        self._weights_version = 0

    @property
    def sd_model(self) -> Any:
        """Unlike `shared.sd_model`, this never starts a load."""
        return sd_models.model_data.sd_model

    def unet(self) -> nn.Module:
        """Raises Ineligible for a model that must run untouched."""
        raise Ineligible("this fork of the WebUI is not supported")

    def vae(self) -> nn.Module | None:
        return None

    def control_models(self, p: Any) -> list[nn.Module]:
        return []

    def settle_weights(self, model: nn.Module) -> None:
        """Before a sampling pass: makes the lasting changes that the model would make to itself in its next call."""

    def skips_steps(self) -> str | None:
        """The name of a tool of the host's that does so in this job."""
        return None

    def offloading(self) -> Offloading:
        return Offloading.NONE

    def offloads_weights(self) -> bool:
        return self.offloading() is not Offloading.NONE

    def is_interrupted(self) -> bool:
        state = shared.state
        return bool(state.interrupted or state.skipped or getattr(state, "stopping_generation", False))

    def told_of_memory(self, bytes_held: Callable[[], int]) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the host's own plans allow for VRAM that we hold, although torch counts it as free."""
        return contextlib.nullcontext()

    def device(self) -> str:
        return str(devices.device)

    def active_loras(self) -> list[tuple[str, float]]:
        """Names, and strengths in the UNet."""
        return []

    def available_loras(self, *, rescan: bool = False) -> list[str]:
        networks = sys.modules.get("networks")
        if networks is None or not hasattr(networks, "available_networks"):
            return []
        if rescan:
            networks.list_available_networks()
        return sorted(networks.available_networks, key=str.casefold)

    def misfits(self, loras: Iterable[str]) -> list[str]:
        """Those that were made for another model family than the one that is loaded."""
        try:
            return [name for name, file in self._files_of(loras).items() if lora_fit.is_misfit(file, self.unet())]
        except Ineligible:
            return []

    def damaged(self, loras: Iterable[str]) -> list[str]:
        return [name for name, file in self._files_of(loras).items() if lora_fit.is_damaged(file)]

    def _files_of(self, loras: Iterable[str]) -> dict[str, str]:
        known = getattr(sys.modules.get("networks"), "available_networks", {})
        return {name: file for name in loras if (file := getattr(known.get(name), "filename", None))}

    def family(self) -> str:
        return next((name for flag, name in _FAMILIES.items() if getattr(self.sd_model, flag, False)), "")

    def weights_may_have_changed(self) -> None:
        self._weights_version += 1

    def weights_version(self) -> Hashable:
        return self._weights_version

    def sampling(self) -> Sampling:
        return Sampling(self._weights_version, self.steps, adds_noise=self.adds_noise)

    def describe(self, code: CodeType, namespace: dict[str, Any]) -> str:
        file = os.path.normpath(code.co_filename)
        for root in (paths.data_path, paths.script_path):
            file = file.removeprefix(os.path.join(os.path.abspath(root), ""))
        return f"{code.co_name} in {file}"
