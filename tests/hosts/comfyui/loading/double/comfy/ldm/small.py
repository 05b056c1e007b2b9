"""It does with its layers all that ComfyUI's transformers do."""

from torch import nn
from torch.nn import functional

from .. import model_prefetch, ops
from .modules.attention import AttentionTensorContainer, optimized_attention

WIDTH, TEXT = 256, 64


class Block(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.norm, self.qkv = operations.LayerNorm(WIDTH), operations.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = operations.Linear(WIDTH, WIDTH), operations.Linear(WIDTH, WIDTH)

    def forward(self, x, transformer_options):
        weight, bias, receipt = ops.cast_bias_weight(self.norm, x, offloadable=True)
        normed = functional.layer_norm(x, (WIDTH,), weight, bias)
        ops.uncast_bias_weight(self.norm, weight, bias, receipt)
        q, k, v = self.qkv(normed).chunk(3, -1)
        operands = map(AttentionTensorContainer, (q, k, v.unflatten(2, (2, -1))))  # V's heads are split, as in SD3
        x += optimized_attention(*operands, 2, transformer_options=transformer_options)
        return x + ops.linear_input_act(self.down, self.up(x), "gelu_tanh")


class Transformer(nn.Module):
    def __init__(self, operations):
        super().__init__()
        self.text, self.out = operations.Linear(TEXT, WIDTH), operations.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(operations) for _ in range(3))

    def forward(self, x, timestep, context, transformer_options):
        x = x + self.text(context).mean(1, keepdim=True) * timestep
        queue = model_prefetch.make_prefetch_queue(list(self.blocks), x.device, transformer_options)
        for index, block in enumerate(self.blocks):
            model_prefetch.prefetch_queue_pop(queue, x.device, block)
            transformer_options["block_index"] = index
            x = block(x, transformer_options=transformer_options)
        model_prefetch.prefetch_queue_pop(queue, x.device, None)
        return self.out(x)
