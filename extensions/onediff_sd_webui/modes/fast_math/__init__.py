"""Matmuls in less precision: summed in fp16 on an RTX card, or in bf16 on a CPU."""
