"""The first step of a model that has no verdict: makes it, finds what may be repeated, and has that compared.

If the step is too long or not repeatable, the first repeatable block that reads the image is compared instead. Without
such a block the usual engine stays. Layers that ran before the deciding block stay on the usual engine.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from ..capture.canonical import tensors_in
from ..graph.nodes import Ineligible
from ..reporting import stats
from .contest import LONGEST_STEP, Contest, TooLong, usual_for
from .executable import Executable
from .job import Job
from .region import Region
from .rehearsal import Lap, Rehearsal
from .repeatable import OwnCodeWatch, has_pure_routes
from .routes import Scope
from .verdicts import USUAL, Verdict

_FAILURES = (Ineligible, RuntimeError, MemoryError)  # such as running out of memory; a Cancel is none of them


class _Decided(BaseException):
    """Ends the model's own code, which ran only to reach a block."""


class Hearing:
    """It sees each call of a region until it has given `settle` a verdict. The call that decides gives its pixels."""

    def __init__(self, job: Job, blocks: Collection[nn.Module], settle: Callable[[Verdict], None]) -> None:
        self.thread = threading.get_ident()
        self._job, self._blocks, self._settle = job, blocks, settle
        self._in_blocks = {each for block in blocks for each in block.modules()}
        self._answered: dict[Region, list[Executable]] = {}  # by graphs alone
        self._called: set[Region] = set()
        self._watch: OwnCodeWatch | None = None
        self._is_pure = True  # of all regions so far
        self._awaits_the_step = self._is_rehearsing = self._is_probing = self._is_over = False
        self._has_a_root = False

    def call_model(self, root: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        job, self._has_a_root = self._job, True
        if (rehearsal := self._rehearsal_of(root, args, kwargs)) and root.scope is Scope.TRANSFORMER:
            self._watch = OwnCodeWatch(job, root, rehearsal)
        forget = job.report.mark()
        with self._watch.looking() if self._watch else contextlib.nullcontext():
            result = self._answer(root, args, kwargs)
        if self._is_over or not self._answered:  # without a graph there is nothing to compare, as yet
            return result
        verdict = self._guarded(rehearsal, lambda: self._compare_step(root, rehearsal))  # type: ignore[arg-type]
        if not self._changes_course(verdict):
            return result
        assert rehearsal is not None
        del result
        forget()
        rehearsal.rewind()
        return root.step_anew(job, args, kwargs)

    def call_part(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._is_rehearsing:
            return region.answer(self._job, args, kwargs)
        with self._watch.looking_away() if self._watch else contextlib.nullcontext():
            return self._call_part(region, args, kwargs)

    def _call_part(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        job, early = self._job, tuple(each.name for each in self._answered)
        if not self._has_a_root and region in self._called and (region.scope is Scope.BLOCK or not self._blocks):
            self._changes_course(self._unmeasured())  # the second step has begun
        self._called.add(region)
        is_wanted = not (self._awaits_the_step or self._is_over) and self._stands_for_the_step(region, args, kwargs)
        rehearsal, forget = self._rehearsal_of(region, args, kwargs) if is_wanted else None, job.report.mark()
        result = self._answer(region, args, kwargs)
        if rehearsal is None or self._is_over or region not in self._answered or not has_pure_routes(region):
            return result
        verdict = self._guarded(rehearsal, lambda: self._compare_block(region, rehearsal))
        if self._is_probing:
            raise _Decided(verdict)
        if self._awaits_the_step or not self._changes_course(verdict, early):
            return result
        del result
        forget()
        rehearsal.rewind()
        return region.answer(job, args, kwargs)

    def _answer(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runs, eager_calls = self._job.report.graph_runs, stats().eager_calls
        result = region.answer(self._job, args, kwargs)
        is_whole = not region.is_divided and stats().eager_calls == eager_calls
        if is_whole and self._job.report.graph_runs > runs:
            self._answered[region] = own = [each for each in region.executables if each.key in self._job.report.keys]
            for executable in own:
                if executable.subject == self._job.settings.subject and not self._job.may_step_aside:
                    executable.measured = self._job.measured  # an earlier job may have made it
        if region.scope is not Scope.TRANSFORMER:
            self._is_pure = self._is_pure and is_whole and has_pure_routes(region)
        return result

    def _stands_for_the_step(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A block, or a layer of a divided one, that reads the image."""
        is_inside = region.module in self._in_blocks
        return not self._blocks or (is_inside and any(each.dim() > 2 for each in tensors_in((args, kwargs))))

    def _compare_step(self, root: Region, rehearsal: Rehearsal) -> Verdict:
        rehearsal.given.put_back()
        if not self._is_pure or (self._watch and not self._watch.left_no_state()):
            return self._unmeasured()
        contest = Contest(self._job, functools.partial(self._lap, root, rehearsal), self._executables(), is_step=True)
        if self._watch:  # its first block has shown that it is short
            return contest.verdict()
        is_on_a_cpu = all(each.type == "cpu" for each in rehearsal.given.devices)  # where a cold call is no slower
        if not is_on_a_cpu or sum(each.first_seconds for each in self._executables()) <= LONGEST_STEP:
            with contextlib.suppress(TooLong):
                return contest.verdict(LONGEST_STEP)
        return self._probe(root, rehearsal)

    def _probe(self, root: Region, rehearsal: Rehearsal) -> Verdict:
        """Runs a model that is one graph in its own code, as far as the first block that can be compared."""
        verdict = self._unmeasured()
        self._job.follow(USUAL)
        self._job.memory.channels_last.restore()
        try:
            self._is_probing, self._is_rehearsing = True, False
            if self._blocks:
                rehearsal.run(lambda args, kwargs: root.__wrapped__(*args, **kwargs))
        except _Decided as decided:
            verdict = decided.args[0]
        finally:
            self._is_probing = False
            for region in self._called:
                region.forget()
                self._answered.pop(region, None)
        return verdict._replace(lineup=verdict.lineup._replace(captures=False))

    def _compare_block(self, block: Region, rehearsal: Rehearsal) -> Verdict:
        lap = functools.partial(self._lap, block, rehearsal)
        self._job.follow(USUAL._replace(captures=False))
        is_long = (min(lap().whole for _ in range(2)) * len(self._blocks) > LONGEST_STEP) if self._watch else False
        self._awaits_the_step = self._watch is not None and self._watch.is_clean and self._is_pure and not is_long
        if self._awaits_the_step:
            return self._unmeasured()
        verdict = Contest(self._job, lap, self._answered[block], is_step=False).verdict(math.inf)
        return verdict._replace(lineup=verdict.lineup._replace(captures=verdict.lineup.captures and not is_long))

    def _lap(self, region: Region, rehearsal: Rehearsal) -> Lap:
        return rehearsal.run(functools.partial(region.answer, self._job))

    def _guarded(self, rehearsal: Rehearsal | None, compare: Callable[[], Verdict]) -> Verdict:
        """A comparison that fails costs the user nothing but its verdict."""
        was_rehearsing, self._is_rehearsing = self._is_rehearsing, True
        try:
            with contextlib.suppress(*_FAILURES), contextlib.ExitStack() as undo:
                if rehearsal is not None:
                    undo.enter_context(rehearsal.unnoticed())
                    return compare()
            return self._unmeasured()
        finally:
            self._is_rehearsing = was_rehearsing

    def _changes_course(self, verdict: Verdict, early: tuple[str, ...] = ()) -> bool:
        """Settles it. Returns whether the call that has just been made lacks that verdict's pixels."""
        is_other = verdict.lineup[:2] not in (USUAL[:2], self._unmeasured().lineup[:2])
        self._is_over = True
        self._settle(verdict._replace(early=early) if is_other else verdict)
        return is_other

    def _unmeasured(self) -> Verdict:
        return Verdict(usual_for(self._executables()))

    def _executables(self) -> list[Executable]:
        return [each for executables in self._answered.values() for each in executables]

    def _rehearsal_of(self, region: Region, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Rehearsal | None:
        with contextlib.suppress(*_FAILURES):
            return None if region.module is None else Rehearsal(self._job, region.module, args, kwargs)
        return None
