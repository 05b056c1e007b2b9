"""What the panel shows at this moment, and what its buttons do. All results are HTML."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ....doctor import checks
from ....engines import private_compiler, toolchain
from ....engines.diagnosis import INSTALL_COMPILER, EngineFailure
from ....engines.registry import ENGINES
from .. import cached_graphs, picks, settings
from ..choices import is_a_lora
from ..session import Session
from ..status import status
from . import views

LIVE_VIEWS = (
    "status",
    "measurement",
    "lora_status",
    "folder_status",
    "engines",
    "details",
    "entries",
    "report",
    "installed",
)
MESSAGES = ("outcome", "deleted")  # of buttons; they hold until the next job


def live_views(session: Session, compiles: bool, lora_rows: Sequence[Any], page: str = "") -> dict[str, str]:
    """One that is missing stays as it is."""
    now, picked, measurer = status(session), list(filter(is_a_lora, lora_rows)), session.measurer
    device = torch.device(session.host.device())
    obstacles = {name: ENGINES[name].obstacle_on(device) for name in ENGINES}
    misfits = list(dict.fromkeys([*session.host.misfits(picked), *now["loras"]["misfits"]]))
    damaged = [f"{name} cannot be read: its file is damaged." for name in session.host.damaged(picked)]
    shown = {
        **dict.fromkeys(MESSAGES, f"<!-- {session.jobs_begun} -->"),
        "status": views.status_line(now["summary"] if compiles else "Off, because Compile is unticked under Advanced."),
        "measurement": views.measurement_view(*measurer.seen_by(page)),
        "lora_status": views.lora_view(now["loras"], misfits, [*damaged, *picks.repeats(picked)]),
        "engines": views.engines_view(settings.engine(), obstacles),
        "details": views.status_view(now),
        "report": session.doctor.view,
        "installed": session.compiler_install.view,
    }
    if not session.is_busy:  # a job may override the folder, and has better uses for the time
        entries = cached_graphs.listing(session.parts)
        folder = None if settings.folder_is_hidden() else (settings.typed_folder(), settings.folder())
        shown.update(folder_status=views.folder_view(folder, entries), entries=views.cache_view(entries))
    return shown


def save_folder(typed: str) -> str:
    try:
        settings.save_folder(typed)
    except ValueError as error:
        return views.message(f"The folder was not changed: {error}", is_error=True)
    return views.message("Saved to the settings.")


def delete(session: Session, row_id: str | None) -> str:
    """One row, or with None, all."""
    row = next((entry for entry in cached_graphs.listing(session.parts) if entry["id"] == row_id), None)
    try:
        cached_graphs.delete(session.parts, row_id)
    except OSError as error:
        return views.message(f"A file cannot be deleted: {error.strerror}", is_error=True)
    if row_id is None:
        return views.message("The cache was cleared.")
    return views.message(f"Deleted {views.row_in_words(row)}." if row else "That row was already gone.")


def install_compiler() -> Iterator[str]:
    if settings.installs_are_forbidden():
        refusal = "This WebUI was started with a flag such as --listen, so its page may install nothing."
        yield views.message(f"{refusal} {INSTALL_COMPILER}", is_error=True)
        return
    yield views.progress(f"Installing a compiler from PyPI. It takes about {private_compiler.MEGABYTES} MB.", None)
    try:
        yield views.message(toolchain.install_compiler())
    except EngineFailure as error:
        yield views.message(f"The compiler was not installed because {error}.", is_error=True)


def examine(session: Session) -> Iterator[str]:
    found: list[checks.Check] = []
    yield views.doctor_view(found)
    shows_folder, stop = not settings.folder_is_hidden(), session.doctor.stop
    for check in checks.examine(settings.folder(), session.host.device(), shows_folder=shows_folder, stop=stop):
        found.append(check)
        yield views.doctor_view(found)
    if len(found) < len(checks.names()):
        yield views.doctor_view(found, is_stopped=True)
