"""The only code that knows diffusers."""

TRAINED_MODEL = "google/ddpm-cifar10-32"
FLOW_MODEL = "small-flow"  # which is trained on the spot
