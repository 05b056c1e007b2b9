"""The ways of skipping that need no graph of the whole model, and so work under ControlNet and other patches."""

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...capture.canonical import tensors_in
from ...capture.collectives import collectives_so_far, has_ranks
from ...capture.host import Sampling
from ...capture.structure import empty_in, flatten, layouts_of, rebuild
from ...graph.ambient import plain_torch
from ...graph.nodes import LATENTS, TIMESTEP, Ineligible
from ..base import Director, ModelCall
from ..few_steps import FEW_STEPS, has_few_steps
from .denoised import Denoised, Noised
from .mode import Pace
from .schedule import COMMUNICATES, FOLLOWS_NOISE, IS_SPLIT, NOISY
from .tracks import CROWDED, Call, SamplingPass, Track, extrapolated

_SHORTEST_STACK = 3  # blocks; shorter ones only refine the text or the noise
_VALUES_WATCHED = 1 << 18  # of the first block's result, at most
_PATCHED = "the step cache is off because a patch keeps the UNet's deep layers from being skipped"
_WATCHED = "the step cache is off because other code reads the results of the blocks that it would skip"
_AMONG_RANKS = "the step cache is off because several processes share each step, and might skip different ones"
_RESTLESS = "the step cache is off because this model's first block changes too much from step to step"


def director_for(call: ModelCall, pace: Pace) -> Director | None:
    sampling, found = call.host.sampling(), _as_a_call(call)
    call.state[FOLLOWS_NOISE] = call.state[IS_SPLIT] = False
    if found is None:
        return None
    if has_few_steps(sampling.steps):
        call.tell(FEW_STEPS)
        return None
    if call.is_watched:
        call.tell(_WATCHED)
        return None
    if has_ranks() and _communicates(call.state, sampling):
        call.tell(_AMONG_RANKS)
        return None
    steps = call.state.setdefault("calls", SamplingPass(may_rise=call.is_transformer))
    if (track := steps.follow(found, sampling.word, adds_noise=sampling.adds_noise)) is None:
        call.tell(CROWDED)
        return None
    return (_TransformerCall if call.is_transformer else _UNetCall)(call, pace, sampling, steps, track)


def _communicates(state: dict[str, Any], sampling: Sampling) -> bool:
    """From one call of an image to the next. Its first call is never skipped, so every rank knows in time."""
    count = collectives_so_far()
    word, before = state.get("collectives", (sampling.word, count))
    state["collectives"] = sampling.word, count
    state[COMMUNICATES] = state.get(COMMUNICATES) or (word == sampling.word and count != before)
    return bool(state[COMMUNICATES])


def _as_a_call(call: ModelCall) -> Call | None:
    given, host = dict(call.arguments), call.host
    names = [next(filter(given.__contains__, host.parameters[role]), None) for role in (LATENTS, TIMESTEP)]
    latents, timesteps = (list(tensors_in(given.pop(name, None))) for name in names)  # type: ignore[arg-type]
    if not (latents and timesteps):
        return None
    steady = {name: value for name, value in given.items() if not any(word in name for word in host.per_step_words)}
    guides = [value for name, value in given.items() if name not in steady and name != "transformer_options"]
    conditions = list(tensors_in(steady))
    plain = [value for value in steady.values() if isinstance(value, (int, float, str))]
    source = call.source(), layouts_of([*latents, *conditions]), tuple(plain)
    joined = latents[0] if len(latents) == 1 else torch.cat([each.flatten() for each in latents])[None]
    return Call(source, joined, timesteps[0], conditions, list(tensors_in(guides)))


class _DirectedCall:
    """Notes the form of each region's result, so that a skipped one can be given a stand-in."""

    def __init__(self, call: ModelCall, pace: Pace, sampling: Sampling, steps: SamplingPass, track: Track) -> None:
        self.has_skipped = False
        self._call, self._pace, self._sampling, self._steps, self._track = call, pace, sampling, steps, track
        self._notes = track.notes
        self._forms: dict[Any, Any] = track.notes.setdefault("forms", {})
        self._fillers: dict[Any, Tensor] = {}
        self._is_last = steps.step + 1 == sampling.steps

    def _run(self, name: str, run: Callable[[], Any], given: Any) -> Any:
        inputs = list({id(each): each for each in tensors_in(given)}.values())
        key, result = (name, layouts_of(inputs)), run()
        with contextlib.suppress(Ineligible):
            tensors, (_, _, (_, outline)) = flatten((inputs, result))
            self._forms[key] = outline, layouts_of(tensors[len(inputs) :])
        return result

    def _skip(self, name: str, run: Callable[[], Any], given: Any, filler: float | Tensor) -> Any:
        inputs = list({id(each): each for each in tensors_in(given)}.values())
        if (form := self._forms.get((name, layouts_of(inputs)))) is None:
            return run()
        self.has_skipped = True
        if isinstance(filler, Tensor):
            return rebuild(form[0], [*inputs, empty_in(form[1][0]).copy_(filler)])
        for layout in set(form[1]) - self._fillers.keys():
            self._fillers[layout] = empty_in(layout).fill_(filler if layout[2].is_floating_point else 0)
        return rebuild(form[0], [*inputs, *(self._fillers[layout].data for layout in form[1])])


class _TransformerCall(_DirectedCall):
    """Where the first block's result has barely moved, the others are skipped and the model's result is extrapolated.

    The test is that of ParaAttention's first-block cache. Only results are kept, since a video's hidden states take
    gigabytes.
    """

    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        is_noisy, is_due = (
            self._steps.sees_noise(self._track),
            self._steps.is_due(self._track, self._pace.steps_per_full_step),
        )
        self._may_skip = len(self._track.kept) > 1 and not (is_noisy or is_due or self._is_last)
        self._skips = False
        self._names: list[str] = []
        self._added: Tensor | None = None
        if self._steps.is_noisy:
            self._call.tell(NOISY)

    def call_region(self, name: str, is_block: bool, run: Callable[[], Any], given: Any) -> Any:
        if not is_block:
            return run()
        if self._skips:
            return self._skip(name, run, given, 0.0)
        self._names.append(name)
        if self._added is not None or name != self._notes.get("head"):
            return self._run(name, run, given)
        before = {each.shape: _watched(each) for each in reversed(list(tensors_in(given)))}  # it may write to them
        result = self._run(name, run, given)
        moved = [_watched(each) - before.get(each.shape, 0) for each in tensors_in(result)]
        self._added, earlier = torch.cat(moved), self._notes.get("added")
        if self._may_skip and earlier is not None:
            self._skips = bool((self._added - earlier).abs().sum() < self._pace.most_movement * earlier.abs().sum())
        return result

    def finish(self, result: Any) -> Any:
        try:
            tensors, outline = flatten(result)
        except Ineligible:
            return result
        if self._skips:
            self._notes["has skipped"] = True
            line = self._track.kept[-2:]  # a parabola overshoots over long gaps
            parts = extrapolated(line, self._steps.timestep).split([each.numel() for each in tensors])
            forecast = (
                torch.empty_like(own).copy_(new.view(own.shape)) for own, new in zip(tensors, parts, strict=True)
            )
            return rebuild(outline, list(forecast))
        self._steps.keep(self._track, torch.cat([each.flatten().float() for each in tensors]))
        self._notes.update(added=self._added, head=self._notes.get("head") or _head_among(self._names))
        if self._is_last and not (self._notes.get("has skipped") or self._steps.is_noisy):
            self._call.tell(_RESTLESS)
        return result


def _watched(hidden: Tensor) -> Tensor:
    return hidden.flatten()[:: hidden.numel() // _VALUES_WATCHED | 1].to(torch.float32, copy=True)


def _head_among(names: list[str]) -> str | None:
    stacks = [name.rstrip("0123456789") for name in names]
    depths = collections.Counter(stacks)
    least = min(_SHORTEST_STACK, max(depths.values(), default=0))
    return next((name for name, stack in zip(names, stacks, strict=True) if depths[stack] >= least), None)


class _UNetCall(_DirectedCall):
    """Under fresh noise, its whole result is forecast. Otherwise, where it runs block by block, its deep features are.

    Those are the result that meets the last skip connection. The blocks before give NaN, which shows if it is used.
    """

    def __init__(self, *context: Any) -> None:
        super().__init__(*context)
        steps, track, sigmas = self._steps, self._track, self._sampling.sigmas
        self._noised: Noised | None = None
        self._forecast: Tensor | None = None
        self._features: Tensor | None = None
        self._previous: Tensor | None = None  # the latest block's result
        self._join: Any = (
            (),
            None,
            None,
        )  # at the latest skip connection: the blocks before, its deep side, and `_previous`
        self._names: list[str] = []
        self._depth = 0
        with plain_torch():
            if sigmas is not None and track.latents[-1].dim() == 4 and (channels := self._notes.get("channels", 1)):
                latents = track.latents[-1][:, : channels if "channels" in self._notes else None]
                self._noised = Noised.of(latents, steps.timestep, sigmas(), self._sampling.predicts_v)
            self._call.state[FOLLOWS_NOISE] = self._noised is not None
            if not steps.sees_noise(track):
                self._features = (
                    steps.features(track, self._pace.steps_per_full_step) if self._notes.get("deep") else None
                )
            elif steps.is_noisy and self._noised is None:
                self._call.tell(NOISY)
            elif steps.is_noisy and "denoised" in self._notes and self._takes_a_skipping_turn():
                self._forecast = self._notes["denoised"].forecast(self._noised)

    def _takes_a_skipping_turn(self) -> bool:
        turn = self._notes["turn"] = self._notes.get("turn", -2) + 1
        return self._pace.skips_under_noise[turn % len(self._pace.skips_under_noise)] != "F" and not self._is_last

    def call_region(self, name: str, is_block: bool, run: Callable[[], Any], given: Any) -> Any:
        if self._forecast is not None:
            return self._skip(name, run, given, 0.0)
        if not is_block or self._depth:
            return self._run(name, run, given)
        deep = self._notes.get("deep", ())
        if self._features is not None and name in deep:
            return self._skip(name, run, given, self._features if name == deep[-1] else torch.nan)
        x, previous = next(tensors_in(given), None), self._previous
        if (
            x is not None
            and previous is not None
            and x.shape[2:] == previous.shape[2:]
            and x.shape[1] > previous.shape[1]
        ):
            self._join = list(self._names), x[:, : previous.shape[1]].clone(), previous
        # Where single layers are regions, those for the timestep and the first convolution always run.
        if x is not None and x.dim() == 4 and (self._names or x.shape != self._track.latents[-1].shape):
            self._names.append(name)
        self._depth += 1
        result = self._run(name, run, given)
        self._depth -= 1
        results = list(tensors_in(result))
        is_an_image = len(results) == 1 and results[0].dim() == 4 and results[0] is not x
        self._previous = results[0].clone() if is_an_image and self._features is None else None
        return result

    def finish(self, result: Any) -> Any:
        try:
            (output,), outline = flatten(result)
        except (Ineligible, ValueError):
            return None if self.has_skipped else result
        if self._forecast is not None and self.has_skipped:
            return rebuild(outline, [torch.empty_like(output).copy_(self._forecast)])
        if self.has_skipped:
            self._notes["is spoiled"] = not bool(output.isfinite().all())
            self._notes["deep"] = () if self._notes["is spoiled"] else self._notes["deep"]
            return None if self._notes["is spoiled"] else result
        self._keep_the_clean_picture(output)
        self._keep_the_features()
        return result

    def _keep_the_clean_picture(self, output: Tensor) -> None:
        """An inpainting model's latents have further channels. A model that also gives variances is not followed."""
        latents, noised = self._track.latents[-1], self._noised
        fits = output.shape == latents[:, : output.shape[1]].shape and output.dim() == 4
        self._notes["channels"] = output.shape[1] if fits else 0
        if noised is not None and fits and (self._steps.step < 2 or self._steps.sees_noise(self._track)):
            with plain_torch():
                own = noised._replace(x=noised.x[:, : output.shape[1]])
                self._notes["denoised"] = Denoised(own, output, self._notes.get("denoised"))

    def _keep_the_features(self) -> None:
        names, joined, features = self._join
        is_once_each = len(set(self._names)) == len(self._names)
        if (
            features is not None
            and is_once_each
            and not self._notes.get("is spoiled")
            and torch.equal(joined, features)
        ):
            self._notes["deep"] = names
            self._steps.keep(self._track, features)
            return
        self._notes["deep"] = ()
        if self._steps.step > 2 and not (self._call.state[IS_SPLIT] or self._steps.is_noisy):
            self._call.tell(_PATCHED)
