"""Says in one line, and in an artist's words, what a job sped up and what it did not."""

import collections
import re
from collections.abc import Callable, Mapping

from ..capture.vouched import PACKED
from ..modes.base import Level
from ..modes.registry import MODES
from ..runtime.job import Report
from .patchers.options import HAS_A_PATCH, IS_A_PATCH
from .trials import is_faster

# By a part of the name of its file, its function or its folder. Any other extension is called by its folder.
_KNOWN_PATCHES = {
    "ipadapter": "IP-Adapter",
    "lllite": "ControlLLLite",
    "controlnet": "ControlNet",
    "hypertile": "Hypertile",
    "hypernetwork": "a hypernetwork",
    "loraisunmerged": "an unmerged LoRA",
    "freeu": "FreeU",
    "freelunch": "FreeU",
    "tomesd": "token merging",
    "tilevae": "Tiled VAE",
}
_FOLDER = re.compile(r"(?:extensions|extensions-builtin|custom_nodes)[/\\]([^/\\]+)[/\\]")
_OTHER_CODE = (IS_A_PATCH, HAS_A_PATCH, "it has a hook", "other code runs", "its forward was replaced")
UNKNOWN_AUTHOR = "an extension"
Author = Callable[[str], str | None]  # whose code a cause names, if anyone's


def in_words(report: Report) -> str:
    if not (report.sped_up or report.stepped_aside):
        return "Not sped up."
    phrases = exceptions(report, author_of)
    line = verdict_in_words(report) or (f"Compiled, except {', and '.join(phrases)}." if phrases else "Compiled.")
    return f"{line} {changes_in_words(report.modes)}" if report.modes else line


def verdict_in_words(report: Report) -> str | None:
    """None unless a whole step like this job's was timed as faster, or OneDiff stepped aside."""
    if aside := dict(report.stepped_aside):
        parts, where = " and the ".join(aside), next(iter(aside.values()))
        return f"OneDiff stepped aside for the {parts}, because it was not faster on this {where}."
    measured, is_whole = report.measured, not report.left_out and set(report.patched.values()) <= {PACKED}
    if not (measured and measured.speedup and is_faster(measured.speedup) and is_whole and report.sped_up):
        return None
    return f"Sped up: {measured.speedup:.{1 if measured.speedup >= 1.1 else 2}f}x on this {measured.where}."


def changes_in_words(modes: Mapping[str, Level]) -> str:
    names = (MODES[name].title.lower() + ("" if level is True else f" ({level})") for name, level in modes.items())
    return f"Slightly changed by {' and '.join(names)}."


def exceptions(report: Report, author: Author) -> list[str]:
    """A phrase for each thing that ran outside the graphs."""
    return [*_layers(report, author), *_patches(report, author), *_regions(report, author)]


def _layers(report: Report, author: Author) -> list[str]:
    clauses = collections.Counter(
        "that must be unpacked or fetched on each step" if cause == PACKED else f"that {author(cause)} changes"
        for name, cause in _innermost(report)
        if not _is_between_blocks(name, cause) and (cause == PACKED or author(cause))
    )
    return [f"{_counted(count, 'layer')} {clause}" for clause, count in clauses.items()]


def _patches(report: Report, author: Author) -> list[str]:
    names = (author(cause) for name, cause in _innermost(report) if _is_between_blocks(name, cause))
    return [f"a patch from {name}" for name in dict.fromkeys(names) if name]


def _innermost(report: Report) -> list[tuple[str, str]]:
    """The patched layers with their causes, without the regions around them that name the same cause."""
    patched = list(report.patched.items())
    outer = {(name[:dot], cause) for name, cause in patched for dot, letter in enumerate(name) if letter == "."}
    return [each for each in patched if each not in outer]


def _is_between_blocks(name: str, cause: str) -> bool:
    """Such a patch changes no layer. One that the model's own `forward` meets goes by the model's name."""
    return cause.startswith(IS_A_PATCH) or "." not in name


def _regions(report: Report, author: Author) -> list[str]:
    partly = {name.partition(".")[0] for name in list(report.sped_up)}
    phrases = []
    for name, cause in list(report.left_out.items()):
        model, who = name.partition(".")[0], author(cause)
        what = f"a part of the {model}" if model in partly else f"the {model}"
        phrases.append(f"{what} that {who} changes" if who else what)
    return list(dict.fromkeys(phrases))


def author_of(cause: str) -> str | None:
    letters = re.sub("[^a-z]", "", cause.lower())
    if known := next((title for word, title in _KNOWN_PATCHES.items() if word in letters), None):
        return known
    if folder := _FOLDER.search(cause):
        return folder[1]
    return UNKNOWN_AUTHOR if any(words in cause for words in _OTHER_CODE) else None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
