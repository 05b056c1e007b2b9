"""`cache list`, `cache verify` and `cache clear`."""

import datetime
import sys
from pathlib import Path

from ..cache import catalogue
from ..cache.store import Store
from .table import format_table


def run(action: str, folder: Path) -> int:
    print(f"Folder: {folder}")
    if folder.exists() and not folder.is_dir():
        print("That is a file, not a folder.", file=sys.stderr)
        return 1
    if action == "verify" and not folder.exists():
        print("That folder is missing, so nothing was checked.", file=sys.stderr)
        return 1
    store = Store(folder)
    status = {"list": _list, "verify": _verify, "clear": _clear}[action](store)
    if foreign := store.foreign_files():
        print(f"Entries in another release's format, left alone: {len(foreign)}")
    return status


def _list(store: Store) -> int:
    rows = [
        (
            row.subject.model_in_words,
            row.subject.size_in_words,
            row.engine,
            str(row.graphs),
            f"{row.bytes / 1e6:.2f}",
            f"{datetime.datetime.fromtimestamp(row.last_used):%Y-%m-%d %H:%M}",
            ", ".join(map(repr, row.labels)),
        )
        for row in catalogue.rows(store)
    ]
    header = ("Model", "Size", "Engine", "Entries", "MB", "Last used", "Labels")
    print(format_table([header, *rows]) if rows else "The cache is empty.")
    return 0


def _verify(store: Store) -> int:
    damaged = store.damaged()
    for entry in damaged:
        print(f"{entry.path.name} is damaged. It is built again when it is next needed.")
    print(f"Entries checked: {len(store.entries())}. Damaged: {len(damaged)}.")
    return 1 if damaged else 0


def _clear(store: Store) -> int:
    try:
        print(f"Entries deleted: {store.clear()}")
    except OSError as error:
        print(f"{error.filename} cannot be deleted: {error.strerror}", file=sys.stderr)
        return 1
    return 0
