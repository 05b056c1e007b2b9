class dynamic_args:
    """How the WebUI hands images to a model. It replaces this list for each job."""

    ref_latents = ()
