"""Calls a piece's kernel, and only with the layouts for which it was compiled: it would silently misread others."""

from collections.abc import Callable, Sequence

from torch import Tensor, fx

from ...graph.nodes import placeholders, results_of, spec
from ..program import Routine
from .pieces import Fusion

Wrapper = Callable[[list[Tensor]], Sequence[Tensor]]  # the `call` of a module that Inductor wrote
_GPU_ALIGNMENT = 16  # bytes, which Triton's kernels assume


def plain_routine(graph: fx.Graph) -> Routine:
    return Routine(placeholders(graph), [node for node in graph.nodes if node.op == "call_function"], results_of(graph))


class Fused:
    def __init__(self, piece: Fusion, wrapper: Wrapper) -> None:
        self.kernel_calls = self.plain_calls = 0
        self._wrapper = wrapper
        self._plain = plain_routine(piece.graph)
        self._expected = [
            (spec(node).shape, spec(node).dtype, strides)
            for node, strides in zip(piece.inputs, piece.input_strides, strict=True)
        ]
        self._back = [tuple(map(order.index, range(len(order)))) for order in piece.output_orders]

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not all(map(_fits, inputs, self._expected)):
            self.plain_calls += 1
            return self._plain(inputs)
        self.kernel_calls += 1
        return [output.permute(back) for output, back in zip(self._wrapper(list(inputs)), self._back, strict=True)]


def _fits(tensor: Tensor, expected: tuple[Sequence[int], object, Sequence[int]]) -> bool:
    shape, dtype, strides = expected
    if tensor.shape != shape or tensor.dtype != dtype or (tensor.is_cuda and tensor.data_ptr() % _GPU_ALIGNMENT):
        return False
    actual = tensor.stride()
    return actual == strides or all(a == b for a, b, side in zip(actual, strides, shape, strict=True) if side > 1)
