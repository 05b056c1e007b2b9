"""As `cases.py`, for what the node says, and for code that it does not know."""

import contextlib
import functools
import importlib
import sys
import uuid
from unittest.mock import patch

import torch
from cases import TIGHT, counted, distance, report_on
from comfy import model_management, ops
from narrow_models import MODELS, block_layers, build, machine, sample, sped_up, with_lora

from onediff_sd_webui.modes.int8.layers import Limits
from onediff_sd_webui.runtime.model import CompiledModel

SERVER = sys.modules["server"].PromptServer.instance


def _texts():
    """Those since it was last asked, with their nodes and clients."""
    sent = [each.args for each in SERVER.send_progress_text.call_args_list]
    SERVER.send_progress_text.reset_mock()
    return sent


def texts_of_a_run(name, load, cancels=False, **inputs):
    """Afterwards the same model samples without the node."""
    model, facts = MODELS[name], {}

    def around(step, call):
        model_management.interrupt_current_processing(cancels and step == 1)
        return call()

    with machine(load), contextlib.suppress(model_management.InterruptProcessingException):
        fast = sped_up(plain := build(model, load), node="7", **inputs)
        SERVER.last_prompt_id = str(uuid.uuid4())
        _texts()
        try:
            sample(model, fast, around=around if cancels else None)
        finally:
            settings = CompiledModel.of(plain.model.diffusion_model).latest.settings
            facts.update(texts=_texts(), channels_last=settings.channels_last, captures_last=settings.capture_lasts > 3)
            with counted(facts):
                sample(model, plain)
    return facts


def with_few_steps(name, load, engine, fewest_tokens=16, **inputs):
    """Fast math is made to lose and int8 to win, and at this size. Afterwards the LoRA is swapped."""
    model, facts, int8 = MODELS[name], {}, "onediff_sd_webui.modes.int8"
    with (
        machine(load, **TIGHT) as card,
        patch("onediff_sd_webui.modes.fast_math.trial.has_bf16_instructions", bool),
        patch(f"{int8}.trial.LEAST_GAIN", 0),
        patch.multiple(f"{int8}.layers", IN_CPP=Limits(fewest_tokens, 256), ON_ONEDNN=Limits(fewest_tokens, 256)),
    ):
        plain = build(model, load)
        other = with_lora(plain.without_lora, plain.lora_layers, 5)
        *_, expected, expected_of_other = (sample(model, each) for each in (plain, plain, other))
        SERVER.last_prompt_id = str(uuid.uuid4())
        facts["error"] = distance(sample(model, sped_up(plain, engine, node="7", **inputs)), expected)
        facts.update(text=_texts()[-1][0], lora_effect=distance(expected, expected_of_other))
        with counted(facts):
            facts["error_swapped"] = distance(sample(model, sped_up(other, engine, **inputs)), expected_of_other)
        return {**facts, **report_on(plain), "pins": card.pins if card else 0}


def on_a_checkpoint_in_int8(name, load):
    """As on a card, whose sums never overflow, and where the mode gains."""
    int8 = "onediff_sd_webui.modes.int8"
    with (
        patch.multiple(f"{int8}.layers", is_on_a_card=bool, ON_A_GPU=Limits(16, 256)),
        patch(f"{int8}.trial.refuse_without_gain"),
        patch(
            "onediff_sd_webui.kernels.int8_matmul._on_onednn", side_effect=lambda x, w: x.float() @ w.float().T
        ) as matmul,
    ):
        return {**with_few_steps(name, load, "replay", preset="faster"), "matmuls": matmul.call_count}


def beside_the_unknown(name, what):
    """Under dynamic VRAM, with a LoRA."""
    model, facts, SERVER.last_prompt_id = MODELS[name], {"calls": 0}, None
    with machine("dynamic", **TIGHT):
        plain = build(model, "dynamic+lora")
        with _UNKNOWN[what](plain, facts):
            expected, facts["calls_alone"], facts["calls"] = sample(model, plain), facts["calls"], 0
            sample(model, fast := sped_up(plain, node="7"))
            facts["calls"] = 0
            with counted(facts):
                facts["error"] = distance(sample(model, fast), expected)
            facts.update(report_on(fast), text=_texts()[-1][0])
            calls, facts["calls"] = facts["calls"], 0
            sample(model, plain)
            return {**facts, "calls": calls, "calls_afterwards": facts["calls"]}


@contextlib.contextmanager
def _a_packs_fetch(_patcher, facts):
    """It keeps state, as that of a pack that spreads a model over several cards may."""
    own = ops.cast_bias_weight

    def cast_bias_weight(*args, **kwargs):
        facts["calls"] += 1
        weight, *rest = own(*args, **kwargs)
        return weight * 1.1, *rest

    with patch.object(ops, "cast_bias_weight", cast_bias_weight):
        yield


@contextlib.contextmanager
def _a_renamed_fetch(_patcher, _facts):
    """In ComfyUI's own file."""
    own = ops.cast_bias_weight.__code__
    try:
        ops.cast_bias_weight.__code__ = own.replace(co_name="fetch_in_a_new_way")
        yield
    finally:
        ops.cast_bias_weight.__code__ = own


@contextlib.contextmanager
def _a_packs_layer(patcher, facts):
    """ComfyUI's `forward` runs its code, as for GGUF."""
    layers = list(block_layers(patcher.model.diffusion_model).values())

    class Layer(type(layers[0])):
        def forward_comfy_cast_weights(self, x):
            facts["calls"] += 1
            return 1.1 * super().forward_comfy_cast_weights(x)

    for layer in layers:
        layer.__class__ = Layer
    yield


@contextlib.contextmanager
def _the_comfy_compiler(patcher, facts, has_switch):
    """`calls` counts the steps on which it would record and replay the allocations."""
    prefetch = importlib.import_module("comfy.model_prefetch")
    names = {"malloc_graph_begin": print, **({"malloc_graph_enabled": lambda _device: True} if has_switch else {})}

    def around(apply, given):
        facts["calls"] += getattr(prefetch, "malloc_graph_enabled", bool)(torch.device("cpu"))
        return apply(given["input"], given["timestep"], **given["c"])

    patcher.set_model_unet_function_wrapper(around)
    with patch.multiple(prefetch, create=True, **names), patch("comfy.memory_management.aimdo_enabled", True):
        yield


_UNKNOWN = {
    "a pack's fetch": _a_packs_fetch,
    "a renamed fetch": _a_renamed_fetch,
    "a pack's layer": _a_packs_layer,
    "the compiler": functools.partial(_the_comfy_compiler, has_switch=True),
    "a compiler without a switch": functools.partial(_the_comfy_compiler, has_switch=False),
}
