import torch
from torch import nn

from ..args import dynamic_args
from ..attention import attention_pytorch
from ..operations import Linear, RMSNorm, main_stream_worker, weights_manual_cast
from ..operations_mixed_precision import linear_input_act
from ..quant_ops import ck

WIDTH, HEADS, DEPTH = 128, 2, 3


class Block(nn.Module):
    """It fetches three of its norms' weights itself, for comfy-kitchen, and adds to its input."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = RMSNorm(WIDTH, 1e-6), RMSNorm(WIDTH, 1e-6)
        self.q_norm, self.k_norm = RMSNorm(WIDTH // HEADS, 1e-6), RMSNorm(WIDTH // HEADS, 1e-6)
        self.qkv, self.out = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH)
        self.up, self.down = Linear(WIDTH, 2 * WIDTH), Linear(2 * WIDTH, WIDTH)

    def forward(self, x, modulation, rope, transformer_options):
        scale, shift, gate = modulation
        gain, _, signal = weights_manual_cast(self.norm1, x)
        with main_stream_worker(gain, None, signal):
            normed = ck.rms_adaln(x, gain * (1 + scale) - 1, shift, 1e-6)
        normed = sum(dynamic_args.ref_latents, normed)
        q, k, v = self.qkv(normed).unflatten(2, (3, HEADS, -1)).unbind(2)
        q_gain, _, q_signal = weights_manual_cast(self.q_norm, q)
        k_gain, _, k_signal = weights_manual_cast(self.k_norm, k)
        with main_stream_worker(q_gain, None, q_signal), main_stream_worker(k_gain, None, k_signal):
            q, k = ck.rms_rope(q, k, rope, q_gain, k_gain, 1e-6)
        q, k, v = (each.flatten(2) for each in (q, k, v))
        x.addcmul_(self.out(attention_pytorch(q, k, v, HEADS, transformer_options=transformer_options)), gate)
        return linear_input_act(self.down, self.up(self.norm2(x)), "gelu_tanh", residual=x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.time, self.last = Linear(8, WIDTH), Linear(1, 3 * WIDTH), Linear(WIDTH, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, x, timestep, transformer_options):
        angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0.01, 1, WIDTH // HEADS // 2)
        rope = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
        x, modulation = self.first(x), self.time(timestep[:, None, None]).chunk(3, -1)
        for index, block in enumerate(self.blocks):
            transformer_options["block_index"] = index
            x = block(x, modulation, rope[None, :, None], transformer_options)
        return self.last(x)
