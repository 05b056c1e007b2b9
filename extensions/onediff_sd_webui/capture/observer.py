"""Sees which Python code runs during a recording.

A graph replays torch calls and nothing else. So code that may keep state of its own ends the recording before its
first line, even if it would do nothing this time. The globals of the code that remains become guards.
"""

import contextlib
import enum
import random
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ..graph.nodes import PROMPT, Unsettled
from . import collectives
from .guards import Guards
from .host import Host, Trust, is_library, package_of
from .low_rank import LoraCollector
from .patches import FOREIGN_CODE, UNDER_TORCH_COMPILE
from .record import LISTENER_CODE, Recorder

# What these call (a lazily imported module, a log handler) is no part of the model.
_ASIDES = ("importlib._bootstrap", "_frozen_importlib", "logging", "warnings", "_py_warnings")
_COMMUNICATES = "it communicates with other processes ({})"


class _Action(enum.Enum):
    NOTHING = enum.auto()
    LOOK_AWAY = enum.auto()
    PAUSE = enum.auto()
    ATTENTION = enum.auto()
    DYNAMO = enum.auto()
    LAYER_FUNCTION = enum.auto()
    COLLECTIVE = enum.auto()


class Observer:
    """A profiler for one recording. `on_foreign` gets the cause, and the frame of code that must not be recorded."""

    def __init__(
        self,
        host: Host,
        guards: Guards,
        recorder: Recorder,
        loras: LoraCollector,
        names_prompts: bool,
        on_foreign: Callable[[str, FrameType], None],
    ) -> None:
        self._parameters = {**host.parameters, PROMPT: host.prompt_parameters if names_prompts else ()}
        self._host, self._guards, self._recorder, self._on_foreign = host, guards, recorder, on_foreign
        self._loras = loras
        # Given a frame of `Host.layer_functions`. If it returns a callback, that alone hears of the call's end.
        self.on_layer_function: Callable[[FrameType], Callable[[Any], None] | None] = lambda frame: None
        self._on_return: Callable[[Any], None] | None = None
        self._actions: dict[int, tuple[CodeType, _Action]] = {
            id(code): (code, _Action.LOOK_AWAY) for code in LISTENER_CODE
        }
        self._unseen_until: FrameType | None = None
        self._attention_frame: FrameType | None = None
        self._previous: Any = sys.getprofile()
        self._chained: Any = self._previous if callable(self._previous) else None
        self._is_on = False

    def start(self) -> None:
        self._is_on = True
        sys.setprofile(self._on_event)

    def stop(self) -> None:
        if not self._is_on:
            return
        was_replaced = sys.getprofile() != self._on_event
        sys.setprofile(self._chained)
        if self._chained is None and hasattr(self._previous, "enable"):  # cProfile, which cannot be called
            self._previous.enable()
        self._is_on, self._unseen_until, self._attention_frame = False, None, None
        if was_replaced:
            self._recorder.note_refusal(Unsettled("a profiler took over while it was being recorded"))

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        is_looking = sys.getprofile() == self._on_event
        if is_looking:
            sys.setprofile(self._chained)
        try:
            yield
        finally:
            if is_looking and self._is_on:
                sys.setprofile(self._on_event)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._chained is not None:
            self._chained(frame, event, arg)
        if self._unseen_until is not None:
            if event == "return" and frame is self._unseen_until:
                self._unseen_until = None
                self._recorder.paused = False
                if on_return := self._on_return:
                    self._on_return = None
                    on_return(arg)
        elif event == "call":
            known = self._actions.get(id(frame.f_code))
            if known is None or known[1] is not _Action.NOTHING:
                self._on_call(frame, known and known[1])
        elif event == "c_call":
            origin = getattr(arg, "__module__", None)
            if isinstance(getattr(arg, "__self__", None), (random.Random, torch.Generator)):
                self._recorder.refuse(f"it draws random numbers, or seeds them ({arg.__name__})")
            elif arg is threading.get_ident:
                self._recorder.assumptions.thread = threading.get_ident()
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
                    action = self._judge(frame)
                    self._actions[id(frame.f_code)] = (frame.f_code, action)
                    self._note_roles(frame)
                if action is _Action.DYNAMO and type(frame.f_locals.get("self")).__name__ != "DisableContext":
                    self._on_foreign(UNDER_TORCH_COMPILE, frame)
                elif action is _Action.ATTENTION and self._attention_frame is None:
                    self._attention_frame = frame
                    self._recorder.begin_attention(self._host.attention_span(frame))
                elif action is _Action.COLLECTIVE and not self._recorder.expect_collective():
                    self._on_foreign(_COMMUNICATES.format(frame.f_code.co_name), frame)
                elif action is _Action.LAYER_FUNCTION:
                    self._on_return = self.on_layer_function(frame)
                    if self._on_return is None:  # a node calls the function, so what that reads needs no guard
                        self._guards.watch_code(frame.f_code, frame.f_globals, Trust.HOST)
            except Exception as error:  # it would surface inside the model's own code
                self._recorder.refuse(f"its code could not be inspected ({type(error).__name__}: {error})")
            self._recorder.paused = action is _Action.PAUSE
        if action in (_Action.LOOK_AWAY, _Action.PAUSE) or self._on_return:
            self._unseen_until = frame

    def _note_roles(self, frame: FrameType) -> None:
        """A wrapper may hide the parameters' names, so the code that it calls is asked too."""
        for role, names in self._parameters.items():
            for name in filter(frame.f_code.co_varnames.__contains__, names):
                self._recorder.transcript.give_role(role, frame.f_locals.get(name))

    def _judge(self, frame: FrameType) -> _Action:
        code, namespace = frame.f_code, frame.f_globals
        name, trust = str(namespace.get("__name__")), self._guards.trust(code, namespace)
        if is_an_aside(frame):
            return _Action.PAUSE
        if name == "torch._dynamo.eval_frame" and code.co_name in ("compile_wrapper", "_fn"):
            return _Action.DYNAMO
        if collectives.communicates(name, code.co_name):
            if collectives.can_be_a_break(name, code.co_name):
                return _Action.COLLECTIVE
            self._on_foreign(_COMMUNICATES.format(code.co_name), frame)
        elif name == "torch.nn.attention.flex_attention" and code.co_name == "flex_attention":
            self._on_foreign("it calls flex_attention, which torch.compile runs", frame)
        elif trust is Trust.FOREIGN:
            self._on_foreign(f"{FOREIGN_CODE} ({self._host.describe(code, namespace)})", frame)
        elif trust is Trust.HOST and code.co_name in self._host.layer_functions:
            return _Action.LAYER_FUNCTION
        else:
            self._guards.watch_code(code, namespace, trust)
            self._loras.note_code(code)
        return _Action.ATTENTION if self._is_on and self._host.is_attention(code) else _Action.NOTHING


def is_an_aside(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    return name.startswith(_ASIDES) and package_of(name) in sys.stdlib_module_names


def innermost_layer(frame: FrameType | None, outermost: CodeType) -> nn.Module | None:
    """The layer in whose call this frame runs, if that call began inside a frame of `outermost`."""
    while frame is not None and frame.f_code is not outermost:
        if frame.f_code is nn.Module._call_impl.__code__:
            return frame.f_locals["self"]  # type: ignore[no-any-return]
        frame = frame.f_back
    return None
