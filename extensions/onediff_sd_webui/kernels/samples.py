"""Random operands for a kernel's trial."""

from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, int, int, int]
TYPICAL: Shape = (2, 640, 64, 64)  # a layer of SDXL
AWKWARD: tuple[Shape, ...] = ((3, 96, 7, 13), (1, 1280, 1, 5))


class Sampler(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    dtype: torch.dtype
    device: torch.device

    def __call__(self, *sides: int) -> Tensor:
        return torch.randn(sides, device=self.device).to(self.dtype)

    def image(self) -> Tensor:
        return self(self.batch, self.height, self.width, self.channels).permute(0, 3, 1, 2) + 1

    def tokens(self) -> Tensor:
        return self(self.batch, self.height * self.width, self.channels)

    def vector(self) -> Tensor:
        return self(self.channels)
