"""How `auto` runs a model, as one comparison with the host's own step has decided it, and where that is kept."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..cache import machine
from ..cache.about import About
from ..cache.measurements import Measurements
from ..cache.store import make_key
from ..capture.host import Host
from ..engines import toolchain
from ..engines.registry import AUTO, EAGER, REPLAY
from ..graph.ambient import autocast_state

SIZES_ALIKE = 2  # a verdict holds for this many times the pixels, or this many times fewer


class Lineup(NamedTuple):
    """What `auto` may use."""

    engine: str = AUTO  # AUTO is the usual one, and EAGER steps aside
    channels_last: bool = True
    captures: bool = True


USUAL, ASIDE = Lineup(), Lineup(EAGER, channels_last=False, captures=False)


class Verdict(NamedTuple):
    lineup: Lineup = USUAL
    speedup: float | None = None  # of a whole step, if that was timed and the result was clear
    early: tuple[str, ...] = ()  # the regions that ran before the block that decided, and so keep the usual lineup


def key_for(model: nn.Module, host: Host, latents: Tensor, *circumstances: object) -> str:
    """The same for every checkpoint of one family, with any LoRA, that is loaded in one way."""
    with torch._C.DisableTorchFunctionSubclass():
        weights = [each for name, each in model.named_parameters() if each.dim() > 1 and "lora_" not in name]
        layout = type(model).__name__, [tuple(each.shape) for each in weights]
        formats = sorted({f"{type(each).__name__} {each.dtype}" for each in weights})
    is_fetched = any(each.moves_weights for each in filter(None, map(host.vouch_for, model.modules())))
    loading = formats, is_fetched, host.offloads_weights(), latents.dtype, autocast_state()
    here = type(host).__name__, machine.identity(latents.device), toolchain.identity()
    if latents.is_cpu and toolchain.private_install_in_use():  # an earlier verdict was made without `native`
        circumstances += ("private compiler",)
    return make_key("verdict", *map(str, (layout, loading, here, circumstances)))


class Verdicts:
    """Those under one key, for all sizes. The oldest that suits a size holds, so a later one changes no seed."""

    def __init__(self, measurements: Measurements, key: str, about: About) -> None:
        self._measurements, self._key, self._about = measurements, key, about

    def find(self, size: int) -> Verdict | None:
        alike = (each for known, each in self._all().items() if known / SIZES_ALIKE <= size <= known * SIZES_ALIKE)
        return next(alike, None)

    def keep(self, size: int, verdict: Verdict) -> None:
        known = {**self._all(), size: verdict}
        self._measurements.keep(self._key, self._about, {str(each): known[each] for each in known})

    def _all(self) -> dict[int, Verdict]:
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            found = {
                int(size): Verdict(Lineup(*lineup), speedup and float(speedup), tuple(early))
                for size, (lineup, speedup, early) in self._measurements.stored(self._key).items()
            }
            if all(each.lineup.engine in (AUTO, REPLAY, EAGER) for each in found.values()):
                return found
        return {}
