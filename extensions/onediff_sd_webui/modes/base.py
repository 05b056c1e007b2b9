"""What the runtime and the hosts ask of a mode. It imports no torch, so the command line can list the modes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor, fx

    from ..cache.measurements import Measurements
    from ..capture.host import Host, Sampling

OFF = "off"
Level = str | bool


class Step(NamedTuple):
    """One call of a model whose graph a mode has split."""

    inputs: Sequence[Tensor]
    source: Hashable  # the graph and the state of its weights
    sampling: Sampling
    state: dict[str, Any]  # the mode's own, for this thread and job
    tell: Callable[[str], None]
    run_full: Callable[[], list[Tensor]]
    run_shortcut: Callable[[Sequence[Tensor]], list[Tensor]]  # given what stands for the full graph's further results


class Split(NamedTuple):
    full: fx.Graph  # yields further results after the recording's
    shortcut: fx.Graph  # takes those after the recording's inputs
    shortcut_weights: list[int]  # positions among the recording's weights
    answer: Callable[[Step], list[Tensor]]


class ModelCall(NamedTuple):
    """One call of a model whose blocks are regions of their own, or may turn out to be."""

    arguments: dict[str, Any]  # by their parameters' names
    is_transformer: bool
    is_watched: bool  # by other code, which must not be shown stand-ins
    source: Callable[[], Hashable]  # changes with its weights, and with anything else that it computes
    host: Host
    state: dict[str, Any]  # as in a Step
    tell: Callable[[str], None]


class Director(Protocol):
    """Decides which blocks run in one such call."""

    has_skipped: bool

    def call_region(self, name: str, is_block: bool, run: Callable[[], Any], given: Any) -> Any:
        """The result of a block, or of the whole model. `given` holds its arguments."""

    def finish(self, result: Any) -> Any:
        """What the model's caller gets. With None, the model is called again, undirected."""


class Plan(NamedTuple):
    """A mode counts as used only in a call that ran its pass or its shortcut."""

    rewrite: Callable[[fx.Graph], None] | None = None
    tolerance: float = 0.0  # the relative error that its pass may cause
    split: Split | None = None
    # For a pass that depends on values: gives the real plan for a graph, from its inputs and weights in this call.
    fit: Callable[[fx.Graph, Sequence[Tensor]], Plan] | None = None
    identity: str = ""  # all that such a pass depends on, beside the graph
    may_overflow: bool = False  # then a result that is not finite raises Outgrown
    ops: Collection[str] = ()  # if its pass may find nothing to do: the names of those that show it did something
    check: Callable[[str], None] | None = None  # given an engine's name, raises Ineligible if it must stay off there


class Outgrown(Exception):
    """A plan does not suit this call's values. The call is recorded anew, and the next plan is fitted to it."""


class Mode:
    title: str  # on its control and its axis
    noun: str  # in notices
    infotext_key: str
    levels: Sequence[Level] = (False, True)  # the first is off
    spans_steps = False  # whether only a whole image shows what it does

    def __init__(self, name: str) -> None:
        self.name = name  # that of its option, its API key and its flag

    @property
    def is_switch(self) -> bool:
        return isinstance(self.levels[0], bool)

    def check(self, level: object) -> None:
        """Raises ValueError, naming the field."""
        if not isinstance(level, type(self.levels[0])) or level not in self.levels:
            valid = "true or false" if self.is_switch else f"one of {', '.join(map(str, self.levels))}"
            raise ValueError(f"{self.name} must be {valid}, not {level!r}")

    def plan(self, graph: fx.Graph, level: Level, is_block: bool, measurements: Measurements) -> Plan | None:
        """Leaves the graph as it is. Raises Ineligible with the reason that it stays off; None needs no notice."""
        raise NotImplementedError

    def director(self, level: Level, call: ModelCall) -> Director | None:
        """Only a mode that spans steps is asked."""
        return None
