"""Builds Python functions from text that holds only names. Every value is passed as an object, so none is ever code."""

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

_LONGEST_CACHED = 4000  # characters


class Source:
    """The body of one function."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[int, str] = {}
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        """The name under which the function sees this object."""
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def function(self, parameters: Sequence[str]) -> Callable[..., Any]:
        text = "\n ".join([f"def generated({', '.join(parameters)}):", *self.lines])
        exec((_compile_once if len(text) < _LONGEST_CACHED else _compile)(text), self._constants)
        function: Callable[..., Any] = self._constants.pop("generated")  # or it would be in a cycle with its globals
        return function


def _compile(text: str) -> CodeType:
    return compile(text, "<onediff>", "exec")


_compile_once = functools.lru_cache(maxsize=512)(_compile)
