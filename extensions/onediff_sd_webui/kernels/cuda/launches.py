"""The kernels that are loaded, and the checks before each launch. One bad address would end the host's CUDA context."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...capture.canonical import tensors_in
from ...graph.ops import Kind, Op, define
from ..fields import Field
from ..plans import planned
from ..tracing import Launch, current_trace
from .driver import Sides

ALIGNMENT = 16  # bytes
_LARGEST_GRID = (2**31 - 1, 65535)


class Launcher(Protocol):
    def launch(self, name: str, grid: Sides, block: Sides, fields: Sequence[Field]) -> None: ...

    def bind(self, name: str, grid: Sides, block: Sides) -> Launch: ...


class Loaded(NamedTuple):
    module: Launcher
    left_out: Collection[str] = ()  # the ops that failed their trial


LOADED: dict[tuple[torch.device, torch.dtype], Loaded] = {}


class Unsuited(Exception):
    """The kernel cannot take these arguments, so torch answers."""


def require(condition: object) -> None:
    if not condition:
        raise Unsuited


def require_tensor_core_operands(fit_together: bool, first: Tensor, *others: Tensor | None) -> None:
    """Dense fp16 tensors on one card, with aligned rows, and small enough for NVIDIA's 32-bit sizes."""
    require(fit_together)
    for each in (first, *(each for each in others if each is not None)):
        require((each.dtype, each.device) == (torch.float16, first.device) and 0 < each.numel() < 2**31)
        require(each.data_ptr() % ALIGNMENT == 0 and each.shape[-1] * each.element_size() % ALIGNMENT == 0)


class Launches:
    """Those of one call of an op. All its values have the dtype and the device of `first`."""

    def __init__(self, op: str, first: Tensor) -> None:
        loaded = LOADED.get(key := (first.device, first.dtype))
        if trace := current_trace():
            trace.depends_on(functools.partial(LOADED.get, key), loaded)
            trace.alignment = ALIGNMENT
        if loaded is None or op in loaded.left_out:
            raise Unsuited
        self._module, self._first = loaded.module, first

    def operand(self, x: Tensor | None, *shape: int) -> Tensor | None:
        """Dense, and with the shape that the kernel is told."""
        return None if x is None else self.strided_operand(x, *shape).contiguous()

    def strided_operand(self, x: Tensor, *shape: int) -> Tensor:
        require(x.shape == shape and x.numel() and (x.dtype, x.device) == (self._first.dtype, self._first.device))
        return x

    def __call__(self, kernel: str, grid: Sides, block: Sides, *fields: Field) -> None:
        require(all(0 < side <= most for side, most in zip(grid, _LARGEST_GRID, strict=True)))
        require(all(each.data_ptr() % ALIGNMENT == 0 for each in fields if isinstance(each, Tensor)))
        self._module.launch(kernel, grid, block, fields)
        if trace := current_trace():
            trace.note_launch(self._module.bind(kernel, grid, block), fields)


ON_TORCH: dict[str, Callable[..., Any]] = {}  # what each op falls back on


def cuda_op(on_torch: Callable[..., Any]) -> Callable[[Callable[..., Any]], Op]:
    """For a function that takes its `Launches` and then the arguments of `on_torch`."""

    def add(on_kernels: Callable[..., Any]) -> Op:
        @functools.wraps(on_kernels)
        def op(*arguments: Any) -> Any:
            try:
                return on_kernels(Launches(op.__name__, next(tensors_in(arguments))), *arguments)
            except Unsuited:
                return on_torch(*arguments)

        ON_TORCH[op.__name__] = on_torch
        return planned(define(Kind.COMPUTE, allocates=getattr(on_torch, "allocates", False))(op))

    return add
