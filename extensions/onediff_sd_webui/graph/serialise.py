"""A graph as JSON, and its hash. The text holds no weights and no names, and can call nothing outside the op table."""

from __future__ import annotations

import hashlib
import json
from typing import Any

import torch
from torch import fx

from .nodes import Spec, add_call, add_placeholder, op_of
from .ops import OPS

_CONSTANTS = {str(value): value for value in vars(torch).values() if type(value) in (torch.dtype, torch.memory_format)}


class MalformedGraph(ValueError):
    pass


def dumps(graph: fx.Graph) -> str:
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def encode(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return {"node": positions[value]}
        if isinstance(value, tuple):
            return [encode(item) for item in value]
        if isinstance(value, list):  # as an index, a list means something other than a tuple
            return {"list": [encode(item) for item in value]}
        if isinstance(value, slice):
            return {"slice": encode((value.start, value.stop, value.step))}
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, (torch.dtype, torch.memory_format)):
            return {"constant": str(value)}
        return {"ellipsis": None} if value is ... else value

    def row(node: fx.Node) -> list[Any]:
        op = op_of(node)
        name = op.name if op else node.meta["role"] if node.op == "placeholder" else "output"
        kwargs = {key: encode(value) for key, value in sorted(node.kwargs.items())}
        return [name, encode(node.meta.get("spec")), encode(node.args), kwargs]

    return json.dumps([row(node) for node in graph.nodes], separators=(",", ":"))


def content_hash(graph: fx.Graph) -> str:
    return hashlib.sha256(dumps(graph).encode()).hexdigest()


def loads(text: str) -> fx.Graph:
    try:
        return _read(json.loads(text))
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise MalformedGraph(f"not a graph ({type(error).__name__}: {error})") from error


def _read(rows: Any) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[int, fx.Node] = {}

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(decode(item) for item in value)
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        return decoders[tag](content)

    decoders: dict[str, Any] = {
        "node": nodes.__getitem__,
        "list": lambda items: list(decode(items)),
        "slice": lambda bounds: slice(*decode(bounds)),
        "float": float.fromhex,
        "device": torch.device,
        "constant": _CONSTANTS.__getitem__,
        "ellipsis": lambda _: ...,
    }
    *body, (last_name, _, outputs, _) = rows
    if last_name != "output":
        raise ValueError("it does not end with an output")
    for position, (name, result, args, kwargs) in enumerate(body):
        if name in ("input", "weight"):
            nodes[position] = add_placeholder(graph, name, Spec(*decode(result)))
        else:
            decoded = {key: decode(value) for key, value in kwargs.items()}
            described = None if result is None else Spec(*decode(result))
            nodes[position] = add_call(graph, OPS[name], described, *decode(args), **decoded)
    graph.output(*decode(outputs))
    return graph
