"""Records the layers that the host vouches for. Their wrappers never run under the recorder."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..graph.nodes import Ineligible
from .guards import Guards
from .host import Host
from .lending import LendingRecorder
from .low_rank import LoraCollector, call_scaled, mergeable_adapters, with_loras
from .observer import Observer
from .record import Recorder
from .structure import map_leaves
from .vouched import PACKED, TENSOR_TABLES, Loan, Vouched, Way, weights_of

_CALL = "_call_impl"  # the method that runs a module's hooks and its forward
_UNMERGED = "its LoRA cannot be merged into its weight"


class LayerRecorder:
    """Takes over the calls of those layers on the recording's thread, from `start` to `stop`."""

    def __init__(
        self, host: Host, guards: Guards, recorder: Recorder, observer: Observer, loras: LoraCollector
    ) -> None:
        self._whole_calls: dict[str, str] = {}
        self._paths = {module: path for path, module in guards.snapshot.modules}
        self._recorder, self._observer, self._loras = recorder, observer, loras
        self._vouched = dict(guards.snapshot.vouched)
        self._taken = [x for x, each in self._vouched.items() if each.way is not Way.LEND and _CALL not in vars(x)]
        self._factors: list[tuple[dict[str, float], dict[str, float]]] = []
        self._thread = threading.get_ident()
        self._lending = LendingRecorder(host, self._vouched, recorder, self._note_packed)
        observer.on_layer_function = self._lending.on_call

    def start(self) -> None:
        self._lending.start()
        for layer in self._taken:
            vars(layer)[_CALL] = functools.partial(self._on_call, layer)

    def stop(self) -> None:
        self._lending.stop()
        for layer in self._taken:
            vars(layer).pop(_CALL, None)
        self._taken = []
        for later, factors in self._factors:
            later.update(factors)

    def take_whole_calls(self) -> dict[str, str]:
        """The layers that have become single nodes since this was last asked: the causes, by path."""
        taken, self._whole_calls = self._whole_calls, {}
        return taken

    def _note_packed(self, layer: nn.Module) -> None:
        self._whole_calls[self._paths[layer]] = PACKED
        self._recorder.transcript.host_functions.rounds_to_8_bits |= self._vouched[layer].rounds_input

    def _on_call(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder, vouched = self._recorder, self._vouched[layer]
        call = functools.partial(_call_directly, layer)
        if threading.get_ident() != self._thread or not recorder.is_recording or self._lending.is_in_a_node:
            return call(*args, **kwargs)
        if vouched.way in (Way.CAST, Way.FETCH):
            return self._record_forward(layer, vouched, args, kwargs)
        with self._observer.looking_away():
            try:
                record = recorder.unheard(self._way_to_record, layer, call, args, kwargs)
            except Ineligible as reason:
                recorder.refuse(reason)
                record = functools.partial(call, *args, **kwargs)
            return record()

    def _way_to_record(self, layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
        """For a layer that only the host can run, or one with LoRAs."""
        inner = [each for each in layer.modules() if each in self._vouched and each is not layer]
        is_packed = self._vouched[layer].way is Way.CALL or bool(inner)
        is_simple = self._vouched[layer].way is Way.LORA and len(args) == 1 and not kwargs
        if is_simple and not is_packed and (plain := self._loras.plain_call(layer, args[0])):
            return functools.partial(self._recorder.record_as, *plain, functools.partial(call, *args))
        # The model's own code has scaled the strengths for this call. In later ones, the node must.
        factors, later = self._loras.factors(layer), dict[str, float]()
        self._factors.append((later, factors))
        base: Any = inner[0] if is_simple and inner == [layer.base_layer] else None
        is_fetched = isinstance(base, nn.Linear) and self._vouched[base].way is Way.FETCH
        if is_fetched and (adapters := mergeable_adapters(layer)) is not None:  # then a LoRA costs no compile
            merging = functools.partial(_fetch_merged, self._vouched[base].fetch, layer, adapters, later)
            return functools.partial(self._record_forward, base, self._vouched[base]._replace(fetch=merging), args, {})
        if is_packed:
            self._note_packed(layer)
        else:
            self._whole_calls[self._paths[layer]] = _UNMERGED
        if self._vouched[layer].int8 and len(args) == 1 and not kwargs:
            return functools.partial(self._call_int8_layer, layer, call, args)
        scaled = functools.partial(call_scaled, layer, later, call) if factors else call
        return functools.partial(self._recorder.call_host, scaled, args, kwargs)

    def _call_int8_layer(self, layer: nn.Module, call: Callable[..., Any], args: Any) -> Any:
        recorder = self._recorder
        result = recorder.call_host(call, args, {})
        if not recorder.refusal:
            recorder.unheard(recorder.transcript.note_int8_layer, layer, self._vouched[layer].int8, result)
        return result

    def _record_forward(self, layer: nn.Module, vouched: Vouched, args: Any, kwargs: Any) -> Any:
        if vouched.device is not None:
            args, kwargs = map_leaves((args, kwargs), lambda x: x.to(vouched.device) if isinstance(x, Tensor) else x)
        forward, weights = vouched.forward or type(layer).forward, weights_of(layer)
        if vouched.way is Way.CAST:
            if vouched.dtype is None:
                return forward(layer, *args, **kwargs)
            cast = {name: each.to(vouched.dtype) for name, each in weights.items() if each.is_floating_point()}
            return _call_with(cast, layer, forward, args, kwargs)
        loan, fetched = Loan(layer, vouched), tuple[Tensor, ...]()
        try:
            with self._observer.looking_away():
                fetched = self._recorder.fetch(loan)
            return _call_with(dict(zip(weights, fetched, strict=True)), layer, forward, args, kwargs)
        finally:
            with self._observer.looking_away():
                self._recorder.release(loan, fetched)


def _call_directly(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(layer), _CALL)(layer, *args, **kwargs)


def _fetch_merged(fetch: Any, layer: Any, adapters: list[str], factors: dict[str, float], base: Any) -> Any:
    fetched = dict(zip(weights_of(base), fetch(base), strict=True))
    fetched["weight"] = with_loras(fetched["weight"], layer, {name: factors.get(name, 1) for name in adapters})
    return tuple(fetched.values())


def _call_with(
    weights: dict[str, Tensor], layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """On a shallow copy that has these weights. What the forward stores in the copy reaches the layer."""
    copy, attributes = object.__new__(type(layer)), dict(vars(layer))
    for table in TENSOR_TABLES:
        attributes[table] = {name: weights.get(name, own) for name, own in attributes[table].items()}
    vars(copy).update(attributes)
    before = weights_of(copy)
    try:
        return forward(copy, *args, **kwargs)
    finally:
        vars(layer).update({name: each for name, each in vars(copy).items() if attributes.get(name, copy) is not each})
        for table in TENSOR_TABLES:
            vars(layer)[table].update({n: each for n, each in attributes[table].items() if before.get(n) is not each})
