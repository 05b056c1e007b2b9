"""The node OneDiff, and what ComfyUI asks of a pack of nodes."""

from typing import Any

from aiohttp import web
from server import PromptServer

from ...engines.registry import AUTO, ENGINES
from ...modes.registry import MODES, levels_in
from . import models, siliconflow
from .session import SESSION, Wish


class OneDiff:
    CATEGORY, FUNCTION, RETURN_TYPES = "OneDiff", "speed_up", ("MODEL",)
    DESCRIPTION = "Makes the same picture faster. It can stand anywhere between the loader and the sampler."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        about = {"tooltip": "Faster still, but it changes the picture a little."}
        modes = {
            name: ("BOOLEAN" if mode.is_switch else list(mode.levels), {"default": mode.levels[0], **about})
            for name, mode in MODES.items()
        }
        engine = list(ENGINES.choices), {"default": AUTO, "tooltip": "auto picks the best one for this machine."}
        # Saved workflows hold these by position, and a new mode comes last.
        return {
            "required": {"model": ("MODEL",)},
            "optional": {"engine": engine, **modes},
            "hidden": {"node": "UNIQUE_ID"},
        }

    def speed_up(self, model: Any, engine: str = AUTO, node: str | None = None, **modes: Any) -> tuple[Any]:
        return (models.sped_up(model, Wish(ENGINES.name_for(engine), levels_in(modes), node)),)


async def _status(_request: Any) -> Any:
    return web.json_response(SESSION.status())


def load() -> tuple[dict[str, type], dict[str, str]]:
    """Adds the route, and returns the nodes' classes and titles."""
    PromptServer.instance.routes.get("/onediff/v1/status")(_status)
    nodes = {"OneDiff": (OneDiff, "OneDiff"), **siliconflow.NODES}
    return {key: kind for key, (kind, _) in nodes.items()}, {key: title for key, (_, title) in nodes.items()}
