"""Puts each declared kernel where one of its patterns says that it can stand."""

from torch import fx

from ..graph.nodes import calls, drop_unused
from ..kernels.registry import KERNELS, Code
from .host_calls import fuse


def use_patterns(graph: fx.Graph, language: type[Code]) -> None:
    for kernel in list(KERNELS.values()):
        for ops, pattern in kernel.patterns:
            for node in calls(graph, *ops):
                if node.users and kernel.suits(language, node) and (arguments := pattern(node)) is not None:
                    fuse(node, kernel, *arguments)
    drop_unused(graph)
