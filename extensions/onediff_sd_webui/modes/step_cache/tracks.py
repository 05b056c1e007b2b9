"""Finds the earlier calls that a call continues.

A model is not told which image or prompt a call belongs to, so a call gets only what was kept from calls that it
plainly continues: the same sampling pass and model, a timestep that has not turned back, similar latents, ControlNet
residuals within a factor of two in size, and all other inputs equal. So cond and uncond never share a forecast.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...weights.equality import are_equal

MAX_TRACKS = 6  # cond and uncond apart, AND prompts, and prompts that alternate
CROWDED = f"the step cache is off because a step has over {MAX_TRACKS} calls, as with tiles"
_LEAST_LIKENESS = 0.5  # the cosine between one image's latents on two steps; unrelated noise gives 0
_LEAST_LIKENESS_ON_STEP_TWO = 0.9
_MOST_NEWS = 0.95  # the share of a step's change that the step before does not foretell; fresh noise gives 1
_FIRST_GAP = 2  # short, since one full step alone shows no trend
_FARTHEST_AHEAD = 2.0  # in distances between the last two full steps


class Call(NamedTuple):
    source: Hashable  # the graph and the state of its weights
    latents: Tensor
    timestep: Tensor
    conditions: Sequence[Tensor]
    guides: Sequence[Tensor] = ()  # such as ControlNet's residuals, which are new on each step


class Kept(NamedTuple):
    values: Tensor
    step: int
    timestep: float


@dataclasses.dataclass(eq=False)
class Track:
    """The calls for one batch of images under one prompt."""

    source: Hashable
    conditions: list[Tensor]
    latents: list[Tensor]  # of the last three steps
    first_step: int
    last_step: int
    strength: float  # of its guides
    calls_since_full: int = 0
    kept: list[Kept] = dataclasses.field(default_factory=list)  # from the last three full calls
    notes: dict[str, Any] = dataclasses.field(default_factory=dict)  # whatever else a way of skipping keeps


class SamplingPass:
    """One thread's way from noise to an image. Steps are counted by distinct timesteps."""

    step: int
    timestep: float
    _is_crowded: bool
    _rises: bool

    def __init__(self, *, may_rise: bool = False) -> None:
        """`may_rise`: the model may count its time upwards, as some transformers do."""
        self._may_rise = may_rise
        self._word: Hashable = None
        self._last_timestep: Tensor | None = None  # held, so that no later schedule gets its address
        self._start()

    @property
    def is_noisy(self) -> bool:
        """Whether its sampler adds noise. One step may only look like that."""
        return len(self._noisy_steps) > 1

    def follow(self, call: Call, host_word: Hashable, *, adds_noise: bool = False) -> Track | None:
        """The call's track. None when there are too many to tell apart."""
        now = float(call.timestep.max())
        word = _schedule_of(call.timestep) if host_word is None else host_word
        if self._may_rise and self.step == 0 and now != self.timestep:
            self._rises = now > self.timestep
        if word != self._word or not (now >= self.timestep if self._rises else now <= self.timestep):
            self._start()
        self.step += now != self.timestep
        self._word, self.timestep, self._last_timestep = word, now, call.timestep
        if self._is_crowded:
            return None
        strength = float(sum(each.abs().sum(dtype=torch.float32) for each in call.guides[:1]))
        track = self._continued_by(call, strength) or self._new_track(call)
        if track is not None:
            earlier = track.latents[-2:] if track.last_step < self.step else track.latents[:-1]
            track.latents, track.last_step = [*earlier, call.latents.to(torch.float32, copy=True)], self.step
            track.strength = strength
            self._tracks.append(self._tracks.pop(self._tracks.index(track)))
            if adds_noise and self.step > 1:  # from when the latents could show it, though a strong drift may hide it
                self._noisy_steps.add(self.step)
        return track

    def sees_noise(self, track: Track) -> bool:
        """Whether the sampler may have added some since the last call. Old features would leave it in the picture."""
        if not self.is_noisy and _has_fresh_noise(track.latents):
            self._noisy_steps.add(self.step)
        return self.is_noisy or self.step in self._noisy_steps

    def is_due(self, track: Track, steps_per_full_step: int) -> bool:
        """Asked once for each call. A second-order sampler makes two calls for a timestep."""
        track.calls_since_full += 1
        gap = steps_per_full_step if len(track.kept) > 1 else _FIRST_GAP
        return not track.kept or max(track.calls_since_full, self.step - track.kept[-1].step) >= gap

    def features(self, track: Track, steps_per_full_step: int) -> Tensor | None:
        """None when they are due to be computed."""
        if not track.kept or self.sees_noise(track) or self.is_due(track, steps_per_full_step):
            return None
        return extrapolated(track.kept, self.timestep)

    def keep(self, track: Track, values: Tensor) -> None:
        track.calls_since_full = 0
        earlier = [each for each in track.kept if each.step < self.step]
        track.kept = [*earlier[-2:], Kept(values, self.step, self.timestep)]

    def _start(self) -> None:
        self._tracks: list[Track] = []  # the latest to be called is last
        self._noisy_steps: set[int] = set()
        self.step, self.timestep, self._is_crowded, self._rises = -1, math.inf, False, False

    def _continued_by(self, call: Call, strength: float) -> Track | None:
        """Where two fit, as with equal prompts under different patches, the calls are taken to keep their order."""
        # Within the step on which a track began, another call is another tile, not a sampler's second look.
        tracks = [each for each in self._tracks if each.source == call.source and each.first_step < self.step]
        tracks = [each for each in tracks if each.strength / 2 <= strength <= each.strength * 2]
        same = are_equal([list(zip(each.conditions, call.conditions, strict=True)) for each in tracks])
        alike = {each: _likeness(each.latents[-1], call.latents) for each, ok in zip(tracks, same, strict=True) if ok}
        fitting = [each for each in alike if alike[each] >= _LEAST_LIKENESS]
        waiting = [each for each in fitting if each.last_step < self.step]
        if not waiting and len(fitting) > 1 and _are_twins(fitting):
            return fitting[0]
        return max(waiting or fitting, key=alike.__getitem__, default=None)

    def _new_track(self, call: Call) -> Track | None:
        if len(self._tracks) == MAX_TRACKS and self._tracks.pop(0).last_step == self.step:
            self._tracks, self._is_crowded = [], True
            return None
        conditions = [each.clone() for each in call.conditions]
        self._tracks.append(Track(call.source, conditions, [], self.step, self.step, 0.0))
        return self._tracks[-1]


def extrapolated(known: Sequence[Kept], timestep: float) -> Tensor:
    """Along the polynomial through them, in Lagrange's form."""
    last = known[-1]
    if len(known) == 1:
        return last.values
    stride = last.timestep - known[-2].timestep
    timestep = last.timestep + stride * min((timestep - last.timestep) / stride, _FARTHEST_AHEAD)
    total = last.values.clone()
    for point in known[:-1]:  # as differences, which half precision holds better
        others = (each.timestep for each in known if each is not point)
        total.add_(point.values - last.values, alpha=math.prod((timestep - t) / (point.timestep - t) for t in others))
    return total


def _are_twins(tracks: Sequence[Track]) -> bool:
    """Whether they had the same latents on the step before, and so are no tiles."""
    return all(len(each.latents) > 1 and torch.equal(each.latents[-2], tracks[0].latents[-2]) for each in tracks)


def _schedule_of(timestep: Tensor) -> Hashable:
    """`for t in timesteps` gives views, and diffusers makes a new `timesteps` for each image."""
    storage = timestep.untyped_storage()
    is_one_of_many = not any(timestep.stride()) and storage.nbytes() > timestep.element_size()
    return storage.data_ptr() if is_one_of_many else None


def _likeness(before: Tensor, now: Tensor) -> float:
    """That of the image in the batch that changed most."""
    return float(torch.cosine_similarity(before.flatten(1).float(), now.flatten(1).float()).min())


def _has_fresh_noise(latents: Sequence[Tensor]) -> bool:
    """Whether the sampler added some, as ancestral and SDE samplers do. The scale of the latents says nothing."""
    moves = latents[-1] != latents[0]  # unlike an inpainting model's mask and image
    if not moves.any():
        return False
    latents = [each * moves for each in latents]
    if len(latents) < 3:
        return _likeness(latents[0], latents[-1]) < _LEAST_LIKENESS_ON_STEP_TWO
    oldest, last, now = (each.flatten(1) for each in latents)
    change = _beside(now, last)
    return bool(_beside(change, _beside(oldest, last)).norm() > _MOST_NEWS * change.norm())


def _beside(x: Tensor, direction: Tensor) -> Tensor:
    """The part of each row that is at right angles to `direction`."""
    length = direction.square().sum(1, keepdim=True).clamp_min(1e-20)
    return x - direction * ((x * direction).sum(1, keepdim=True) / length)
