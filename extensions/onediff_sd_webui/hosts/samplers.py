"""k-diffusion's samplers, which the WebUIs and ComfyUI share."""


def adds_noise(function: object, eta: float | None) -> bool:
    """Whether it surely does. With a smaller `eta`, or for another sampler, only the latents can show it."""
    words = getattr(function, "__name__", "").split("_")
    return ("ancestral" in words or "sde" in words) and (eta or 0) >= 1
