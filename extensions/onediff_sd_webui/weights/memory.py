"""The one owner of all the memory that a compiled model holds beside its own weights."""

import collections
import threading
import weakref

from torch import nn

from .derived import DerivedWeights
from .filters import Filters
from .merged import MergedWeights
from .prompts import PromptValues


class Memory:
    def __init__(self, model: nn.Module | None = None) -> None:
        self.model = weakref.ref(model) if model is not None else lambda: None
        self.prompts = PromptValues()
        self.derived = DerivedWeights()
        self.filters = Filters()
        self.merged: dict[str, MergedWeights] = collections.defaultdict(MergedWeights)  # by region
        self.between_steps = threading.local()  # what the modes keep

    @property
    def merged_bytes(self) -> int:
        return sum(each.bytes_held for each in list(self.merged.values()))

    def end_sampling(self) -> None:
        self.between_steps = threading.local()

    def free(self) -> None:
        with self.derived.lock:
            self.derived.release()
            self.prompts.release()
            self.merged.clear()
        self.end_sampling()
        self.filters.restore()
