"""Only `patch_image_processor` is here."""
