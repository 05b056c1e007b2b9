"""The extension's page in Settings."""

import html
import math
import tempfile
from pathlib import Path

import gradio
from modules import paths, shared

from ...cache.folder import IN_WEBUI_DATA, WEBUI_SETTING, cache_folder
from ...cache.store import DEFAULT_LIMIT_MB
from ...engines.registry import AUTO, ENGINES

ALWAYS_ON = "onediff_always_on"
CACHE_FOLDER = WEBUI_SETTING
CACHE_LIMIT = "onediff_cache_limit_mb"
ENGINE = "onediff_compiler_backend"
WAIT = "onediff_wait"


def register() -> None:
    section = ("onediff", "OneDiff")
    always = shared.OptionInfo(False, "Always on", section=section)
    shared.opts.add_option(ALWAYS_ON, always.info("speed up every job, those of the API too"))
    folder = shared.OptionInfo(
        "", "Cache folder", component_args=shared.hide_dirs, onchange=_refuse_a_bad_folder, section=section
    )
    shared.opts.add_option(CACHE_FOLDER, folder.info("blank = cache/onediff in the WebUI's folder"))
    shared.opts.restricted_opts.add(CACHE_FOLDER)
    limit = shared.OptionInfo(DEFAULT_LIMIT_MB, "Size of that folder, in MB", gradio.Number, section=section)
    shared.opts.add_option(CACHE_LIMIT, limit.info("beyond it, the least recently used are deleted; 0 = no limit"))
    shared.opts.add_option(ENGINE, shared.OptionInfo(AUTO, "Engine", gradio.Radio, _engines, section=section))
    waits = shared.OptionInfo(False, "Wait for the engine to be built", section=section)
    shared.opts.add_option(WAIT, waits.info("otherwise a slower engine makes the images meanwhile"))


def _refuse_a_bad_folder() -> None:
    """The host puts the old value back when this raises, but says so only in its console."""
    try:
        _try_out(folder())
    except (OSError, ValueError) as error:
        gradio.Warning(html.escape(f"OneDiff's cache folder was not changed: {error}", quote=False))
        raise


def _engines() -> dict[str, list[str]]:
    """With the stored one, whatever it is, or gradio 4 would refuse to apply any setting."""
    return {"choices": list(dict.fromkeys([*ENGINES.choices, engine()]))}


def always_on() -> bool:
    return bool(shared.opts.data.get(ALWAYS_ON))


def engine() -> str:
    return str(shared.opts.data.get(ENGINE) or AUTO)


def wait() -> bool:
    return bool(shared.opts.data.get(WAIT))


def folder_is_hidden() -> bool:
    return bool(shared.cmd_opts.hide_ui_dir_config)


def installs_are_forbidden() -> bool:
    """As the host's own are under --listen or --share, without --enable-insecure-extension-access."""
    return bool(getattr(shared.cmd_opts, "disable_extension_access", False))


def typed_folder() -> str:
    return str(shared.opts.data.get(CACHE_FOLDER) or "")


def folder() -> Path:
    return cache_folder(typed_folder(), Path(paths.data_path, IN_WEBUI_DATA))


def cache_limit_mb() -> float:
    """A value that is no size deletes nothing."""
    try:
        limit = float(shared.opts.data.get(CACHE_LIMIT, DEFAULT_LIMIT_MB))
    except (TypeError, ValueError):
        return math.inf
    return limit if limit > 0 else math.inf


def save_folder(typed: str) -> None:
    """Raises ValueError with the cause, and then changes nothing."""
    if folder_is_hidden():
        raise ValueError("--hide-ui-dir-config forbids changing it")
    before = typed_folder()
    try:
        setattr(shared.opts, CACHE_FOLDER, typed.strip())
    except (AssertionError, RuntimeError) as error:  # how the host refuses a frozen setting
        raise ValueError(str(error)) from None
    try:
        _try_out(folder())
        shared.opts.save(shared.config_filename)
    except (OSError, ValueError) as error:
        shared.opts.data[CACHE_FOLDER] = before
        raise ValueError(str(error)) from None


def _try_out(candidate: Path) -> None:
    """A folder that can only be read is of use if it holds something."""
    str(candidate).encode()  # the host would empty its settings file on a name that UTF-8 cannot express
    for place in (candidate, *candidate.parents):
        if place.exists() and not place.is_dir():
            raise ValueError(f"{place} is a file")
    candidate.mkdir(parents=True, exist_ok=True)
    if not any(candidate.iterdir()):
        tempfile.TemporaryFile(dir=candidate).close()
