"""Random arguments for the kernels between a transformer's matmuls."""

import torch


def random_parts(chance, dtype):
    """Arguments for both ops, with operands that are broadcast, strided or absent."""
    lead = [chance.randint(1, 5) for _ in range(chance.randint(1, 3))]
    width = chance.choice([8, 24, 128, 264, 3072, 8192] if len(lead) == 1 else [8, 40, 128, 520])

    def operand(width=width, kind=None, may_lack=True):
        sides = [chance.choice([1, side]) if may_lack else side for side in lead]
        made = torch.randn(*sides, 2 * width).to(kind or chance.choice([dtype, torch.float32]))
        return None if may_lack and chance.random() < 0.3 else made.chunk(2, -1)[chance.randint(0, 1)]

    def norm():
        eps, x = chance.choice([None, 1e-6, 1e-6]), operand(kind=dtype, may_lack=False)
        others = operand(), operand(), operand(), 1.0, operand(), operand(2 * width, torch.float32), -1.0
        return [x, eps, bool(eps) and chance.random() < 0.5, *others]

    terms = [[operand(kind=dtype, may_lack=False), activation, operand(), operand()] for activation in range(4)]
    return ([norm(), norm()], chance.randrange(len(lead))), (terms, -1)


def in_double(parts, axis):
    return [[each.double() if torch.is_tensor(each) else each for each in part] for part in parts], axis
