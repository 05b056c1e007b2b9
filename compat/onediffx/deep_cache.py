"""diffusers' own pipelines, which take DeepCache's arguments and turn the step cache on for them."""

import functools
from typing import Any

import diffusers
from torch import nn

from onediff import _modes
from onediff_sd_webui.hosts.deep_cache import level_for

__all__ = ["StableDiffusionPipeline", "StableDiffusionXLPipeline", "StableVideoDiffusionPipeline"]
_CHOSEN_BY_THE_STEP_CACHE = ("cache_layer_id", "cache_block_id", "cache_branch", "uniform", "pow", "center")


class _Cached:
    unet: nn.Module

    @functools.cached_property
    def fast_unet(self) -> nn.Module:
        """For scripts to compile. The shallow graph is cut from `unet` itself."""
        return nn.Identity()

    def __call__(self, *args: Any, cache_interval: int = 1, **kwargs: Any) -> Any:
        _modes.set_levels(self.unet, step_cache=level_for(cache_interval))
        others = {name: each for name, each in kwargs.items() if name not in _CHOSEN_BY_THE_STEP_CACHE}
        return super().__call__(*args, **others)  # type: ignore[misc]


class StableDiffusionPipeline(_Cached, diffusers.StableDiffusionPipeline):
    pass


class StableDiffusionXLPipeline(_Cached, diffusers.StableDiffusionXLPipeline):
    pass


class StableVideoDiffusionPipeline(_Cached, diffusers.StableVideoDiffusionPipeline):
    pass
