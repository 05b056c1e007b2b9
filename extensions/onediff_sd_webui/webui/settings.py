"""The extension's page in Settings."""

from __future__ import annotations

from pathlib import Path

import gradio
from modules import paths, shared

from ..cache.store import cache_folder
from ..runtime.options import BACKENDS

CACHE_FOLDER = "onediff_compiler_caches_path"
BACKEND = "onediff_compiler_backend"


def register() -> None:
    section = ("onediff", "OneDiff")
    folder = shared.OptionInfo("", "Folder for compiled graphs", component_args=shared.hide_dirs, section=section)
    shared.opts.add_option(CACHE_FOLDER, folder.info("blank = cache/onediff in the WebUI's folder"))
    shared.opts.restricted_opts.add(CACHE_FOLDER)
    engine = shared.OptionInfo("auto", "Engine", gradio.Radio, {"choices": list(BACKENDS)}, section=section)
    shared.opts.add_option(BACKEND, engine)


def folder() -> Path:
    return cache_folder(str(shared.opts.data.get(CACHE_FOLDER) or ""), Path(paths.data_path, "cache", "onediff"))


def backend() -> str:
    return str(shared.opts.data.get(BACKEND) or "auto")
