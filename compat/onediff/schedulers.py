"""diffusers' own."""

from diffusers import EulerDiscreteScheduler

__all__ = ["EulerDiscreteScheduler"]
