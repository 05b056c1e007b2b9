"""What earlier recordings of one kind of call have shown on this machine, so that the next needs no arithmetic.

A memo never chooses a graph. Graphs are found by what the model computes; a memo says only whether one was verified.
"""

import contextlib
import copy
import json
from typing import Any

from ..capture.deferral import Layouts, are_layouts
from ..graph.numbers import Numbers

_MOST_ITEMS = 4096  # of each kind; the oldest go


class Memo:
    def __init__(self, body: str | None) -> None:
        self.layouts: Layouts = {}
        self.numbers: Numbers = {}
        self.verified: dict[str, str] = {}  # by an entry's key, the digest of the body that gave eager's result
        with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):
            layouts, numbers, verified = json.loads(body or "")
            if are_layouts(layouts) and all(type(each) is list for each in numbers.values()):
                self.layouts, self.numbers, self.verified = layouts, numbers, dict(verified)
        self._saved_body, self._saved_tables = body, self._copy_of_tables()

    def body_if_changed(self) -> str | None:
        """Each recording asks, and most add nothing, so the tables are compared before they are serialised."""
        if self._tables() == self._saved_tables:
            return None
        self._saved_tables = self._copy_of_tables()
        latest = [dict(list(each.items())[-_MOST_ITEMS:]) for each in self._saved_tables]
        before, self._saved_body = self._saved_body, json.dumps(latest, separators=(",", ":"))
        return None if self._saved_body == before else self._saved_body

    def _tables(self) -> list[dict[str, Any]]:
        return [self.layouts, self.numbers, self.verified]

    def _copy_of_tables(self) -> list[dict[str, Any]]:
        """A value is copied but its parts are not: nothing edits those, and identical objects compare fastest."""
        return [{key: copy.copy(value) for key, value in table.items()} for table in self._tables()]
