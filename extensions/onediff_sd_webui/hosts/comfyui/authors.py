"""Names the node of the running workflow that some code belongs to."""

import re

import nodes
from server import PromptServer

from ..summary import UNKNOWN_AUTHOR, author_of

_NODES_MODULE = re.compile(r"(comfy_extras|custom_nodes)[/\\]([^/\\]+?)(?:\.py\b|[/\\])")
_PACKAGE = re.compile(r" in (\w+)[\w.]*\)")


def node_behind(cause: str) -> str | None:
    """Or else the feature, the pack or the library. None if the cause names nobody's code."""
    module = _NODES_MODULE.search(cause)
    titles = _titles_from(".".join(module.groups())) if module else []
    if len(titles) == 1:
        return titles[0]
    if (author := author_of(cause)) != UNKNOWN_AUTHOR:
        return author
    if titles:
        return " or ".join(titles)
    if module:
        return module[2] if module[1] == "custom_nodes" else "one of ComfyUI's own nodes"
    if package := _PACKAGE.search(cause):
        return "ComfyUI itself" if package[1].startswith("comfy") else f"the library {package[1]}"
    return "another node"


def _titles_from(module: str) -> list[str]:
    """Those of the workflow's nodes that this module defines, and that can patch a model."""
    queue = getattr(PromptServer.instance, "prompt_queue", None)
    workflows = [item[2] for item in list(queue.currently_running.values())] if queue else []
    keys = sorted({node.get("class_type", "") for workflow in workflows for node in workflow.values()})
    kinds = {key: nodes.NODE_CLASS_MAPPINGS.get(key) for key in keys}
    return [
        nodes.NODE_DISPLAY_NAME_MAPPINGS.get(key) or key
        for key, kind in kinds.items()
        if getattr(kind, "RELATIVE_PYTHON_MODULE", None) == module and "MODEL" in getattr(kind, "RETURN_TYPES", ())
    ]
