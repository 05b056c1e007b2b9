"""The three choices of speed, and the modes that each stands for. It imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .base import Level
from .few_steps import has_few_steps
from .registry import MODES, levels_in

Item = TypeVar("Item")
KEY, SAME_PICTURE = "preset", "same"
_MODES_BEFORE_IT = 3


class Preset(NamedTuple):
    title: str
    trade: str
    levels: Mapping[str, Level]  # the other modes are off
    with_few_steps: tuple[str, ...] = ()  # where the step cache stays off: the first of these switches that gains


PRESETS = {
    SAME_PICTURE: Preset("Same picture", "Gives up nothing. Only rounding differs.", {}),
    "faster": Preset(
        "Faster",
        "Reuses work between steps, or with few steps rounds more. Fine details shift a little.",
        {"step_cache": "balanced"},
        ("fast_math", "int8"),
    ),
    "fastest": Preset(
        "Fastest",
        "Reuses more, and rounds more. Details change, and can soften.",
        {"step_cache": "strong", "int8": True, "fast_math": True},
    ),
}


class Chosen(NamedTuple):
    levels: dict[str, Level]  # of the modes that are on
    alternatives: tuple[str, ...]  # of those, the ones of which only the first that gains is used


def check(name: object) -> None:
    """Raises ValueError, naming the field."""
    if not isinstance(name, str) or name not in PRESETS:
        raise ValueError(f"{KEY} must be one of {', '.join(PRESETS)}, not {name!r}")


def modes_for(name: str, given: Mapping[str, Any], steps: int | None = None) -> Chosen:
    """A level that is `given` overrules the preset's."""
    preset = PRESETS[name]
    levels = levels_in({**preset.levels, **given})
    needs_another = has_few_steps(steps) and all(MODES[each].spans_steps for each in levels)
    alternatives = tuple(each for each in preset.with_few_steps if needs_another and each not in given)
    return Chosen({**levels, **dict.fromkeys(alternatives, True)}, alternatives)


def among_the_modes(of_modes: Sequence[Item], of_the_preset: Item) -> list[Item]:
    """The order of the inputs, which pages and saved workflows hold by position. A new mode comes last."""
    return [*of_modes[:_MODES_BEFORE_IT], of_the_preset, *of_modes[_MODES_BEFORE_IT:]]
