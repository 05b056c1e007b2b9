"""DeepCache's setting, as the original's nodes and pipelines take it."""

from ..modes.base import OFF


def level_for(cache_interval: int) -> str:
    """That of the step cache which skips about as many steps."""
    return OFF if cache_interval <= 1 else {2: "light", 3: "balanced", 4: "balanced"}.get(cache_interval, "strong")
