"""Lists and deletes what the cache folder holds, for the panel and the API."""

import datetime
from typing import Any

from modules import call_queue

from ...cache import catalogue
from .parts import WebUIParts


def listing(parts: WebUIParts) -> list[dict[str, Any]]:
    return [
        {
            "id": row.id,
            **row.subject._asdict(),
            "engine": row.engine,
            "graphs": row.graphs,
            "bytes": row.bytes,
            "last_used": datetime.datetime.fromtimestamp(row.last_used).astimezone().isoformat(timespec="seconds"),
            "labels": row.labels,
        }
        for row in catalogue.rows(parts.graphs().store)
    ]


def delete(parts: WebUIParts, row_id: str | None) -> int:
    """One row's graphs, or with None, all. Waits for a running job. Returns how many; raises OSError if one stays."""
    with call_queue.queue_lock:
        graphs = parts.graphs()
        rows = [row for row in catalogue.rows(graphs.store) if row_id in (None, row.id)]
        doomed = [entry for row in rows for entry in row.entries]
        # From memory too, or they would never be written again.
        keys = {entry.key for entry in doomed}
        graphs.forget(keys)
        for model in parts.all():
            model.forget_graphs(keys)
        if row_id is None:
            graphs.store.clear()
        for entry in doomed:
            entry.path.unlink(missing_ok=True)
    return sum(row.graphs for row in rows)
