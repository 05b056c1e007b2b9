"""A compiled function, or a module's bound `forward`."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ..capture.collectives import has_ranks
from ..capture.forwards import is_own_forward
from ..capture.patches import Patched, PatchFinder
from ..graph.nodes import Ineligible
from .job import Job
from .model import CompiledModel
from .referee import appoint_referee
from .region import Region


class CompiledFunction(Region):
    """It owns no module. Where it is divided, it lends regions to the modules that it reaches, for each call."""

    __slots__ = ("_borrowers",)

    def __init__(self, function: Callable[..., Any], job: Job) -> None:
        owner = getattr(function, "__self__", None)
        module = owner if isinstance(owner, nn.Module) and is_own_forward(owner, function) else None
        name = getattr(function, "__qualname__", type(function).__name__)
        super().__init__(name, module, function, PatchFinder(job.host), lambda _: None)
        self.job = job
        self._borrowers: list[CompiledModel] | None = None
        if isinstance(owner, nn.Module):
            job.memory.derived.fit_to(list(owner.parameters()))
        if module is not None:
            appoint_referee(job, name, module, (), weakref.WeakSet([self]).copy)

    def forget(self) -> None:
        super().forget()
        self._borrowers = None

    def _run_own_code(self, job: Job, reason: Ineligible, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Among several ranks, a forward often reads the state of their communication.
        if not (isinstance(reason, Patched) or has_ranks()):
            return self.__wrapped__(*args, **kwargs)
        if self._borrowers is None:
            self._borrowers = [
                CompiledModel.on_loan(each, job, whole=each is not self.module) for each in self._outermost()
            ]
        try:
            for model in self._borrowers:
                model.borrow()
            return self.__wrapped__(*args, **kwargs)
        finally:
            for model in self._borrowers or ():
                model.give_back()

    def _outermost(self) -> list[nn.Module]:
        if self.module is not None or self.router.guards is None:
            return [self.module] if self.module is not None else []
        reached = [module for _, module in self.router.guards.snapshot.modules]
        inner = {child for module in reached for child in module.children()}
        return [module for module in reached if module not in inner]
