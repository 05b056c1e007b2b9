"""Tells whether a region's recordings still describe its code and state, and whether it may be recorded at all."""

import builtins
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.nodes import Ineligible
from . import bytecode
from .host import Host, Trust, package_of
from .low_rank import STRENGTHS, is_lora_layer
from .patches import PatchFinder, innermost
from .snapshot import Attributes, Snapshot
from .stored import Attribute, Store


class Guards:
    """One region's. They grow with each function that its recordings run, and count the changes that they see."""

    def __init__(self, host: Host, patches: PatchFinder, module: nn.Module | None, function: Any) -> None:
        """Raises Patched, as `check` does."""
        self.changes = 0
        self.stored: tuple[Attribute, ...] = ()  # which count as arguments
        self._set_once: set[tuple[type, str]] = set()
        self._host, self._patches, self._module, self._function = host, patches, module, function
        self._additions: dict[int, Callable[[], None]] = {}  # to make again in each new snapshot
        if module is not None:
            patches.refuse_any(module.named_modules(), module)
        self._take_snapshot()

    def check(self) -> list[Tensor]:
        """The reachable tensors as they are now. Raises Patched, and then stays as it is for when the patch is gone."""
        self._update_weights()
        tensors = self.snapshot.watchlist.tensors_if_untouched()
        if tensors is not None:
            return tensors
        self._patches.refuse_any(self._module.named_modules() if self._module else self.snapshot.modules, self._module)
        self._refresh()
        self._update_weights()  # layers may have been added
        return self.snapshot.watchlist.tensors()

    def has_changed(self) -> bool:
        changes = self.changes
        self.check()
        return self.changes != changes

    def reading(self) -> list[Any]:
        return self.snapshot.watchlist.reading()

    @property
    def calls_the_host(self) -> bool:
        return any(each.moves_weights for each in self.snapshot.vouched.values())

    @property
    def has_loras(self) -> bool:
        return any(map(is_lora_layer, self.snapshot.vouched))

    def written_to(self) -> bool:
        """Whether a call left state behind. Here even an equal tensor in another's place counts."""
        changes, ids = self.changes, self.snapshot.watchlist.tensor_ids
        if self.snapshot.watchlist.tensors_if_untouched() is None:
            self._refresh()
        return (self.changes, self.snapshot.watchlist.tensor_ids) != (changes, ids)

    def have_been_set_before(self, stores: list[Store]) -> bool:
        """Whether an earlier recording has made one of them. Asking counts as that."""
        names, known = {(each.attribute.owner, each.attribute.name) for each in stores}, self._set_once
        self._set_once = known | names
        return bool(known & names)

    def expect(self, stores: list[Store]) -> None:
        self._patches.stores.note(stores)

    def leave_stores_alone(self) -> list[Attribute]:
        """Those that are expected count as arguments from now on. Returns the new ones."""
        if attributes := self._patches.stores.still_guarded_in(self.snapshot.tables):
            self.stored += tuple(attributes)
            with self._filling_the_snapshot():  # the present one does not fit `stored` any more
                self._take_snapshot()
        return attributes

    def trust(self, code: types.CodeType, namespace: dict[str, Any]) -> Trust:
        return self._host.trust(code, namespace, self.snapshot.packages)

    def watch_code(self, code: types.CodeType, namespace: dict[str, Any], trust: Trust) -> None:
        self._add(code, functools.partial(self._add_code, code, namespace, trust))

    def watch_arguments(self, objects: Iterable[Any]) -> None:
        """Their state is part of the kind of call, but their classes and their identities are not."""
        for each in objects:
            if id(each) in self.snapshot.visited and not isinstance(each, (types.FunctionType, torch.Generator)):
                raise Ineligible(f"it is given a {type(each).__name__} that it also holds")
            self._add(type(each), functools.partial(self._add_class, type(each)))

    def watch_strengths(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            self._add(layer, functools.partial(self._add_strengths, layer))

    def refuse_unrecordable(self, inputs: list[Tensor]) -> None:
        if self.snapshot.unwatchable:
            raise Ineligible(self.snapshot.unwatchable)
        if not all(tensor.is_cpu for tensor in inputs):
            vouched = self.snapshot.vouched
            own = [each for _, each in self.snapshot.modules if not (each in vouched and vouched[each].moves_weights)]
            weights = (weight for module in own for weight in module.parameters(recurse=False))
            # The host uploads them a layer at a time, where a graph would hold them all at once.
            if any(each.is_cpu and each.dim() > 1 and each.shape[0] > 1 for each in weights):
                raise Ineligible("some of its weights are offloaded to the CPU")

    def refuse_patches(self, known_modules: int = 0) -> None:
        if len(self.snapshot.modules) > known_modules:
            self._patches.refuse_any(self.snapshot.modules, self._module)

    def _add(self, thing: Any, addition: Callable[[], None]) -> None:
        if id(thing) not in self._additions:
            with self._filling_the_snapshot():
                addition()
            self._additions[id(thing)] = addition

    def _refresh(self) -> None:
        before = self.snapshot  # it keeps its objects alive until the comparison is over, so no id can be reused
        self._take_snapshot()
        self.changes += self.snapshot.fingerprint != before.fingerprint

    def _take_snapshot(self) -> None:
        self.snapshot = snapshot = Snapshot(self._host, self._module, self.stored)
        self._globals_seen: set[tuple[int, str]] = set()
        with self._filling_the_snapshot():
            if self._function is not None:
                snapshot.packages.add(package_of(getattr(innermost(self._function), "__module__", None)))
                snapshot.add((self._function,), 0, "")
            for addition in self._additions.values():
                addition()
            self._update_weights = self._host.weight_updater([module for _, module in snapshot.modules])

    @contextlib.contextmanager
    def _filling_the_snapshot(self) -> Iterator[None]:
        """One that an error cuts short would miss changes. So that counts as one, and the next check starts anew."""
        try:
            yield
        except BaseException:
            self.changes += 1
            self.snapshot.watchlist.spoil()
            raise

    def _add_strengths(self, layer: nn.Module) -> None:
        self.snapshot.add(Attributes(layer), STRENGTHS, STRENGTHS)

    def _add_class(self, kind: type) -> None:
        self.snapshot.add((kind,), 0, "")

    def _add_code(self, code: types.CodeType, namespace: dict[str, Any], trust: Trust) -> None:
        self.snapshot.add_methods_with(code)
        reads_data = trust is Trust.MODEL
        for chain in () if trust is Trust.LIBRARY else bytecode.global_chains(code):
            if chain[0] not in namespace and hasattr(builtins, chain[0]):
                continue
            owner: Any = namespace
            for name in chain:
                scope = owner if owner is namespace else vars(owner)
                if name not in scope and not reads_data:
                    break
                # A module may compute an attribute, or import it, only when it is asked for.
                container = scope if name in scope else Attributes(owner)
                owner = container[name]
                is_module = isinstance(owner, types.ModuleType)
                if (id(scope), name) not in self._globals_seen and (reads_data or is_module or callable(owner)):
                    self._globals_seen.add((id(scope), name))
                    self.snapshot.add(container, name, name, contents=reads_data)
                if not is_module:
                    break
        for imported in bytecode.imports(code, namespace.get("__package__")) if reads_data else ():
            self.snapshot.add(Attributes(sys.modules), imported, imported)
            scope = getattr(sys.modules.get(imported), "__dict__", {})
            for name in filter(scope.__contains__, code.co_names):
                self.snapshot.add(scope, name, name)


def refuse_gradients(inputs: list[Tensor], reachable: list[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*inputs, *reachable)):
        raise Ineligible("gradients are wanted; call it under torch.no_grad()")
