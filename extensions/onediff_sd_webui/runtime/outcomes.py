"""What a region knows of each kind of call: the route that answers it, or why none does."""

import itertools
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ..capture.structure import Outline
from ..graph.nodes import Ineligible
from .job import Job
from .routes import Route

MAX_KINDS_OF_CALL = 64
MAX_NEVER_REUSED = 8  # of those that differ only in plain arguments, and were costly to record
MAX_BRANCHES = 64  # beyond it a route starts afresh, as after many lengths of prompt
Outcome = Route | Ineligible


class Signature(NamedTuple):
    """A kind of call."""

    circumstances: Hashable
    arguments: Outline


@dataclass
class _Known:
    outcome: Outcome
    used_at: int
    is_never_reused: bool


class Outcomes:
    """By signature. The least recently used one goes when there are too many."""

    def __init__(self) -> None:
        self._known: dict[Signature, _Known] = {}
        self._keys_before_change: dict[Signature, list[str]] = {}
        self._clock = itertools.count()

    @property
    def routes(self) -> list[Route]:
        """Safe to read from another thread in the middle of a call."""
        return [each.outcome for each in list(self._known.values()) if isinstance(each.outcome, Route)]

    def find(self, job: Job, signature: Signature) -> Outcome | None:
        if (known := self._known.get(signature)) is None:
            return None
        if type(route := known.outcome) is Route and _is_outdated(job, route):
            del self._known[signature]
            return None
        known.used_at, known.is_never_reused = next(self._clock), False
        return known.outcome

    def add(self, signature: Signature, outcome: Outcome, *, was_costly: bool = False) -> bool:
        """Returns whether a change to the model has given a known kind of call another graph."""
        self._known[signature] = _Known(outcome, next(self._clock), was_costly)
        if len(self._known) > MAX_KINDS_OF_CALL:
            del self._known[min(self._known, key=lambda each: self._known[each].used_at)]
        return isinstance(outcome, Route) and self._keys_before_change.pop(signature, _keys(outcome)) != _keys(outcome)

    def never_reused_like(self, signature: Signature) -> list[Outcome]:
        alike = (known for each, known in self._known.items() if each.circumstances == signature.circumstances)
        return [known.outcome for known in alike if known.is_never_reused]

    def forgive(self) -> None:
        for known in self._known.values():
            known.is_never_reused = False

    def drop(self, signature: Signature) -> None:
        self._known.pop(signature, None)

    def drop_graphs(self, keys: Collection[str]) -> None:
        for signature, known in list(self._known.items()):
            if isinstance(known.outcome, Route) and any(key in keys for key in _keys(known.outcome)):
                del self._known[signature]

    def drop_all(self) -> None:
        routes = {each: known.outcome for each, known in self._known.items() if isinstance(known.outcome, Route)}
        self._keys_before_change, self._known = {each: _keys(route) for each, route in routes.items()}, {}


def _is_outdated(job: Job, route: Route) -> bool:
    for executable in route.executables:
        if executable.is_outdated(job):
            return True
    return route.branch_count > MAX_BRANCHES


def _keys(route: Route) -> list[str]:
    return [each.key for each in route.executables]
