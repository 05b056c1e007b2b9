"""The modes. Their controls and infotext keys come in this order, so a new one goes last."""

from collections.abc import Callable, Mapping
from typing import Any

from ..registry import Registry
from .base import Level, Mode

MODES: Registry[Mode] = Registry(
    {
        "step_cache": "modes.step_cache.mode:StepCache",
        "int8": "modes.int8.mode:Int8",
        "fast_math": "modes.fast_math.mode:FastMath",
    }
)


def levels_in(given: Mapping[str, Any]) -> dict[str, Level]:
    """The modes that these options turn on. Raises ValueError, naming the field."""
    named = {name: given[name] for name in MODES if name in given}
    for name, level in named.items():
        MODES[name].check(level)
    return {name: level for name, level in named.items() if level != MODES[name].levels[0]}


def beside_other_skipping(
    levels: Mapping[str, Level], other: str | None, tell: Callable[[str], None]
) -> dict[str, Level]:
    """`other` names a tool of the host's that skips steps. Each would take the other's forecasts for real results."""
    dropped = [name for name in levels if other and MODES[name].spans_steps]
    for name in dropped:
        tell(f"{MODES[name].noun} is off because {other} already skips steps")
    return {name: level for name, level in levels.items() if name not in dropped}
