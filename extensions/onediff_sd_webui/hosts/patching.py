"""Temporary changes to the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_MISSING = object()


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Turns calls of `owner.name` into `around(original, ...)`.

    If other code has wrapped it in turn by the end, that wrapper stays, and ours passes its calls through.
    """
    original, own = getattr(owner, name), vars(owner).get(name, _MISSING)
    active = True

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        active = False
        if vars(owner).get(name) is wrapper:
            if own is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
