"""The panel's tables and lines, as HTML. Every value passes through `_text`, so that a name stays a name."""

import html
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ....cache.about import Subject
from ....doctor import checks
from ....engines.diagnosis import Finding
from ..comparison import Comparison


def _text(value: object) -> str:
    return html.escape(str(value).encode(errors="replace").decode())


def message(text: str, *, is_error: bool = False) -> str:
    return f'<p class="{"onediff-error" if is_error else "onediff-quiet"}">{_text(text)}</p>'


def status_line(text: str) -> str:
    return f'<p role="status">{_text(text)}</p>'


def measurement_view(state: Comparison | str | None, share_done: float | None) -> str:
    if not isinstance(state, Comparison):
        return progress(state or "", share_done) if share_done is not None else message(state) if state else ""
    pictures = "".join(
        f'<figure><img src="{trial.thumbnail_url}" alt="{title}">'
        f"<figcaption><b>{title}</b><br>{_text(state.cost_of(trial))}</figcaption></figure>"
        for title, trial in state.trials.items()
    )
    copy = f'<button type="button" data-onediff-copy="{_text(state.report)}">Copy a report</button>'
    return (
        f'<h4>{_text(state.headline)}</h4><div class="onediff-pictures">{pictures}</div><p>{_text(state.remarks)}</p>'
        f'<p class="onediff-quiet">{copy} It holds no prompt, picture or path.</p>'
    )


def engines_view(in_settings: str, obstacles: Mapping[str, Finding | None]) -> str:
    """onediff.js copies the notes to the engines' buttons, which are in this order."""
    notes = [f"({in_settings})", "", *("(cannot run here)" if found else "" for found in obstacles.values())]
    lines = "".join(message(f"{name} cannot run here: {found}.") for name, found in obstacles.items() if found)
    return f'<div data-onediff-notes="{_text(json.dumps(notes))}">{lines}</div>'


def status_view(status: dict[str, Any]) -> str:
    compiling = f'<p class="onediff-busy">Compiling {_text(status["compiling"])}…</p>' if status["compiling"] else ""
    compiling += _builds_view(status["building"])
    rows = [
        map(_text, (_part(row), _size(row), row["engine"], "whole" if row["whole"] else "blocks", _speed(row)))
        for row in status["compiled"]
    ]
    table = _table(("Compiled", "Size", "Engine", "As", "Speed against eager"), rows)
    nothing = "" if compiling else message("Nothing is compiled yet.")
    notices = "".join(f"<li>{_text(notice)}</li>" for notice in status["job_notices"])
    return compiling + (table or nothing) + (f'<ul class="onediff-notices">{notices}</ul>' if notices else "")


def _builds_view(builds: list[dict[str, Any]]) -> str:
    """They run one at a time, the first first."""
    if not builds:
        return ""
    first, waiting = builds[0], f" ({len(builds) - 1} more to come)" if builds[1:] else ""
    return progress(
        f"Building {_part(first)} {_size(first)} with {first['engine']}{waiting}", first["progress"] or None
    )


def progress(text: str, share: float | None) -> str:
    value = "" if share is None else f' value="{share:.2f}"'
    return f'<p class="onediff-busy">{_text(text)} <progress{value}></progress></p>'


def doctor_view(found: Sequence[checks.Check], *, is_stopped: bool = False) -> str:
    """Of the checks that have been made so far."""

    def outcome(check: checks.Check) -> str:
        return _text(check.detail) if check.ok else message(check.detail, is_error=True) + _text(check.cure)

    names, done = checks.names(), len(found)
    if is_stopped:
        first = message("The doctor was stopped.")
    elif done < len(names):
        first = progress(f"Checking {names[done]} ({done + 1} of {len(names)})", done / len(names))
        first += '<p><button type="button" data-onediff-press="stop">Stop</button></p>'
    else:
        first = f"<p><b>{_text(checks.verdict(found))}</b></p>"
    rows = [(_text(check.name), outcome(check)) for check in found]
    return f'{first}<div class="onediff-doctor">{_table(("Check", "Result"), rows)}</div>'


def lora_view(loras: dict[str, Any], misfits: Sequence[str], remarks: Sequence[str]) -> str:
    active = ", ".join(f"{each['name']} ({each['strength']:g})" for each in loras["active"])
    seconds = loras["last_swap_seconds"]
    facts = {
        "Active": active or "none",
        "Last swap": "none yet" if seconds is None else f"{seconds:.2f} s",
        "Recompiles": loras["recompiles"],
    }
    spans = "".join(f"<span><b>{name}:</b> {_text(value)}</span> " for name, value in facts.items())
    warnings = [
        *(
            f"{name} does not fit: it was made for another model family. Parts of it may still change the picture."
            for name in misfits
        ),
        *remarks,
    ]
    return "".join(message(each, is_error=True) for each in warnings) + f'<p class="onediff-facts">{spans}</p>'


def folder_view(typed_and_used: tuple[str, object] | None, entries: list[dict[str, Any]]) -> str:
    """onediff.js copies what was typed to the other boxes that show this setting. None hides the folder."""
    megabytes = sum(entry["bytes"] for entry in entries) / 1e6
    size = message(f"It holds {megabytes:.1f} MB." if entries else "The cache is empty.")
    if typed_and_used is None:
        return size
    typed, used = map(_text, typed_and_used)
    return f'<p class="onediff-quiet" data-onediff-folder="{typed}">In use: {used}</p>{size}'


def row_in_words(entry: dict[str, Any]) -> str:
    return ", ".join(filter(None, (_part(entry), _size(entry), entry["engine"])))


def cache_view(entries: list[dict[str, Any]]) -> str:
    rows = [
        (
            _text(_part(entry)) + "".join(f' <span class="onediff-label">{_text(x)}</span>' for x in entry["labels"]),
            *map(_text, (_size(entry), entry["engine"], f"{entry['bytes'] / 1e6:.2f}")),
            _text(entry["last_used"][:16].replace("T", " ")),
            f'<button type="button" data-onediff-delete="{_text(entry["id"])}">Delete</button>',
        )
        for entry in entries
    ]
    return _table(("Model", "Size", "Engine", "MB", "Last used", ""), rows) or message("The cache is empty.")


def _part(row: dict[str, Any]) -> str:
    return Subject(row["family"], row["part"]).model_in_words


def _size(row: dict[str, Any]) -> str:
    return Subject(size=row["size"], batch=row["batch"]).size_in_words


def _speed(row: dict[str, Any]) -> str:
    return "not measured" if row["speedup"] is None else f"{row['speedup']:.2f}x"


def _table(headings: Sequence[str], rows_of_html: Sequence[Iterable[str]]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows_of_html)
    return f'<div class="onediff-table"><table><tr>{head}</tr>{body}</table></div>' if body else ""
