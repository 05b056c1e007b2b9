"""Copies the graphs that some compiled models use into a folder, and lets them use such a folder."""

from collections.abc import Iterable
from pathlib import Path

from ...cache.store import DamagedEntry, Store
from ...reporting import notify
from ...runtime.job import Job


def save(jobs: Iterable[Job], folder: Path, *, overwrite: bool = True) -> None:
    saved = Store(folder)
    folder.mkdir(parents=True, exist_ok=True)
    kept = set() if overwrite else {entry.key for entry in saved.entries()}
    for graphs in (job.settings.graphs for job in jobs):
        for key in graphs.keys_asked_for - kept:
            try:
                graphs.store.copy_to(saved, key)
            except DamagedEntry as error:
                notify(f"a graph was not saved because {error}")
    if not saved.entries():
        notify(f"no graph was saved in {folder}; make an image first, with a cache folder that can be written")


def load(jobs: Iterable[Job], folder: Path) -> None:
    saved = Store(folder)
    if not saved.entries():
        notify(f"{folder} holds no graphs, so they are built as they are needed")
        return
    for store in (job.settings.graphs.store for job in jobs):
        if all(known.folder != folder for known in (store, *store.reserves)):
            store.reserves.append(saved)
