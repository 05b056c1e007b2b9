from torch.nn import functional


def attention_pytorch(q, k, v, heads, mask=None, **kwargs):
    q, k, v = (each.unflatten(2, (heads, -1)).transpose(1, 2) for each in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
