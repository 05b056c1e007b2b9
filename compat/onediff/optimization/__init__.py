"""Only `quant_optimizer` is here."""
