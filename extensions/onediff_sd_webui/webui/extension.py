"""Registers the extension with the WebUI."""

from __future__ import annotations

from typing import Any

import gradio
from fastapi import HTTPException
from modules import processing, script_callbacks, scripts

from . import routes, settings
from .a1111 import A1111
from .request import given_arguments, parse_request
from .session import Session


def load() -> type:
    """Returns the Script class. Reload UI clears all callbacks and calls this again."""
    session = Session(A1111())
    script_callbacks.on_ui_settings(settings.register)
    script_callbacks.on_app_started(routes.register)
    script_callbacks.on_model_loaded(session.on_model_loaded)
    script_callbacks.on_cfg_denoiser(session.before_step)
    script_callbacks.on_cfg_after_cfg(session.after_step)
    script_callbacks.on_script_unloaded(session.close)

    class OneDiffScript(scripts.Script):
        def title(self) -> str:
            return "OneDiff"

        def show(self, is_img2img: bool) -> bool:
            return True

        def ui(self, is_img2img: bool) -> list[Any]:
            gradio.Markdown(
                "The UNet runs as a compiled graph. The first step at a new size takes longer. "
                "LoRAs and checkpoints can be changed as usual."
            )
            return []

        def run(self, p: Any, *_args: Any) -> Any:
            try:
                request = parse_request(given_arguments(self, p))
            except ValueError as error:
                raise HTTPException(422, f"OneDiff: {error}") from None
            if not request.enabled:
                return processing.process_images(p)
            with session.job(p, request):
                return processing.process_images(p)

    return OneDiffScript
