"""Runs in the worker, which holds one graph and one copy of its weights: deleting a graph would free nothing."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy
import oneflow as flow

from ..workers.wire import Message
from . import translate
from .translate import RemoteSpec


class _Model(flow.nn.Module):
    def __init__(self, rows: list[Any], resident: list[RemoteSpec]) -> None:
        super().__init__()
        self.rows = rows
        # A graph follows writes to its parameters, so new weights need no new graph.
        self.names = [f"weight{position}" for position in range(len(resident))]
        for name, spec in zip(self.names, resident, strict=True):
            self.register_parameter(name, flow.nn.Parameter(_zeros(spec), requires_grad=False))

    def forward(self, *fresh: Any) -> Any:
        return translate.run(self.rows, [*fresh, *(getattr(self, name) for name in self.names)])


class _Graph(flow.nn.Graph):
    def __init__(self, model: _Model) -> None:
        super().__init__()
        self.model = model

    def build(self, *fresh: Any) -> Any:
        return self.model(*fresh)


class _Server:
    def build(self, text: str, fresh_count: int) -> list[Any]:
        rows = json.loads(text)
        translate.check(rows)
        specs = [RemoteSpec(*translate.decode(row[1])) for row in rows if row[0] == "input"]
        self._fresh, self._resident = specs[:fresh_count], specs[fresh_count:]
        if any(spec.device == "cuda" for spec in specs) and not flow.cuda.is_available():  # or it would abort
            raise RuntimeError("OneFlow finds no NVIDIA driver")
        self._model = _Model(rows, self._resident).eval()
        self._graph = _Graph(self._model)
        for output in self._graph(*map(_zeros, self._fresh)):
            output.numpy()  # waits for it
        return []

    def write(self, position: int, block: bytearray) -> list[Any]:
        weight = getattr(self._model, self._model.names[position])
        with flow.no_grad():
            weight.copy_(_tensor(block, self._resident[position]))
        flow._oneflow_internal.eager.Sync()
        return []

    def call(self, blocks: list[bytearray]) -> list[Any]:
        outputs = self._graph(*(_tensor(block, spec) for block, spec in zip(blocks, self._fresh, strict=True)))
        return [output.numpy().tobytes() for output in outputs]


@functools.cache
def _server() -> _Server:
    return _Server()


def handle(message: Message, blocks: list[bytearray], _report: Callable[[int, int], None]) -> tuple[Message, list[Any]]:
    if "graph" in message:
        return {}, _server().build(message["graph"], message["fresh"])
    if "weight" in message:
        return {}, _server().write(message["weight"], blocks[0])
    return {}, _server().call(blocks)


def _zeros(spec: RemoteSpec) -> Any:
    return flow.zeros(spec.shape, dtype=spec.dtype, device=spec.device)


def _tensor(block: bytearray, spec: RemoteSpec) -> Any:
    array = numpy.frombuffer(block, flow.convert_oneflow_dtype_to_numpy_dtype(spec.dtype)).reshape(spec.shape)
    return flow.tensor(array, dtype=spec.dtype).to(spec.device)
