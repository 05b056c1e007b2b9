"""SiliconFlow's import names, answered by onediff-sd-webui. This package is independent of SiliconFlow."""

import importlib.util

if importlib.util.find_spec("onediff_sd_webui") is None:
    raise ImportError("these names need onediff-sd-webui: run `pip install . ./compat` in its repository")
