"""How many graph calls a step makes in SD1's models, once other code has divided them into blocks and layers."""

RES_BLOCKS, TRANSFORMERS, UPSAMPLERS = 22, 16, 3
BLOCKS = RES_BLOCKS + TRANSFORMERS + UPSAMPLERS
BETWEEN_BLOCKS = 6  # the time embedding, the first convolution, three downsamplers and the output layers
DIVIDED_UNET = BLOCKS + BETWEEN_BLOCKS
# ResBlocks and transformers; the layers for the time, the hint and the latents; downsamplers; zero convolutions.
DIVIDED_CONTROL_MODEL = 10 + 7 + 3 + 3 + 13

_NARROWEST = 5  # transformers of the small UNet in which a single projection is too small for a graph


def with_divided_transformers(groups, projections, *, full_size=False):
    """Each transformer runs `groups` of layers, such as its feed-forward, and single `projections`."""
    with_projections = TRANSFORMERS if full_size else TRANSFORMERS - _NARROWEST
    return DIVIDED_UNET - TRANSFORMERS + TRANSFORMERS * groups + with_projections * projections


def with_patched_attention(runs=1, *, full_size=False):
    """One attention of each transformer is replaced by code that, in each of its `runs`, calls q, k, v and `to_out`.

    Around it are the other attention, the feed-forward, and the projections in and out.
    """
    return with_divided_transformers(2 + runs, 2 + 3 * runs, full_size=full_size)
