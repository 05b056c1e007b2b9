"""An axis for X/Y/Z plot."""

from __future__ import annotations

import os
from typing import Any

from modules import scripts

from ..engines.names import BACKENDS
from .request import Request, check_backend
from .session import REQUEST_ATTRIBUTE, bad_requests_as_422

LABEL = "[OneDiff] Engine"
OFF = "off"


def add_axis() -> None:
    for loaded in scripts.scripts_data:
        grid = loaded.module
        if os.path.basename(loaded.path) == "xyz_grid.py" and all(axis.label != LABEL for axis in grid.axis_options):
            axis = grid.AxisOption(LABEL, str, _apply, confirm=_confirm, choices=lambda: [OFF, *BACKENDS])
            grid.axis_options.append(axis)


def _apply(p: Any, engine: str, _engines: list[str]) -> None:
    setattr(p, REQUEST_ATTRIBUTE, Request(enabled=False) if engine == OFF else Request(backend=engine))


def _confirm(_p: Any, engines: list[str]) -> None:
    with bad_requests_as_422():
        for engine in engines:
            if engine != OFF:
                check_backend(engine)
