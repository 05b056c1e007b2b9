"""The three ways in: the Script dropdown, the accordion, and the name that SiliconFlow's extension answers to."""

from typing import Any

import gradio
from modules import scripts

from .. import infotext, picks
from ..choices import ALWAYS_ON_TITLE, read_controls
from ..request import parse_positional_request, parse_request, take_arguments
from ..session import Session, bad_requests_as_422
from . import views, xyz
from .panel import Panel


def script_classes(session: Session) -> tuple[type, type, type]:
    """The WebUI makes the instances, and with no arguments."""
    panels: dict[bool, Panel] = {}  # the accordion's script makes them, and its turn comes first

    class OneDiff(scripts.Script):
        infotext_fields: Any = None

        def title(self) -> str:
            return infotext.SCRIPT_TITLE

        def show(self, is_img2img: bool) -> bool:
            return True

        def ui(self, is_img2img: bool) -> list[Any]:
            """The controls stand in the accordion, but their values travel as this script's arguments."""
            panel = panels.get(is_img2img) or Panel(session, is_img2img)
            gradio.HTML(views.message("OneDiff is on. Its panel is above."), elem_classes=["onediff-view"])
            self.infotext_fields = panel.infotext_fields
            self.paste_field_names = [read for _, read in panel.infotext_fields]
            return panel.controls

        def run(self, p: Any, *values: Any) -> Any:
            if getattr(p, "is_api", False):
                with bad_requests_as_422():
                    request = parse_request(take_arguments(self, p), "script_args")
                return session.process_images(p, request)
            request, chosen = read_controls(values)
            with picks.applied(p, chosen):
                return session.process_images(p, request)

    class AlwaysOn(scripts.Script):
        """The session reads its arguments: a place for an API caller's, the tick, and the token of a measurement."""

        infotext_fields: Any = None

        def title(self) -> str:
            return ALWAYS_ON_TITLE

        def show(self, is_img2img: bool) -> Any:
            # With --nowebui, `on_before_ui` comes too late. This is in time, and after other extensions' axes.
            xyz.add_axes(session.host.device)
            return scripts.AlwaysVisible

        def ui(self, is_img2img: bool) -> list[Any]:
            panel = panels[is_img2img] = Panel(session, is_img2img)
            self.infotext_fields = [(panel.tick, infotext.pasted_on)]
            self.paste_field_names = [infotext.pasted_on]
            return [gradio.State(None), panel.tick, panel.measure_token]

    class Positional(scripts.Script):
        """For API clients. style.css keeps it out of the dropdown."""

        def title(self) -> str:
            return "onediff_diffusion_model"

        def show(self, is_img2img: bool) -> bool:
            return True

        def ui(self, is_img2img: bool) -> list[Any]:
            return []

        def run(self, p: Any, *_values: Any) -> Any:
            with bad_requests_as_422():
                request = parse_positional_request(take_arguments(self, p) if getattr(p, "is_api", False) else [])
            return session.process_images(p, request)

    return OneDiff, AlwaysOn, Positional
