"""The forks, each by a module that shows it is running. The last that matches is used."""

import sys

from ....registry import Registry
from .adapter import Adapter

FORKS: Registry[Adapter] = Registry(
    {
        "modules": "hosts.webui.forks.a1111:A1111",
        "modules_forge": "hosts.webui.forks.adapter:Adapter",  # an unknown fork, which runs untouched
        "ldm_patched.modules.model_patcher": "hosts.webui.forks.forge_family:ReForge",
        "backend.memory_management": "hosts.webui.forks.forge_family:Forge",
    }
)


def running_fork() -> Adapter:
    return FORKS[[marker for marker in FORKS if marker in sys.modules][-1]]
