"""Tries our code in a worker before the host runs it, so that a crash or a bad address ends only that worker."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..kernels.accuracy import relative_error
from .diagnosis import EngineFailure, Finding
from .workers.process import Worker
from .workers.wire import Message

_PATIENCE = 300  # seconds


class NoRoom(EngineFailure):
    """It says nothing about the code, so no verdict may be kept."""


def verdicts_of(
    module: str, request: Message, names: Iterable[str], no_room: Finding | None = None
) -> tuple[Message, Message]:
    """The worker's reply to `request`, and its verdict on each name, which has a `fault` if that failed.

    A name that ends its worker is the only one to fail, since the next gets a new worker.
    """

    def ask(worker: Worker, message: Message) -> Message:
        try:
            return worker.ask(message, patience=_PATIENCE)[0]
        except EngineFailure as failure:
            if re.search("(out|lack) of memory", failure.finding.cause):
                raise NoRoom(no_room or failure.finding) from None
            raise

    verdicts, worker = {}, None
    try:
        for name in names:
            if worker is None or worker.is_closed:
                prepared = ask(worker := Worker(module), request)
            try:
                verdicts[name] = ask(worker, {**request, "try": name})
            except NoRoom:
                raise
            except EngineFailure as failure:
                verdicts[name] = {"fault": failure.finding.cause}
    finally:
        if worker is not None:
            worker.close()
    return prepared, verdicts


def check(ours: Callable[[], Any], expected: Any, limit: float) -> str | None:
    """In the worker: what is wrong with `ours`."""
    for first, second, right in zip(*map(_tensors, (ours(), ours(), expected)), strict=True):
        if first.shape != right.shape or (relative_error(first, right) > limit if limit else first.ne(right).any()):
            return "it did not give torch's result"
        if not torch.equal(first, second):
            return "it did not give the same result twice"
    return None


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
