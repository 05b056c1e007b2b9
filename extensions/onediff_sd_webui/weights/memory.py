"""The one owner of all the memory that a compiled model holds beside its own weights."""

import collections
import threading
import weakref

from torch import nn

from ..capture.host import Host
from ..capture.low_rank import has_room_for_copies
from ..capture.vouched import Way
from .channels_last import ChannelsLastWeights
from .derived import DerivedWeights
from .merged import MergedWeights
from .prompts import PromptValues


class Memory:
    """Freeing it never changes a result."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self.model = weakref.ref(model) if model is not None else lambda: None
        self.prompts = PromptValues()
        self.derived = DerivedWeights()
        self.channels_last = ChannelsLastWeights()
        self.merged: dict[str, MergedWeights] = collections.defaultdict(MergedWeights)  # by region
        self.between_steps = threading.local()  # what the modes keep

    @property
    def merged_bytes(self) -> int:
        return sum(each.bytes_held for each in list(self.merged.values()))

    def has_room_to_merge(self, modules: list[nn.Module], host: Host) -> bool:
        """The LoRAs in these modules. A block's copies must leave room for those of all the others."""
        modules = modules if (model := self.model()) is None else list(model.modules())
        wrapped = (each for each in modules if each._modules and "forward" in vars(each) and each is not model)
        is_offloaded = any(vouched.way is Way.AROUND for vouched in filter(None, map(host.vouch_for, wrapped)))
        return not is_offloaded and has_room_for_copies(modules, self.merged_bytes)

    def end_sampling(self) -> None:
        self.between_steps = threading.local()

    def free(self) -> None:
        with self.derived.lock:
            self.derived.release()
            self.prompts.release()
            self.merged.clear()
        self.end_sampling()
        self.channels_last.restore()
