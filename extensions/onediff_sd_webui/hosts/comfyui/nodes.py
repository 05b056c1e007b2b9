"""The node OneDiff, and what ComfyUI asks of a pack of nodes."""

from typing import Any

from aiohttp import web
from server import PromptServer

from ...engines.registry import AUTO, ENGINES
from ...modes import presets
from ...modes.registry import MODES, levels_in
from . import models, siliconflow, siliconflow_older
from .session import SESSION
from .wishes import Wish

_TOOLTIPS = {
    "engine": "Leave it on auto, which picks the best one for this machine. Every engine gives the same picture.",
    "preset": "Try this first for more speed. same gives up nothing. faster suits any model and shifts fine details "
    "a little. fastest changes more. A choice above that is turned on overrules it.",
    "step_cache": "It skips most of the model on some steps, so fine details change: least at light, most at "
    "strong. Start at balanced. It needs 10 steps or more.",
    "int8": "It computes the large layers in 8 bits, which changes the picture slightly. It suits transformers "
    "and few steps, and stays off where it is not faster.",
    "fast_math": "It computes the large layers with less precision, which barely changes the picture. "
    "It is for fp16 models on GeForce cards, and for newer CPUs.",
}


class OneDiff:
    CATEGORY, FUNCTION, RETURN_TYPES = "OneDiff", "speed_up", ("MODEL",)
    DESCRIPTION = "Compiles the model to make the same picture faster. Put it between the loader and the sampler."
    OUTPUT_TOOLTIPS = ("The model, for the sampler. LoRAs and other patches may still follow.",)
    SEARCH_ALIASES = siliconflow.SEARCH_ALIASES

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        modes = {
            name: (
                "BOOLEAN" if mode.is_switch else list(mode.levels),
                {"default": mode.levels[0], "tooltip": _TOOLTIPS.get(name, "It changes the picture a little.")},
            )
            for name, mode in MODES.items()
        }
        engine = list(ENGINES.choices), {"default": AUTO, "tooltip": _TOOLTIPS["engine"]}
        preset = list(presets.PRESETS), {"default": presets.SAME_PICTURE, "tooltip": _TOOLTIPS[presets.KEY]}
        choices: list[tuple[str, Any]] = [*modes.items()]
        return {
            "required": {"model": ("MODEL", {"tooltip": "A UNet or a transformer, with or without LoRAs."})},
            "optional": {"engine": engine, **dict(presets.among_the_modes(choices, (presets.KEY, preset)))},
            "hidden": {"node": "UNIQUE_ID", **siliconflow.MEASURE},
        }

    def speed_up(
        self,
        model: Any,
        engine: str = AUTO,
        node: str | None = None,
        measure: str = "",
        preset: str = presets.SAME_PICTURE,
        **modes: Any,
    ) -> tuple[Any]:
        presets.check(preset)
        wish = Wish(ENGINES.name_for(engine), levels_in(modes), is_complete=True, preset=preset)
        return (models.sped_up(model, wish.shown_on(node, measures=bool(measure))),)


async def _status(_request: Any) -> Any:
    return web.json_response(SESSION.status())


def load() -> tuple[dict[str, type], dict[str, str]]:
    """Adds the route, and returns the nodes' classes and titles."""
    PromptServer.instance.routes.get("/onediff/v1/status")(_status)
    nodes = {"OneDiff": (OneDiff, "OneDiff"), **siliconflow.NODES, **siliconflow_older.NODES}
    return {key: kind for key, (kind, _) in nodes.items()}, {key: title for key, (_, title) in nodes.items()}
