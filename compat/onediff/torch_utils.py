"""Graphs fetch the weights on each call, so nothing has to keep them in place."""

import contextlib


class TensorInplaceAssign(contextlib.nullcontext[None]):
    def __init__(self, *_modules: object) -> None:
        super().__init__()
