"""`save_graph` and `load_graph`. The file is a ZIP of cache entries, and each is used only for what it computes."""

import os
import shutil
import tempfile
import weakref
import zipfile
import zlib
from pathlib import Path
from typing import Any

from torch import nn

from onediff_sd_webui.cache.folder import typed_path
from onediff_sd_webui.cache.store import Store
from onediff_sd_webui.hosts.python import saving
from onediff_sd_webui.reporting import notify
from onediff_sd_webui.runtime.job import Job
from onediff_sd_webui.runtime.model import CompiledModel


def save_graph(compiled: Any, file_path: str | os.PathLike[str], **_: Any) -> None:
    file = _file(file_path)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:  # so that a failure leaves no half of a file
        saving.save([_job_of(compiled)], folder := Path(scratch, "graphs"))
        if entries := Store(folder).entries():
            with zipfile.ZipFile(packed := Path(scratch, "packed"), "w", zipfile.ZIP_DEFLATED) as archive:
                for entry in entries:
                    archive.write(entry.path, entry.path.name)
            packed.replace(file)


def load_graph(compiled: Any, file_path: str | os.PathLike[str], *_: Any, **__: Any) -> None:
    job, file, folder = _job_of(compiled), _file(file_path), Path(tempfile.mkdtemp(prefix="onediff-"))
    weakref.finalize(job.settings.graphs, shutil.rmtree, folder, ignore_errors=True)
    try:
        shutil.unpack_archive(file, folder, "zip")
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        notify(f"no graphs were loaded ({error}), so they are built as they are needed")
    else:
        saving.load([job], folder)


def _job_of(compiled: Any) -> Job:
    model = CompiledModel.of(compiled) if isinstance(compiled, nn.Module) else None
    job = model.latest if model else getattr(compiled, "job", None)
    if not isinstance(job, Job):
        raise ValueError("it is not compiled any more")
    return job


def _file(typed: str | os.PathLike[str]) -> Path:
    file = typed_path(typed)
    if file is None or file.is_dir():
        raise ValueError(f"file_path must name a file, not {os.fspath(typed)!r}")
    return file
