"""The reasons for running eagerly that a region treats in a way of their own."""

from ..engines.diagnosis import EngineFailure, is_out_of_memory
from ..graph.nodes import Ineligible, Unsettled

WRITES_STATE = "its forward changes attributes or globals"
NOT_FINITE = "eager's own result holds NaN or infinity, so no graph can be verified"


class WritesState(Unsettled):
    """The recorded call changed what its region's other recordings rest on."""


class Settling(WritesState):
    """A later recording can hold the values that this call stored."""


class NotFinite(Unsettled):
    """It says nothing about the next call whose inputs are sound."""


class Inexact(Ineligible):
    """A graph's result is further from eager's than rounding explains."""


class ModeDeclined(Ineligible):
    """A mode does not work or gain on the engine that was about to run."""

    def __init__(self, mode: str, reason: Ineligible) -> None:
        super().__init__(str(reason))
        self.mode = mode


def as_refusal(error: Exception) -> Ineligible:
    """A reason without the traceback, whose frames would keep a step's tensors alive."""
    if isinstance(error, Ineligible):
        error.__context__ = None
        return error.with_traceback(None)
    if isinstance(error, EngineFailure):
        return Unsettled(f"an engine stopped ({error})")
    if is_out_of_memory(error):
        return Unsettled("its graph ran out of memory")
    return Ineligible(f"its graph failed ({type(error).__name__}: {error})")
