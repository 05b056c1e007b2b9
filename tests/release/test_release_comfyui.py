"""Workflows that were saved with a release's nodes keep loading. ComfyUI itself is replaced by stand-ins."""

import asyncio
import importlib
import json
import sys
from unittest import mock

import pytest
from releases import RELEASES, each_released, missing

ADAPTER = "onediff_sd_webui.hosts.comfyui"
_MODULES = ("aiohttp", "comfy", "comfy.model_management", "comfy.patcher_extension", "folder_paths", "nodes", "server")


@pytest.fixture
def comfyui(monkeypatch, tmp_path):
    """The nodes' classes, their titles, and the routes that were added."""
    modules = {name: mock.MagicMock(__file__=str(tmp_path / f"{name}.py")) for name in _MODULES}
    modules["folder_paths"].base_path = str(tmp_path)
    modules["folder_paths"].get_filename_list = lambda kind: [f"one of the {kind}"]
    modules["comfy"].model_management = modules["comfy.model_management"]
    modules["aiohttp"].web.json_response = lambda reply: reply
    routes = {}
    modules["server"].PromptServer.instance.routes.get = lambda path: lambda handler: routes.update({path: handler})
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield *importlib.import_module(f"{ADAPTER}.nodes").load(), routes
    for name in [name for name in sys.modules if name.startswith(ADAPTER)]:
        del sys.modules[name]  # they hold the stand-ins


def node_facts(node, title):
    """A workflow stores links and widgets by position, so each input is listed by its place among its kind."""
    declared, links, widgets = node.INPUT_TYPES(), [], []
    for group in ("required", "optional"):
        for name, (kind, *options) in declared.get(group, {}).items():
            facts = {"name": name, "required": group == "required", "choices" if type(kind) is list else "type": kind}
            facts |= {key: each[key] for each in options for key in ("default", "min", "max") if key in each}
            (widgets if type(kind) is list or kind in ("INT", "FLOAT", "STRING", "BOOLEAN") else links).append(facts)
    places = {"links": links, "widgets": widgets, "outputs": node.RETURN_TYPES}
    facts = {"title": title, "is_output": getattr(node, "OUTPUT_NODE", False)}
    facts["required"] = list(declared.get("required", {}))
    return json.loads(json.dumps(facts | {name: dict(enumerate(each)) for name, each in places.items()}))


def reply_keys(routes):
    return {path: dict.fromkeys(asyncio.run(handler(None))) for path, handler in routes.items()}


@each_released("ComfyUI nodes")
def test_a_node_keeps_its_inputs_and_outputs(release, item, comfyui):
    nodes, titles, _ = comfyui
    assert not missing(release.surface["ComfyUI nodes"][item], node_facts(nodes[item], titles[item]))
    assert callable(getattr(nodes[item], nodes[item].FUNCTION))


def test_the_route_keeps_its_keys(comfyui):
    assert not missing(RELEASES["032e706"].surface["ComfyUI routes"], reply_keys(comfyui[2]))
