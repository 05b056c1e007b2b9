"""Keeps what a transformer's graphs compute from a prompt alone: its embedded text, and its position tables."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .digests import digest_of, state_of
from .equality import are_equal

_KEPT_FOR_EACH_PIECE = 2  # cond and uncond may take turns


class _Kept(NamedTuple):
    source: Any  # the computation, and all that shows a change of its weights without reading them
    prompts: list[Tensor]  # copies
    digest: list[Tensor]  # of the weights; none where the host vouches for them
    values: list[Tensor]
    bytes: int


class PromptValues:
    def __init__(self) -> None:
        self._kept: dict[str, list[_Kept]] = {}  # by piece, the latest last

    @property
    def bytes_held(self) -> int:
        return sum(each.bytes for kept in list(self._kept.values()) for each in kept)

    def fetch(
        self,
        piece: str,
        compute: Callable[[Sequence[Tensor], Sequence[Tensor]], list[Tensor]],
        sources: tuple[list[Tensor], list[Tensor]],  # the prompts and the weights
        version: Hashable,
        size: int,
        budget: float,
    ) -> list[Tensor] | None:
        """None if they do not fit."""
        (prompts, weights), kept = sources, self._kept.get(piece, [])
        others = kept[1 - _KEPT_FOR_EACH_PIECE :]
        if not kept and self.bytes_held + _KEPT_FOR_EACH_PIECE * size > budget:
            return None
        source = compute, version, [(id(each), state_of(each)) for each in weights]
        digest = [digest_of(weights)] if weights and version is None else []
        alike = [each for each in kept if each.source == source]
        pairs = [list(zip([*each.prompts, *each.digest], [*prompts, *digest], strict=True)) for each in alike]
        found = next((each for each, is_equal in zip(alike, are_equal(pairs), strict=True) if is_equal), None)
        if found is not None:
            self._kept[piece] = [*(each for each in kept if each is not found), found]
            return found.values
        self._kept[piece] = others
        if self.bytes_held + size > budget:
            return None
        copies = [each.clone() for each in prompts]  # a value may be a view of one
        others.append(_Kept(source, copies, digest, compute(copies, weights), size))
        return others[-1].values

    def release(self) -> None:
        self._kept = {}
