"""Says in one line, and in an artist's words, what a job sped up and what it did not."""

import collections
import re

from ..capture.vouched import PACKED
from ..modes.registry import MODES
from ..runtime.job import Report
from .patchers.options import HAS_A_PATCH, IS_A_PATCH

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


def in_words(report: Report) -> str:
    if not report.sped_up:
        return "Not sped up."
    exceptions = [*_layers(report), *_patches(report), *_regions(report)]
    line = f"Sped up, except {', and '.join(exceptions)}." if exceptions else "Sped up."
    modes = [
        MODES[name].title.lower() + ("" if level is True else f" ({level})") for name, level in report.modes.items()
    ]
    return f"{line} Slightly changed by {' and '.join(modes)}." if modes else line


def _layers(report: Report) -> list[str]:
    clauses = collections.Counter(
        "that must be unpacked or fetched on each step" if cause == PACKED else f"that {_author(cause)} changes"
        for name, cause in _innermost(report)
        if not _is_between_blocks(name, cause) and (cause == PACKED or _author(cause))
    )
    return [f"{_counted(count, 'layer')} {clause}" for clause, count in clauses.items()]


def _patches(report: Report) -> list[str]:
    authors = (_author(cause) for name, cause in _innermost(report) if _is_between_blocks(name, cause))
    return [f"a patch from {author}" for author in dict.fromkeys(authors) if author]


def _innermost(report: Report) -> list[tuple[str, str]]:
    """The patched layers with their causes, without the regions around them that name the same cause."""
    patched = list(report.patched.items())
    outer = {(name[:dot], cause) for name, cause in patched for dot, letter in enumerate(name) if letter == "."}
    return [each for each in patched if each not in outer]


def _is_between_blocks(name: str, cause: str) -> bool:
    """Such a patch changes no layer. One that the model's own `forward` meets goes by the model's name."""
    return cause.startswith(IS_A_PATCH) or "." not in name


def _regions(report: Report) -> list[str]:
    partly = {name.partition(".")[0] for name in list(report.sped_up)}
    phrases = []
    for name, cause in list(report.left_out.items()):
        model, author = name.partition(".")[0], _author(cause)
        what = f"a part of the {model}" if model in partly else f"the {model}"
        phrases.append(f"{what} that {author} changes" if author else what)
    return list(dict.fromkeys(phrases))


def _author(cause: str) -> str | None:
    letters = re.sub("[^a-z]", "", cause.lower())
    if known := next((title for word, title in _KNOWN_PATCHES.items() if word in letters), None):
        return known
    if folder := _FOLDER.search(cause):
        return folder[1]
    return "an extension" if any(words in cause for words in _OTHER_CODE) else None


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
