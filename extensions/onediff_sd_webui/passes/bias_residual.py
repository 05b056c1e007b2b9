"""Makes one node of a convolution's bias and the sum that follows it."""

from torch import fx

from ..graph.nodes import calls, spec
from ..kernels.gpu import add_biased
from .host_calls import fuse
from .patterns import added_to


def join_bias_and_residual(graph: fx.Graph) -> None:
    for node in calls(graph, "conv2d"):
        bias, (total, addend) = node.args[2], added_to(node)
        is_suited = bias is not None and addend is not None and len(spec(node).shape) == 4
        if is_suited and fuse(total, add_biased, node, bias, addend):
            node.update_arg(2, None)
