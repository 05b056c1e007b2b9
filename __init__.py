"""ComfyUI imports this file when the repository lies in `custom_nodes`. For anything else it does nothing."""

import sys
from pathlib import Path

if "comfy.model_management" in sys.modules:
    sys.path.insert(0, _folder := str(Path(__file__).resolve().parent / "extensions"))
    try:
        from onediff_sd_webui.hosts.comfyui.nodes import load
    finally:
        sys.path.remove(_folder)

    NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS = load()
    WEB_DIRECTORY = "web"
