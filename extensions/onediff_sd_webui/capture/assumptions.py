"""What one recording took for granted, beyond its kind of call. Few take anything, so only those are checked."""

import threading
from dataclasses import dataclass, field

from torch import Tensor

from .footprints import lies_apart


@dataclass
class Assumptions:
    """Tensors are named by their slots: an input by its own, and a weight by the complement of its own."""

    requires_grad: dict[int, bool] = field(default_factory=dict)
    written: list[int] = field(default_factory=list)  # inputs, which share no memory with the others or with `weights`
    weights: list[int] = field(default_factory=list)  # the plain slots of those that the writing graph reads
    thread: int | None = None  # if the code asked which one it runs on

    def __bool__(self) -> bool:
        return bool(self.requires_grad or self.written or self.thread)

    def hold(self, inputs: list[Tensor], reachable: list[Tensor]) -> bool:
        for slot, flag in self.requires_grad.items():
            if (inputs[slot] if slot >= 0 else reachable[~slot]).requires_grad is not flag:
                return False
        if self.written:
            everything = [*inputs, *map(reachable.__getitem__, self.weights)]
            for slot in self.written:
                if not lies_apart(inputs[slot], everything):
                    return False
        return self.thread is None or self.thread == threading.get_ident()

    def include(self, branch: "Assumptions") -> None:
        self.requires_grad.update(branch.requires_grad)
        self.thread = self.thread or branch.thread
