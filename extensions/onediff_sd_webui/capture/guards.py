"""Tells whether a region's recordings still describe its code and state, and whether it may be recorded at all."""

import builtins
import functools
import sys
import types
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..graph.nodes import Ineligible, Unsettled
from . import bytecode
from .host import Host, Trust, package_of
from .patches import helpers_of, innermost, is_packed, patch_on
from .snapshot import HOOK_TABLES, MODULE_BOOKKEEPING, Attributes, Snapshot

# The guards are checked after each hole, which on a GPU must not take longer than the work between two holes.
MOST_CHECKS_ON_A_GPU = 20_000  # of modules, in one call
MOST_HOLES_ON_A_GPU = 0.25  # of the modules
_BOOKKEEPING = MODULE_BOOKKEEPING | {"__dict__"}
# The causes of sealed holes. Those change nothing outside themselves, so no guard is checked after them.
OWN_BLOCK, PACKED = "it is a block with graphs of its own", "it unpacks or fetches its weight on each call"
SEALED = (OWN_BLOCK, PACKED)


class _Blame(NamedTuple):
    cause: str
    helpers: list[Any]
    token: Hashable


class Guards:
    def __init__(self, host: Host, module: nn.Module | None, function: Any, blocks: Collection[nn.Module] = ()) -> None:
        """`blocks` are regions of their own, which this one only calls."""
        self._blocks = blocks
        self.holes: dict[nn.Module, str] = {}  # with their causes
        self._host = host
        self._module = module
        self._function = function
        self._code_seen: dict[int, tuple[types.CodeType, dict[str, Any], Trust]] = {}
        self._blamed: dict[nn.Module, _Blame] = {}
        self._has_changed = False
        self._take_snapshot()
        self._settle_holes()

    def check(self) -> tuple[list[Tensor], bool]:
        """The reachable tensors as they are now, and whether anything but their values has changed."""
        is_as_before = list(map(self._why_a_hole, self.holes)) == list(self.holes.values())
        if not is_as_before or not self._blamed.keys() <= self.holes.keys():
            self._refresh()
        tensors, _ = self.check_again()
        changed, self._has_changed = self._has_changed, False
        return tensors, changed

    def check_again(self) -> tuple[list[Tensor], bool]:
        """After a hole, which may have done anything."""
        self._update_weights()
        tensors = self.snapshot.tensors_if_untouched()
        if tensors is not None:
            return tensors, False
        changed = self._refresh()
        self._update_weights()  # layers may have been added
        return self.snapshot.tensors(), changed

    def written_to(self) -> bool:
        """Whether a call left state behind. Here even an equal tensor in another's place counts."""
        ids_before = self.snapshot.tensor_ids
        if self.snapshot.tensors_if_untouched() is None and self._refresh():
            return True
        return self.snapshot.tensor_ids != ids_before

    def _refresh(self) -> bool:
        # The old snapshot keeps its objects alive until the comparison is over, so their ids cannot be reused.
        before = self.snapshot
        vars(self).pop("_is_offloaded", None)
        self.holes = self._find_holes()
        self._take_snapshot()
        self._settle_holes()
        changed = self.snapshot.fingerprint != before.fingerprint
        self._has_changed |= changed  # for the next `check`, whatever becomes of this call
        return changed

    def _settle_holes(self) -> None:
        """Which modules there are, and whose code is the model's, shows only in a snapshot."""
        if (found := self._find_holes()) != self.holes:
            self.holes = found
            self._take_snapshot()

    def _find_holes(self) -> dict[nn.Module, str]:
        modules = [module for _, module in self.snapshot.modules if module is not self._module]
        found, within_sealed = {}, set[nn.Module]()
        for module in modules:  # each comes before those inside it
            if module not in within_sealed and (cause := self._why_a_hole(module)):
                found[module] = cause
                within_sealed.update(module.modules() if cause in SEALED else ())
        self._blamed = {module: blame for module, blame in self._blamed.items() if module in found}
        return found

    def _why_a_hole(self, module: nn.Module) -> str | None:
        blame = self._blamed.get(module)
        if blame and (blame.helpers, blame.token) == (helpers_of(module), self._host.token()):
            return blame.cause
        host = self._host
        patch = patch_on(host, module, self.snapshot.packages, is_root=False)
        if module in self._blocks:
            is_only_offloaded = host.fetches_weights(module) and not any(vars(module)[name] for name in HOOK_TABLES)
            return OWN_BLOCK if is_only_offloaded else patch or OWN_BLOCK
        return PACKED if is_packed(host, module, self._is_offloaded) else patch

    @functools.cached_property
    def _is_offloaded(self) -> bool:
        return self._module is not None and self._host.fetches_weights(self._module)

    def blame(self, module: nn.Module, cause: str) -> bool:
        """Makes it a hole from the next call on, until it holds other helpers. False if it cannot be one."""
        if module is self._module or not any(module is each for _, each in self.snapshot.modules):
            return False
        self._blamed[module] = _Blame(cause, helpers_of(module), self._host.token())
        return True

    def trust(self, code: types.CodeType, namespace: dict[str, Any]) -> Trust:
        return self._host.trust(code, namespace, self.snapshot.packages)

    def watch_globals(self, code: types.CodeType, namespace: dict[str, Any], trust: Trust) -> None:
        if id(code) not in self._code_seen:
            self._code_seen[id(code)] = (code, namespace, trust)
            self._add_globals(code, namespace, trust)

    def refuse_patches(self) -> None:
        """Those that cannot be holes."""
        if self.snapshot.unwatchable:
            raise Ineligible(self.snapshot.unwatchable)
        root = self._module
        if root is not None and (cause := patch_on(self._host, root, self.snapshot.packages, is_root=True)):
            raise Ineligible(cause)
        for module, cause in self._find_holes().items():  # the code that ran may have led to more modules
            if module not in self.snapshot.in_holes and module not in self._blamed:
                self._refresh()
                raise Unsettled(cause)

    def refuse_costly_holes(self, inputs: list[Tensor]) -> None:
        causes = [cause for cause in self.holes.values() if cause not in SEALED]
        holes, modules = len(causes), len(self.snapshot.modules)
        is_costly = holes * modules > MOST_CHECKS_ON_A_GPU or holes > max(1, MOST_HOLES_ON_A_GPU * modules)
        if is_costly and not all(tensor.is_cpu for tensor in inputs):
            raise Ineligible(f"{holes} of its layers are patched, the first because {causes[0]}")

    def refuse_offloaded_weights(self, inputs: list[Tensor]) -> None:
        """The host uploads them a layer at a time, where a graph would hold them all at once."""
        own = [module for _, module in self.snapshot.modules if module not in self.snapshot.in_holes]
        weights = (weight for module in own for weight in module.parameters(recurse=False))
        matrices = (each for each in weights if each.dim() > 1 and each.shape[0] > 1)
        if not all(tensor.is_cpu for tensor in inputs) and any(each.is_cpu for each in matrices):
            raise Ineligible("some of its weights are offloaded to the CPU")

    def _take_snapshot(self) -> None:
        in_holes = {each for hole in self.holes for each in hole.modules() if each is not self._module}
        sealed = {each for hole, cause in self.holes.items() if cause in SEALED for each in hole.modules()} & in_holes
        self.snapshot = snapshot = Snapshot(self._host, in_holes, sealed)
        snapshot.fingerprint.append([cause in SEALED for cause in self.holes.values()])
        self._globals_seen: set[tuple[int, str]] = set()
        if self._module is not None:
            snapshot.add_root(self._module)
        if self._function is not None:
            snapshot.packages.add(package_of(getattr(innermost(self._function), "__module__", None)))
            snapshot.add((self._function,), 0, "")
        for code, namespace, trust in self._code_seen.values():
            self._add_globals(code, namespace, trust)
        self._update_weights = self._host.weight_updater([each for _, each in snapshot.modules if each not in in_holes])

    def _add_what_it_reads_in_holes(self, code: types.CodeType) -> None:
        """By name, since nothing shows whose attribute the code reads."""
        read, optional = bytecode.attributes_of_others(code)
        unread = _BOOKKEEPING | self._host.ignored_attributes
        for path, module in [each for each in self.snapshot.modules if each[1] in self.snapshot.in_holes]:
            pending = [*read, *optional]
            for name in pending:
                if (id(module), name) in self._globals_seen or name in unread:
                    continue
                if name in vars(module) or name in optional:
                    self._globals_seen.add((id(module), name))
                    self.snapshot.add(Attributes(vars(module)), name, f"{path}.{name}")
                member = getattr(type(module), name, None)
                method = getattr(getattr(member, "fget", member), "__code__", None)
                if method and member is not getattr(nn.Module, name, None):
                    self._globals_seen.add((id(module), name))
                    pending += method.co_names

    def _add_globals(self, code: types.CodeType, namespace: dict[str, Any], trust: Trust) -> None:
        reads_data = trust is Trust.MODEL
        if self.holes:
            self._add_what_it_reads_in_holes(code)
        for chain in bytecode.global_chains(code):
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
