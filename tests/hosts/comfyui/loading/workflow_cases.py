"""As `node_cases.py`, for workflows with several nodes or samplers. Each function returns the nodes' last texts."""

import contextlib
import sys
import types
import uuid
from pathlib import Path
from unittest.mock import patch

import nodes
import torch
from cases import counted, distance
from inside import PACK
from narrow_models import MODELS, build, machine, sample
from node_cases import SERVER
from torch import nn

from onediff_sd_webui.hosts.comfyui.session import SESSION

NODES = sys.modules[PACK].NODE_CLASS_MAPPINGS


def _call(key, **inputs):
    """The node's first output. Its id is its key, unless one is given."""
    kind = NODES[key]
    declared = kind.INPUT_TYPES()
    assert declared["required"].keys() <= inputs.keys() <= {name for each in declared.values() for name in each}
    outputs = getattr(kind(), kind.FUNCTION)(**{"node": key, **inputs})
    return outputs and outputs[0]


@contextlib.contextmanager
def _run():
    """Yields facts, which afterwards hold the counters and the texts."""
    facts, SERVER.last_prompt_id = {}, str(uuid.uuid4())
    with machine("plain"), counted(facts):
        yield facts
    texts = SESSION.status()["nodes"].items()
    facts["texts"] = {node: [x for x in text.splitlines() if not x.endswith("s preparing.")] for node, text in texts}


def two_samplers(name, steps):
    model = MODELS[name]
    with _run() as facts:
        fast = _call("OneDiff", model=build(model, "plain"), step_cache="strong")
        for each in steps:
            sample(model, fast, each)
    return facts


def an_older_node(name, key, **inputs):
    model = MODELS[name]
    with _run() as facts:
        sample(model, _call(key, model=build(model, "plain"), **inputs), 20)
    return {**facts, "in_the_search": [key for key, kind in NODES.items() if not getattr(kind, "DEPRECATED", False)]}


def after_onediff(name, key):
    """Another of our nodes follows one whose step cache is on."""
    model = MODELS[name]
    with _run():
        first = _call("OneDiff", model=build(model, "plain"), step_cache="strong", node="first")
        expected = sample(model, first, 20)
    with _run() as facts:
        facts["change"] = distance(sample(model, _call(key, model=first, node="second"), 20), expected)
    return facts


def with_a_booster(name):
    model, places = MODELS[name], {"cache_layer_id": 0, "cache_block_id": 1, "start_step": 0, "end_step": 1000}
    with _run() as facts:
        step_cache = _call("OneFlowDeepcacheBooster", cache_interval=5, **places)
        booster = _call("OneDiffModelBooster", deepcache_booster=step_cache)
        sample(model, _call("ModelSpeedup", model=build(model, "plain"), custom_booster=booster), 20)
    return facts


def saver_and_loader(name, label, saves):
    """Unless it `saves`, the saver gets the model from before the loader."""
    model = MODELS[name]
    with _run() as facts:
        fast = _call("ModelGraphLoader", model=(plain := build(model, "plain")), graph=label)
        _call("ModelGraphSaver", samples=sample(model, fast), model=fast if saves else plain, filename_prefix=label)
    return facts


def beside_torch_compile(name):
    model = MODELS[name]
    with _run() as facts:
        (plain := build(model, "plain")).model_options["torch_compile_kwargs"] = {}
        sample(model, _call("OneDiff", model=plain))
    return facts


def beside_a_node(name):
    """That node of a pack overrides the attention."""
    model, namespace = MODELS[name], {"__name__": "pack"}
    text = "def override(attention, *args, **kwargs): return -attention(*args, **kwargs)"
    exec(compile(text, str(Path("ComfyUI", "custom_nodes", "pack", "patches.py")), "exec"), namespace)
    kind = types.SimpleNamespace(RELATIVE_PYTHON_MODULE="custom_nodes.pack", RETURN_TYPES=("MODEL",))
    queue = types.SimpleNamespace(currently_running={0: (0, "", {"1": {"class_type": "Negate"}})})
    with (
        patch.dict(nodes.NODE_CLASS_MAPPINGS, Negate=kind),
        patch.dict(nodes.NODE_DISPLAY_NAME_MAPPINGS, Negate="Negate Attention"),
        patch.object(SERVER, "prompt_queue", queue),
        _run() as facts,
    ):
        plain = build(model, "plain")
        plain.model_options["transformer_options"]["optimized_attention_override"] = namespace["override"]
        sample(model, _call("OneDiff", model=plain))
    return facts


def stopped_by_an_error(name):
    model = MODELS[name]
    with _run() as facts, contextlib.suppress(ZeroDivisionError):
        sample(
            model, _call("OneDiff", model=build(model, "plain")), around=lambda step, call: call() * (1 / (1 - step))
        )
    return facts


def in_a_page(name):
    """A browser's page gets events, which our script shows."""
    model = MODELS[name]
    SERVER.reset_mock()
    with patch.dict(SERVER.sockets_metadata, client={"feature_flags": {"any": True}}), _run() as facts:
        sample(model, _call("OneDiff", model=build(model, "plain")))
    events = [each.args for each in SERVER.send_sync.call_args_list]
    return {**facts, "events": events, "run": SERVER.last_prompt_id, "as_text": SERVER.send_progress_text.called}


def _convolutions():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 3, 3)).eval()


class _Vae:
    """With only a decoder of the usual kind."""

    def __init__(self):
        self.first_stage_model = nn.ModuleDict({"decoder": _convolutions()})

    def decode(self, samples_in):
        return self.first_stage_model.decoder(samples_in)

    def encode(self, pixel_samples):
        return pixel_samples * 2


def a_vae(_name, method, **inputs):
    plain, given = _Vae(), torch.randn(1, 4, 8, 8)
    expected = getattr(plain, method)(given)
    with _run() as facts:
        facts["error"] = distance(getattr(_call("VaeSpeedup", vae=plain, **inputs), method)(given), expected)
    with _run() as afterwards:
        plain.decode(given)
    return {**facts, "graph_calls_without": afterwards["graph_calls"]}


class _ControlNet:
    previous_controlnet = None

    def __init__(self, control_model):
        self.control_model = control_model

    def copy(self):
        return _ControlNet(self.control_model)

    def pre_run(self, base, percent_to_timestep):
        pass


def a_controlnet(name):
    """ComfyUI copies it, prepares it for the model that samples, and at the end cleans that model up."""
    plain, given = _ControlNet(_convolutions()), torch.randn(1, 4, 8, 8)
    expected = plain.control_model(given)
    with _run() as facts:
        patcher, control = build(MODELS[name], "plain"), _call("ControlnetSpeedup", control_net=plain).copy()
        patcher.pre_run()
        control.pre_run(patcher.model, None)
        facts["error"] = distance(control.control_model(given), expected)
        patcher.cleanup()
    with _run() as afterwards:
        plain.control_model(given)
    return {**facts, "graph_calls_without": afterwards["graph_calls"]}
