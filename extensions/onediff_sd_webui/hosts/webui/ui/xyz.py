"""Axes for X/Y/Z plot."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from modules import scripts

from ....engines.registry import ENGINES
from ....modes.base import OFF, Mode
from ....modes.registry import MODES
from ..request import Request, check
from ..session import AXES_ATTRIBUTE, bad_requests_as_422

_Fields = Callable[[str], dict[str, Any]]  # those of a request, for one value on an axis
_SWITCH = {OFF: False, "on": True, "true": True, "false": False}


def _axes() -> dict[str, tuple[list[str], _Fields]]:
    """Each one's choices and fields, by its label."""
    engine = [OFF, *ENGINES.choices], lambda name: {"enabled": False} if name == OFF else {"backend": name}
    return {"[OneDiff] Engine": engine, **{f"[OneDiff] {mode.title}": _axis_of(mode) for mode in MODES.values()}}


def _axis_of(mode: Mode) -> tuple[list[str], _Fields]:
    if mode.is_switch:
        return [OFF, "on"], lambda word: {mode.name: _SWITCH.get(word, word)}
    return list(map(str, mode.levels)), lambda level: {mode.name: level}


def add_axes(device: Callable[[], str]) -> None:
    for loaded in scripts.scripts_data:
        grid = loaded.module
        for label, (choices, fields) in _axes().items() if os.path.basename(loaded.path) == "xyz_grid.py" else ():
            if all(axis.label != label for axis in grid.axis_options):
                apply, confirm = functools.partial(_apply, fields), functools.partial(_confirm, fields, device)
                grid.axis_options.append(grid.AxisOption(label, str, apply, confirm=confirm, choices=choices.copy))


def _apply(fields: _Fields, p: Any, value: str, _values: list[str]) -> None:
    setattr(p, AXES_ATTRIBUTE, {"enabled": True, **getattr(p, AXES_ATTRIBUTE, {}), **fields(value)})


def _confirm(fields: _Fields, device: Callable[[], str], p: Any, values: list[str]) -> None:
    """The page shows only the first cell's comments, so those about later cells are made here."""
    with bad_requests_as_422():
        for value in values:
            check(Request().changed(fields(value)))
    for engine in filter(ENGINES.__contains__, (fields(value).get("backend", OFF) for value in values)):
        if obstacle := ENGINES[engine].obstacle_on(torch.device(device())):
            p.comment(f"OneDiff: auto makes the pictures for {engine}, because {obstacle}")
