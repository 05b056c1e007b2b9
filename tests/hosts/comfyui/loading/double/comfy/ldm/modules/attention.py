from torch.nn import functional


class AttentionTensorContainer:
    __slots__ = ("tensor",)

    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        return self.tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


def attention_pytorch(q, k, v, heads, **kwargs):
    q, k, v = (each.view(len(q), -1, heads, q.shape[2] // heads).transpose(1, 2) for each in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def optimized_attention(*args, **kwargs):
    """Q, K and V come in containers."""
    override = kwargs["transformer_options"].get("optimized_attention_override")
    if hasattr(override, "container_function"):
        return override.container_function(*args, **kwargs)
    args = (*(each.take() for each in args[:3]), *args[3:])
    return override(attention_pytorch, *args, **kwargs) if override else attention_pytorch(*args, **kwargs)
