"""Sees which Python code runs during a recording.

A graph replays torch calls and nothing else. So code that may keep state of its own ends the recording, even if it
did nothing this time, and its layer is a hole from then on. The globals of the code that remains become guards.
"""

import contextlib
import enum
import random
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ..graph.nodes import PROMPT
from .guards import Guards
from .host import Host, Trust, is_library, package_of
from .low_rank import Collector, is_lora_forward
from .record import LISTENER_CODE, Recorder

# What these call (a lazily imported module, a log handler) is no part of the model.
_ASIDES = ("importlib._bootstrap", "_frozen_importlib", "logging", "warnings", "_py_warnings")
_MODULE_CALL = nn.Module._call_impl.__code__
_COLLECTIVES = ("all_to_all", "barrier", "broadcast", "gather", "recv", "reduce", "scatter", "send")


class _Action(enum.Enum):
    NOTHING = enum.auto()
    LOOK_AWAY = enum.auto()
    PAUSE = enum.auto()
    ATTENTION = enum.auto()
    LORA = enum.auto()
    FOREIGN = enum.auto()


class Observer:
    def __init__(self, host: Host, guards: Guards, recorder: Recorder, loras: Collector, names_prompts: bool) -> None:
        self._parameters = {**host.parameters, PROMPT: host.prompt_parameters if names_prompts else ()}
        self._loras = loras
        self._plain_call: tuple[Any, tuple[Any, ...]] | None = None
        self._host = host
        self._guards = guards
        self._recorder = recorder
        self._actions: dict[int, tuple[CodeType, _Action]] = {
            id(code): (code, _Action.LOOK_AWAY) for code in LISTENER_CODE
        }
        self._unseen_until: FrameType | None = None
        self._attention_frame: FrameType | None = None
        self._chained: Any = None
        self._outermost: FrameType | None = None
        self.is_mendable = False  # the recording was refused only for code that will lie in holes next time

    @contextlib.contextmanager
    def observing(self, caller: FrameType) -> Iterator[None]:
        self._outermost = caller
        previous: Any = sys.getprofile()
        self._chained = previous if callable(previous) else None
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            self._outermost = None
            if sys.getprofile() != self._on_event:
                self._recorder.refuse("a profiler took over while it was being recorded")
            sys.setprofile(self._chained)
            if self._chained is None and hasattr(previous, "enable"):  # cProfile, which cannot be called
                previous.enable()

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        sys.setprofile(self._chained)
        try:
            yield
        finally:
            sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._chained is not None:
            self._chained(frame, event, arg)
        if self._unseen_until is not None:
            if event == "return" and frame is self._unseen_until:
                self._unseen_until = None
                self._recorder.paused = False
                call, self._plain_call = self._plain_call, None
                if call is not None and not self._recorder.refusal:
                    self._recorder.note(*call, {}, arg)
        elif event == "call":
            known = self._actions.get(id(frame.f_code))
            if known is None or known[1] is not _Action.NOTHING:
                self._on_call(frame, known and known[1])
        elif event == "c_call":
            origin = getattr(arg, "__module__", None)
            if isinstance(getattr(arg, "__self__", None), (random.Random, torch.Generator)):
                self._recorder.refuse(f"it draws random numbers, or seeds them ({arg.__name__})")
            elif origin == "time":
                self._recorder.refuse("it reads the clock")
            elif origin is not None and not is_library(origin):
                self._recorder.catch_up()
        elif event == "return" and frame is self._attention_frame:
            self._attention_frame = None
            self._recorder.end_attention(arg)

    def _on_call(self, frame: FrameType, action: _Action | None) -> None:
        if action is not _Action.LOOK_AWAY:
            self._recorder.paused = True
            try:
                if action is None:
                    action = self._judge(frame.f_code, frame.f_globals)
                    self._actions[id(frame.f_code)] = (frame.f_code, action)
                    self._note_roles(frame)
                if action is _Action.FOREIGN:
                    self._blame(frame)
                    action = _Action.LOOK_AWAY
                elif action is _Action.ATTENTION and self._attention_frame is None:
                    self._attention_frame = frame
                    self._recorder.begin_attention(self._host.attention_span(frame))
                elif action is _Action.LORA:
                    self._plain_call = self._loras.plain_call(frame)
                    action = _Action.PAUSE if self._plain_call else action
            except Exception as error:  # it would surface inside the model's own code
                self._recorder.refuse(f"its code could not be inspected ({type(error).__name__}: {error})")
            self._recorder.paused = action is _Action.PAUSE
        if action in (_Action.LOOK_AWAY, _Action.PAUSE):
            self._unseen_until = frame

    def _blame(self, frame: FrameType) -> None:
        """The innermost layer that is running becomes a hole."""
        cause = f"other code runs in it ({self._host.describe(frame.f_code, frame.f_globals)})"
        caller = frame.f_back
        while caller is not None and caller.f_code is not _MODULE_CALL and caller is not self._outermost:
            caller = caller.f_back
        is_in_a_layer = caller is not None and caller is not self._outermost
        if not (caller and is_in_a_layer and self._guards.blame(caller.f_locals["self"], cause)):
            self.is_mendable = False
        elif not self._recorder.refusal:
            self.is_mendable = True
        self._recorder.refuse(cause)

    def _note_roles(self, frame: FrameType) -> None:
        """A wrapper may hide the parameters' names, so the code that it calls is asked too."""
        for role, names in self._parameters.items():
            for name in filter(frame.f_code.co_varnames.__contains__, names):
                self._recorder.give_role(role, frame.f_locals.get(name))

    def _judge(self, code: CodeType, namespace: dict[str, Any]) -> _Action:
        name = str(namespace.get("__name__"))
        if name.startswith(_ASIDES) and package_of(name) in sys.stdlib_module_names:
            return _Action.PAUSE
        if name.startswith("torch.distributed") and any(word in code.co_name for word in _COLLECTIVES):
            self._recorder.refuse(f"it communicates with other processes ({code.co_name})")
        trust = self._guards.trust(code, namespace)
        if trust is Trust.FOREIGN:
            return _Action.FOREIGN
        if trust is not Trust.LIBRARY:
            self._guards.watch_globals(code, namespace, trust)
        if is_lora_forward(code, namespace):
            return _Action.LORA
        return _Action.ATTENTION if self._host.is_attention(code) else _Action.NOTHING
