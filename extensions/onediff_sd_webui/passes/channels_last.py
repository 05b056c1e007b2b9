"""Keeps fp32 images on a CPU channels-last from end to end, so that no convolution or transformer reorders them.

Shapes stay NCHW. Pointwise ops, joins and resizes keep their input's layout, so only two kinds of node change.
"""

from torch import fx

from ..graph.nodes import add_call, calls, is_call, replace, spec
from ..kernels.channels_last import channels_last_group_norm, to_channels_last
from .host_calls import fuse
from .patterns import is_cpu_fp32, sole_user


def use_channels_last(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d", "group_norm"):
        if not is_cpu_fp32(node) or len(spec(node).shape) != 4:
            continue
        x = node.args[0]
        with graph.inserting_before(node):
            node.update_arg(0, add_call(graph, to_channels_last, spec(x), x))
        if is_call(node, "group_norm"):
            silu = sole_user(node, "silu")
            if not (silu and fuse(silu, channels_last_group_norm, *node.args, True)):
                replace(node, channels_last_group_norm, *node.args, False)
