"""Forecasts a UNet's result under an ancestral or SDE sampler, whose fresh noise makes old features useless.

What still holds is the clean picture that the last full call saw. The forecast keeps it, and moves it by a share of the
new noise, at a few scales. Those shares are fitted to each full call.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_SCALES = (1, 4, 16)  # latent pixels
_RIDGE = 1e-4


class Noised(NamedTuple):
    """Latents as `clean + sigma * noise`, in fp32."""

    x: Tensor
    sigma: float
    predicts_v: bool

    @classmethod
    def of(cls, latents: Tensor, timestep: float, sigmas: Tensor, predicts_v: bool) -> "Noised":
        below = min(max(int(timestep), 0), len(sigmas) - 2)
        low, high = sigmas[below : below + 2].tolist()
        sigma = low * (high / low) ** min(max(timestep - below, 0), 1)
        return cls(latents * (1 + sigma**2) ** 0.5, sigma, predicts_v)

    def clean(self, output: Tensor) -> Tensor:
        of_x, of_output = self._shares()
        return of_x * self.x - of_output * output.float()

    def output(self, clean: Tensor) -> Tensor:
        of_x, of_output = self._shares()
        return (of_x * self.x - clean) / of_output

    def _shares(self) -> tuple[float, float]:
        variance = 1 + self.sigma**2
        return (1 / variance, self.sigma / variance**0.5) if self.predicts_v else (1.0, self.sigma)


class Denoised:
    def __init__(self, noised: Noised, output: Tensor, earlier: "Denoised | None") -> None:
        self._noised, self._clean = noised, noised.clean(output)
        self._shares = output.new_zeros(len(_SCALES), dtype=torch.float32)
        if earlier is not None:
            news = earlier._news(noised).flatten(1)
            products = news @ news.T
            damped = products + torch.diag(_RIDGE * products.diagonal() + 1e-12)
            wanted = news @ (self._clean - earlier._clean).flatten()
            self._shares = torch.linalg.solve(damped.cpu(), wanted.cpu()).to(output.device)

    def forecast(self, noised: Noised) -> Tensor:
        return noised.output(self._clean + torch.tensordot(self._shares, self._news(noised), 1))

    def _news(self, noised: Noised) -> Tensor:
        """What the latents hold beyond the old noise that an ancestral step leaves in them, at each scale."""
        left = (noised.sigma / self._noised.sigma) ** 2
        news = noised.x - self._clean - left * (self._noised.x - self._clean)
        coarse = (functional.avg_pool2d(news, min(scale, *news.shape[2:])) for scale in _SCALES)
        return torch.stack([functional.interpolate(each, news.shape[2:], mode="bilinear") for each in coarse])
