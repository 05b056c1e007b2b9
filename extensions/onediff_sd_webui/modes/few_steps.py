"""When an image has too few steps to skip any, which the step cache and the presets both ask. It imports no torch."""

FEWEST_STEPS = 10
FEW_STEPS = f"the step cache is off because the image has fewer than {FEWEST_STEPS} steps, and needs each of them"


def has_few_steps(steps: int | None) -> bool:
    return steps is not None and steps < FEWEST_STEPS
