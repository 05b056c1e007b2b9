"""What the tests of loading do inside ComfyUI or its double. Each function returns plain facts for a test to judge."""

import contextlib
import importlib
import math
import sys
from unittest.mock import patch

import torch
from comfy import model_management
from narrow_models import MODELS, block_layers, build, finish_builds, machine, sample, sped_up, with_lora

from arithmetic import outside_graphs
from onediff_sd_webui import stats
from onediff_sd_webui.capture.vouched import PACKED, FunctionLoan
from onediff_sd_webui.runtime.blocks import blocks_in
from onediff_sd_webui.runtime.model import CompiledModel

COUNTERS = ("recordings", "compiles", "graph_calls", "eager_calls")
TIGHT = {"fits": 0.5, "evicts": True}


def distance(found, expected):
    return float(((found - expected).norm() / expected.norm()).nan_to_num(math.inf))


@contextlib.contextmanager
def counted(facts):
    before = stats()
    yield
    facts.update({name: getattr(stats(), name) - getattr(before, name) for name in COUNTERS})


def report_on(patcher):
    compiled = CompiledModel.of(patcher.model.diffusion_model)
    report = compiled.latest.report
    called_whole = {name for name, cause in report.patched.items() if cause == PACKED}
    return {
        "blocks": [f"{compiled.name}.{path}" for path, _ in blocks_in(compiled.module)],
        "called_whole": len(called_whole),
        "breaks": sorted({*report.breaks, *report.left_out} - called_whole),
        "engines": sorted(report.engines),
        "sped_up": sorted(report.sped_up),
        "notices": list(report.notices.values()),
    }


def compare(name, load, dtype="float32", engine="replay", card=None):
    """Two runs with the node beside ComfyUI's own, which is warm, since its first fetch of a LoRA is not rounded."""
    model, facts = MODELS[name], {"first": {}, "second": {}}
    with machine(load, **card or {}) as stand_in:
        plain = build(model, load, getattr(torch, dtype))
        fast, events = sped_up(plain, engine=engine), stand_in.events if stand_in else []
        without_lora = sample(model, plain.without_lora) if "lora" in load else None
        for _ in range(2 * (engine != "replay")):  # its library is built first, and then its graphs
            sample(model, fast, 1)
            finish_builds()
        sample(model, plain, 1)
        events.clear()
        expected, own_events = sample(model, plain), list(events)
        for run in facts.values():
            events.clear()
            with counted(run):
                run["error"] = distance(sample(model, fast), expected)
        facts.update(report_on(fast), fetches=len(own_events), same_order=events == own_events)
        facts.update(lora_effect=without_lora is not None and distance(without_lora, expected))
        facts.update(pins=stand_in.pins if stand_in else 0, block_layers=len(block_layers(plain.model.diffusion_model)))
        facts["outside"] = _arithmetic(model, fast) / _arithmetic(model, plain)
    return facts


def _arithmetic(model, patcher):
    counts = []

    def counted_step(_step, call):
        result, count = outside_graphs(call)
        counts.append(count)
        return result

    sample(model, patcher, 1, counted_step)
    return sum(counts)


def evicted_in_a_job(name, load):
    """All is evicted before the second step, and in the third, between two layers, the card shrinks to half."""
    model, facts = MODELS[name], {}
    with machine(load) as card:

        def shrink():
            if len(card.events) > 12:
                card.fits, card.on_fault = 0.5, None
                card.evict()

        def around(step, call):
            if step == 1:
                card.evict()
            card.events.clear()
            card.on_fault = shrink if step == 2 else None
            return call()

        def run(patcher):
            card.fits = 1
            sample(model, patcher, 2)
            with counted(facts):
                return sample(model, patcher, 4, around)

        expected = run(plain := build(model, load))
        return {"error": distance(run(sped_up(plain)), expected), **facts, "pins": card.pins}


def in_turns(name, load):
    """Two checkpoints, and two LoRAs and none on the first. Each evicts the others."""
    model, facts = MODELS[name], {}
    with machine(load) as card:
        first, second = build(model, load), build(model, load)
        patchers = [
            first,
            with_lora(second, second.lora_layers, 3),
            *(with_lora(first, first.lora_layers, n) for n in (4, 5)),
        ]

        def take_turns(patchers):
            return [(card and card.evict()) or sample(model, each) for each in patchers]

        expected, fast = take_turns(patchers), list(map(sped_up, patchers))
        found = take_turns(fast)
        with counted(facts):
            found += take_turns(fast)
        least = min(distance(a, b) for a in expected for b in expected if a is not b)
        return {"error": max(map(distance, found, expected * 2)), "least_difference": least, **facts}


def stopped(name, load, how):
    """Halfway through a warm step, while a weight is fetched: the user cancels, or a matmul fails. Then a whole run."""
    model, facts, borrow = MODELS[name], {"is_cancelled": False}, FunctionLoan._borrow
    with machine(load, **TIGHT) as card:
        expected = sample(model, plain := build(model, load))
        per_step = len(card.events) // 3
        sample(model, fast := sped_up(plain))

        def borrow_and_stop(loan):
            fetched = borrow(loan)
            if "pins_then" not in facts and len(card.events) >= per_step // 2 and card.pins:
                facts["pins_then"] = card.pins
                if how == "error":
                    raise torch.cuda.OutOfMemoryError("as from a matmul")
                model_management.interrupt_current_processing()
                if how == "cancel in a layer":
                    model_management.throw_exception_if_processing_interrupted()
            return fetched

        card.events.clear()
        with patch.object(FunctionLoan, "_borrow", borrow_and_stop):
            try:
                facts["error_meanwhile"] = distance(sample(model, fast), expected)
            except model_management.InterruptProcessingException:
                facts["is_cancelled"] = True
        facts.update(pins=card.pins, steps_made=len(card.events) / per_step)
        with counted(facts):
            facts["error"] = distance(sample(model, fast), expected)
    return facts


def beside(name, load, other):
    """Beside EasyCache, or an attention override that keeps state and reads the options. ComfyUI's own comes first."""
    model, facts, runs = MODELS[name], {}, []

    def override(attention, q, *args, transformer_options, **kwargs):
        whereabouts = [str(transformer_options.get(key)) for key in ("block", "block_index", "sigmas")]
        runs[-1].append(whereabouts)
        return attention(q * (1 + len(runs[-1]) % 3), *args, transformer_options=transformer_options, **kwargs)

    def on_containers(q, k, v, *args, **kwargs):
        attention = sys.modules["comfy.ldm.modules.attention"].attention_pytorch
        return -override(attention, q.take(), k.take(), v.take(), *args, **kwargs)

    def run(patcher):
        runs.append([])
        with counted(facts):
            return sample(model, patcher, 8 if other == "EasyCache" else 3)

    with machine(load, **TIGHT):
        patched = (plain := build(model, load)).clone()
        if other == "EasyCache":
            node = importlib.import_module("comfy_extras.nodes_easycache").EasyCacheNode
            patched = node.execute(plain, 2.0, 0.1, 0.9, False).args[0]
        else:
            patched.model_options["transformer_options"]["optimized_attention_override"] = override
            vars(override).update({"container_function": on_containers} if other == "containers" else {})
        unpatched, expected, fast = run(plain), run(patched), sped_up(patched)
        error = max(distance(run(fast), expected) for _ in range(2))
        same_calls = runs[1] == runs[2] == runs[3]
        return {
            "error": error,
            "effect": distance(unpatched, expected),
            "same_calls": same_calls,
            **facts,
            **report_on(fast),
        }
