"""The int8 layer of early 2026. Its weight is an ordinary parameter, and a LoRA is a second product beside it."""

import torch
from torch import nn

from .operations import ForgeWeights


class Linear(nn.Module, ForgeWeights):
    def __init__(self, plain):
        super().__init__()
        self.bias, self.weight_scale, self.lora_patches = plain.bias, float(plain.weight.abs().max() / 127), []
        self.weight = nn.Parameter((plain.weight / self.weight_scale).round().to(torch.int8), False)

    def forward(self, x):
        scale = x.abs().amax(-1, keepdim=True) / 127
        sums = torch._int_mm((x / scale).round().to(torch.int8).flatten(0, -2), self.weight.T)
        result = sums.unflatten(0, x.shape[:-1]) * (scale * self.weight_scale) + self.bias
        return result + sum(x @ down.T @ up.T for down, up in self.lora_patches)
