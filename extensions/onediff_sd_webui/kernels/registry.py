"""Each kernel of ours is declared once. Its sources, trial, fallback, counts and test cases all follow from that."""

import functools
import hashlib
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import fx

from ..capture.canonical import tensors_in
from ..graph.ops import OPS, Kind, Op
from .fields import Struct, structs_of_entries
from .plans import planned
from .samples import Sampler
from .tracing import current_trace

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
Pattern = Callable[[Any], tuple[Any, ...] | None]  # a kernel's arguments, if it can stand for this node


class Unsuited(Exception):
    """The kernel cannot take these arguments, so its reference answers."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuited


class Code:
    """A kernel in one language, each of which is a subclass: its source, and the function that launches it."""

    launches: ClassVar[type]  # of that function's first argument
    folder: ClassVar[Path]

    def __init__(
        self, source: str | Path, launch: Callable[..., Any], dtypes: Collection[torch.dtype] = DTYPES.values()
    ) -> None:
        self.source, self.launch, self.dtypes = self.folder / source, launch, dtypes

    @functools.cached_property
    def text(self) -> str:
        return self.source.read_text(encoding="utf-8")

    @functools.cached_property
    def structs(self) -> dict[str, Struct]:
        included = re.findall(r'^#include "(.+)"', self.text, re.MULTILINE)
        shared = ((self.folder / name).read_text(encoding="utf-8") for name in included)
        return structs_of_entries("\n".join([*shared, self.text]))


class Loaded(NamedTuple):
    language: type[Code]
    module: Any
    left_out: Collection[str] = ()  # those that failed their trial


LOADED: dict[tuple[torch.device, torch.dtype], Loaded] = {}


class Kernel(Op):
    """One op for every device. It runs the code that is loaded for its first tensor, or else its reference.

    A dtype as its first argument counts instead of that tensor's.
    """

    def __init__(
        self,
        reference: Callable[..., Any],
        kind: Kind,
        samples: Callable[[Sampler], list[tuple[Any, ...]]],
        codes: Collection[Code],
        is_exact: bool,
        tolerance: float,
    ) -> None:
        super().__init__(reference.__name__, self._run, kind, allocates=True)
        self.reference, self.samples, self.is_exact, self.tolerance = reference, samples, is_exact, tolerance
        self.codes = {type(each): each for each in codes}
        self.patterns: list[tuple[tuple[str, ...], Pattern]] = []

    def stands_for(self, *ops: str) -> Callable[[Pattern], Pattern]:
        """Adds a pattern, which is asked about each call of these ops."""

        def add(pattern: Pattern) -> Pattern:
            self.patterns.append((ops, pattern))
            return pattern

        return add

    def has_code_for(self, language: type[Code], dtype: torch.dtype) -> bool:
        return language in self.codes and dtype in self.codes[language].dtypes

    def suits(self, language: type[Code], node: fx.Node) -> bool:
        return self.has_code_for(language, node.meta["spec"].dtype)

    def is_loaded(self, device: torch.device, dtype: torch.dtype) -> bool:
        loaded = LOADED.get((device, dtype))
        return loaded is not None and self.name not in loaded.left_out and self.has_code_for(loaded.language, dtype)

    def on_its_code(self, *arguments: Any) -> Any:
        """Raises Unsuited, where a call of the op would fall back."""
        first = next(tensors_in(arguments))
        dtype = arguments[0] if isinstance(arguments[0], torch.dtype) else first.dtype
        loaded = LOADED.get(key := (first.device, dtype))
        if trace := current_trace():
            trace.depends_on(functools.partial(LOADED.get, key), loaded)
        if loaded is None or not self.is_loaded(*key):
            raise Unsuited
        code = self.codes[loaded.language]
        return code.launch(code.launches(loaded.module, code, *key), *arguments)

    def _run(self, *arguments: Any) -> Any:
        try:
            return self.on_its_code(*arguments)
        except Unsuited:
            return self.reference(*arguments)


KERNELS: dict[str, Kernel] = {}


def kernel(
    samples: Callable[[Sampler], list[tuple[Any, ...]]],
    *codes: Code,
    kind: Kind = Kind.COMPUTE,
    is_exact: bool = False,
    tolerance: float = 0,
) -> Callable[[Callable[..., Any]], Kernel]:
    """Declares a kernel by its reference on torch, whose result is no view of an argument.

    `samples` gives the arguments that it is tried on, of which the first are timed on a GPU.
    `is_exact`: it must give the bits that its reference does. `tolerance`: an error beyond that of its dtype.
    """

    def declare(reference: Callable[..., Any]) -> Kernel:
        declared = Kernel(reference, kind, samples, codes, is_exact, tolerance)
        KERNELS[declared.name] = OPS[declared.name] = declared
        planned(declared)
        return declared

    return declare


def codes_in(language: type[Code]) -> list[Code]:
    """One for each source file, in the order of their declarations."""
    codes = (each.codes[language] for each in KERNELS.values() if language in each.codes)
    return list({each.source: each for each in codes}.values())


def size_checks(language: type[Code]) -> list[str]:
    return [struct.size_check for code in codes_in(language) for struct in code.structs.values()]


def trials_in(language: type[Code]) -> list[str]:
    """Each is a kernel's name and a dtype's."""
    pairs = ((each, name, dtype) for name, dtype in DTYPES.items() for each in KERNELS.values())
    return [f"{each.name} {name}" for each, name, dtype in pairs if each.has_code_for(language, dtype)]


def declaring_modules() -> list[str]:
    """What a worker must import to know the same kernels."""
    return list(dict.fromkeys(each.reference.__module__ for each in KERNELS.values()))


def identity() -> str:
    """It changes when a mode declares more."""
    return _digest_of(tuple(KERNELS.values()))


@functools.lru_cache(maxsize=1)
def _digest_of(kernels: tuple[Kernel, ...]) -> str:
    texts = (each.name + code.text for each in kernels for code in each.codes.values())
    return hashlib.sha256("".join(texts).encode()).hexdigest()
