"""Communication between ranks. A functional collective is a graph break, so each rank makes it once and in order.

It is waited for at once, so that graphs meet only finished tensors. The model's code still gets its
AsyncCollectiveTensor, and the recorder sees the tensor inside. Other communication divides the region.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed

from .canonical import name_of, writes_first_argument
from .library_ops import library_of
from .structure import map_leaves

_FUNCTIONAL = "torch.distributed._functional_collectives"
_WITH_ALL = re.compile("all_to_all|barrier|broadcast|gather|reduce|scatter")
_WITH_ONE = re.compile("send|recv|p2p")  # waiting for one of these at once could wait for ever


def has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def collectives_so_far() -> object:
    """Equal on two occasions only if this rank took part in none between them."""
    try:
        return [each._get_sequence_number_for_group() for each in distributed.distributed_c10d._world.pg_map]  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # not every backend counts them
        return object()


def communicates(module: str, function: str) -> bool:
    return module.startswith("torch.distributed") and any(each.search(function) for each in (_WITH_ALL, _WITH_ONE))


def can_be_a_break(module: str, function: str) -> bool:
    """Of a function that communicates. An older torch keeps its pending work in Python."""
    return module == _FUNCTIONAL and not _WITH_ONE.search(function) and torch.__version__ >= (2, 4)  # type: ignore[operator]


def hear(run: Callable[..., Any], is_own: Callable[[Tensor], bool], function: Any, args: Any, kwargs: Any) -> Any:
    """`run` makes and notes a torch call. `is_own`: the recorded call has made this tensor, so it is finished."""
    pending, name = sys.modules[_FUNCTIONAL].AsyncCollectiveTensor, name_of(function)
    storages = set[int]()

    def unwrapped(value: Any) -> Any:
        if type(value) is not pending or not is_own(value.elem):
            return value
        storages.add(value.elem.untyped_storage()._cdata)
        return value.elem

    def wrapped_if_a_view(value: Any) -> Any:
        return pending(value) if type(value) is Tensor and value.untyped_storage()._cdata in storages else value

    args, kwargs = map_leaves((args, kwargs), unwrapped)
    if not str(library_of(function)).startswith("_c10d_functional") or _WITH_ONE.search(name):
        result = run(function, args, kwargs)
        return map_leaves(result, wrapped_if_a_view) if storages else result
    if name == "_wrap_tensor_autograd":
        return pending(args[0])
    return args[0] if name == "wait_tensor" and is_own(args[0]) else run(_waited_for(function), args, kwargs)


def with_finished_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """None if no argument is an AsyncCollectiveTensor."""
    pending = getattr(sys.modules.get(_FUNCTIONAL), "AsyncCollectiveTensor", None)
    finished = {id(each): each.wait() for each in (*args, *kwargs.values()) if type(each) is pending}
    if not finished:
        return None
    return tuple(finished.get(id(x), x) for x in args), {name: finished.get(id(x), x) for name, x in kwargs.items()}


@functools.cache
def _waited_for(op: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        # The backend's thread holds its operands a little longer, and which tensors are alive decides a graph's ends.
        aliases, keywords = map_leaves((args, kwargs), lambda each: each.data if isinstance(each, Tensor) else each)
        result = map_leaves(op(*aliases, **keywords), torch.ops._c10d_functional.wait_tensor)
        return args[0] if writes_first_argument(op, kwargs) else result

    call.__name__, vars(call)["breaks_the_graph"] = name_of(op), True
    return call
