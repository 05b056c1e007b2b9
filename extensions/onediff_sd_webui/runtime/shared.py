"""What the regions of one model have in common."""

from __future__ import annotations

from ..graph.nodes import Ineligible
from .derived import DerivedWeights
from .guards import Patched
from .host import Host
from .programs import Programs
from .reporting import notify


class Shared:
    def __init__(self, host: Host, programs: Programs) -> None:
        self.host = host
        self.programs = programs
        self.derived = DerivedWeights()
        self._told: dict[str, str] = {}

    @property
    def told(self) -> list[str]:
        return list(self._told.values())

    def tell(self, cause: str, message: str) -> None:
        """One patch usually touches many blocks on every step, so each cause is told once."""
        if cause not in self._told:
            self._told[cause] = message
            notify(message)

    def tell_eager(self, name: str, reason: Ineligible) -> None:
        part = f"{name}.{reason.path}" if isinstance(reason, Patched) and reason.path else name
        self.tell(str(reason), f"{part} runs eagerly because {reason}")

    def tell_again(self) -> None:
        self._told.clear()
