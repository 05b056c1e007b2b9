"""diffusers' own image processor gives the same pictures."""


def patch_image_prcessor(processor: object) -> None:
    """Does nothing. The name is spelled as scripts import it."""
