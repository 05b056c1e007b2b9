"""A graph as JSON. The text holds no weights and no names, and can call nothing outside the op table.

Each node is [op, [shape, dtype, device], args, kwargs]. A placeholder's op is input, latents, timestep, prompt or
weight. No op can reach a file, a process or the network.
"""

import itertools
import json
import re
from typing import Any

import torch
from torch import fx

from .nodes import ROLES, Spec, add_call, add_placeholder, op_of
from .ops import OPS

_CONSTANTS = {str(value): value for value in vars(torch).values() if type(value) in (torch.dtype, torch.memory_format)}

# Each is far beyond SDXL's UNet, whose 5,000 nodes take 1 MB and nest 6 deep.
MAX_CHARACTERS = 16 << 20
MAX_NODES = 100_000
MAX_DEPTH = 32
_STRING_OR_NO_BRACKET = re.compile(r'"[^"]*"?|[^][{}"]+')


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


def loads(text: str) -> fx.Graph:
    try:
        _refuse_outsized(text)
        return _read(json.loads(text))
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        raise MalformedGraph(f"not a graph ({type(error).__name__}: {str(error)[:200]})") from error


def _refuse_outsized(text: str) -> None:
    """Before parsing: where the host has raised the recursion limit, deep nesting would crash the process."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError("it is too large")
    if "\\" in text:  # no graph has one, and it could hide the end of a string
        raise ValueError("it holds an escape")
    steps = (1 if bracket in "[{" else -1 for bracket in _STRING_OR_NO_BRACKET.sub("", text))
    if any(not 0 <= depth <= MAX_DEPTH for depth in itertools.accumulate(steps)):
        raise ValueError("it is nested too deeply, or its brackets do not match")


def _checked_spec(fields: Any) -> Spec:
    shape, dtype, device = fields
    is_shape = isinstance(shape, tuple) and all(type(side) is int and side >= 0 for side in shape)
    if not (is_shape and isinstance(dtype, torch.dtype) and isinstance(device, torch.device)):
        raise ValueError("a node's shape, dtype or device is none")
    return Spec(shape, dtype, device)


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
    if len(body) > MAX_NODES:
        raise ValueError("it has too many nodes")
    for position, (name, result, args, kwargs) in enumerate(body):
        if name in ROLES:
            nodes[position] = add_placeholder(graph, name, _checked_spec(decode(result)))
        else:
            decoded = {key: decode(value) for key, value in kwargs.items()}
            if decoded.get("out") is not None or decoded.get("inplace"):
                raise ValueError("a node writes to its argument")
            described = None if result is None else _checked_spec(decode(result))
            nodes[position] = add_call(graph, OPS[name], described, *decode(args), **decoded)
    (results,) = decode(outputs)
    if not isinstance(results, tuple) or not all(isinstance(each, fx.Node) for each in results):
        raise ValueError("its results are not nodes")
    graph.output(results)
    return graph
