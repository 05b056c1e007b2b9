"""Counts the multiplications that run outside graphs. A torch mode would keep the graphs from running."""

import math
from unittest.mock import patch

import torch

from onediff_sd_webui.runtime.executable import Executable

IN_A_GRAPH = "onediff graph"


def outside_graphs(work):
    """What `work` gives, and the multiplications of its matmuls, convolutions and attention that no graph made."""
    outputs = Executable.outputs

    def marked(*args):
        with torch.profiler.record_function(IN_A_GRAPH):
            return outputs(*args)

    with patch.object(Executable, "outputs", marked), torch.profiler.profile(record_shapes=True) as profile:
        result = work()
    return result, _beneath(each for each in profile.events() if each.cpu_parent is None)


def _beneath(events):
    return sum(_multiplications(each) or _beneath(each.cpu_children) for each in events if each.name != IN_A_GRAPH)


def _multiplications(event):
    name, (first, second, *_) = event.name.partition("::")[2], (*(event.input_shapes or ()), (), ())
    if name in ("linear", "int8_linear", "conv1d", "conv2d", "conv3d"):
        return math.prod(first) * second[0] * math.prod(second[2:])
    return 2 * math.prod(first) * second[-2] if name == "scaled_dot_product_attention" else 0
