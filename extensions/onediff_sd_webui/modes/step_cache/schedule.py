"""Decides on which steps a UNet's whole graph runs, and on which its shallow one does.

The idea is DeepCache's (Ma et al., CVPR 2024).
"""

from collections.abc import Sequence

from torch import Tensor

from ..base import Step
from ..few_steps import FEW_STEPS, has_few_steps
from .tracks import CROWDED, Call, SamplingPass

# What the graphs and the director tell each other.
IS_SPLIT, FOLLOWS_NOISE, COMMUNICATES = "is split", "follows noise", "communicates"
NOISY = (
    "the step cache is off because the sampler adds fresh noise, or its steps are too large; "
    "choose one that is neither ancestral nor SDE, with about 20 steps"
)


def answer(latents: int, timestep: int, guides: Sequence[int], steps_per_full_step: int, step: Step) -> list[Tensor]:
    """The first three are positions among the inputs."""
    step.state[IS_SPLIT] = True
    if step.state.get(COMMUNICATES):
        return step.run_full()
    if has_few_steps(step.sampling.steps):
        step.tell(FEW_STEPS)
        return step.run_full()
    sampling, inputs = step.state.setdefault("sampling", SamplingPass()), step.inputs
    conditions = [each for position, each in enumerate(inputs) if position not in (latents, timestep, *guides)]
    call = Call(step.source, inputs[latents], inputs[timestep], conditions, [inputs[each] for each in guides])
    track = sampling.follow(call, step.sampling.word, adds_noise=step.sampling.adds_noise)
    features = sampling.features(track, steps_per_full_step) if track else None
    if track is None or (sampling.is_noisy and not step.state.get(FOLLOWS_NOISE)):
        step.tell(NOISY if track else CROWDED)
    if features is not None:
        return step.run_shortcut([features])
    outputs = step.run_full()
    if track is not None:
        sampling.keep(track, outputs[-1])
    return outputs
