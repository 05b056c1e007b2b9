"""Most of a model runs only on some steps."""
