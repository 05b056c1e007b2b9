"""Finds their attention functions, which are given Q, K and V and may chunk by free memory or be approximate."""

import inspect
from types import CodeType, FrameType
from typing import Any

import torch

from ...capture.attention import AttentionSpan, Method
from ..attention import on_images, on_tokens

# By a word in the function's name. None: it only calls torch's. Any other, such as SageAttention, is the user's choice.
_METHODS = {
    "pytorch": None,
    "basic": None,
    "split": Method.CHUNKED,
    "sub_quad": Method.CHUNKED,
    "normal": Method.CHUNKED,
    "xformers": Method.FUSED,
    "flash": Method.FUSED,
}
_IN_A_VAE = ("normal_attention", "pytorch_attention", "xformers_attention")
_UNDERSTOOD = {"heads", "attn_precision", "skip_reshape", "skip_output_reshape"}
_WITHOUT_EFFECT = {"transformer_options", "_inside_attn_wrapper"}


def is_attention(code: CodeType) -> bool:
    if code.co_name.startswith(_IN_A_VAE):
        return code.co_argcount == 3
    return code.co_name.startswith("attention") and code.co_varnames[3:4] == ("heads",) and code.co_argcount > 3


def span_of(frame: FrameType) -> AttentionSpan | None:
    """None for a call with a mask or an option that we do not know, which is then recorded as it runs."""
    name, function = frame.f_code.co_name, frame.f_globals.get(frame.f_code.co_name)
    if function is None:
        return None
    names, _, keywords, values = inspect.getargvalues(frame)
    operands = q, k, _ = tuple(values[each] for each in names[:3])
    if not all(isinstance(each, torch.Tensor) for each in operands):  # newer ones take them in containers
        return None
    method = next((method for word, method in _METHODS.items() if word in name), Method.CHOSEN)
    if name.startswith(_IN_A_VAE):
        own = method and on_images(name, method, function)
        return AttentionSpan((), None, 1, False, own, operands) if q.dim() == 4 else None
    given = {**{each: values[each] for each in names[3:]}, **values.get(keywords or "", {})}
    if any(value is not None for key, value in given.items() if key not in _UNDERSTOOD | _WITHOUT_EFFECT):
        return None
    takes, gives = bool(given.get("skip_reshape")), bool(given.get("skip_output_reshape"))
    if q.dim() != 3 + takes or q.shape[: 1 + takes] != k.shape[: 1 + takes] or q.shape[-1] != k.shape[-1]:
        return None
    upcast = (method is Method.CHUNKED or "basic" in name) and _precision(frame, q.dtype) == torch.float32
    own = method and on_tokens(name, method, function)
    return AttentionSpan((), None, given["heads"], upcast, own, operands, takes, gives)


def _precision(frame: FrameType, dtype: torch.dtype) -> Any:
    """Forge's function takes one argument, and the others' take two."""
    resolve = frame.f_globals["get_attn_precision"]
    return resolve(*(frame.f_locals.get("attn_precision"), dtype)[: resolve.__code__.co_argcount])
