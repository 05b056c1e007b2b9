"""The facts about ComfyUI on which the adapter and the double rest. The same code finds them in both."""

import inspect

import torch
from comfy import model_management, model_patcher, model_prefetch, ops, patcher_extension
from narrow_models import MODELS, block_layers, build, machine, sample

_PATCHERS_METHODS = ("add_wrapper_with_key", "remove_wrappers_with_key", "get_wrappers", "is_dynamic")
_FUNCTIONS = (
    *(ops.cast_bias_weight, ops.uncast_bias_weight, ops.linear_input_act, model_management.get_free_memory),
    *(model_prefetch.make_prefetch_queue, model_prefetch.cleanup_prefetched_modules),
    *(getattr(model_patcher.ModelPatcher, name) for name in _PATCHERS_METHODS),
)


def signatures(_name):
    return {each.__name__: " ".join(inspect.signature(each).parameters) for each in _FUNCTIONS}


def _loaded(name, load):
    """Its first layer with a LoRA, and an input."""
    model_management.load_model_gpu(patcher := build(MODELS[name], load))
    layers = block_layers(patcher.model.diffusion_model).values()
    layer = next((each for each in layers if hasattr(each, "prev_comfy_cast_weights")), next(iter(layers)))
    return patcher, layer, torch.ones(1, 2, layer.in_features)


def _fetched(layer, x):
    weight, bias, receipt = ops.cast_bias_weight(layer, x, offloadable=True)
    copy = weight.dequantize() if isinstance(weight, getattr(ops, "QuantizedTensor", ())) else weight.clone()
    ops.uncast_bias_weight(layer, weight, bias, receipt)
    return copy


def dynamic_vram(name):
    with machine("dynamic") as card:
        patcher, layer, x = _loaded(name, "dynamic+lora")
        own, before = layer.weight.clone(), set(vars(layer))
        merged = _fetched(layer, x)
        facts = {"a call": [kind for kind, _ in card.events], "it adds": sorted(vars(layer).keys() - before)}
        facts["the LoRA is in"] = [key for key in ("weight", "_v_weight") if not getattr(layer, key).equal(own)]
        norm = next(each for each in patcher.model.modules() if "Norm" in type(each).__name__ and [*each.parameters()])
        facts["a norm casts, and has a page"] = [norm.comfy_cast_weights, hasattr(norm, "_v")]
        facts["model_lowvram"] = patcher.model.model_lowvram
        card.fits = 0
        card.events.clear()
        facts["without a page"] = [_fetched(layer, x).equal(merged), *(kind for kind, _ in card.events)]
        queue = model_prefetch.make_prefetch_queue([layer], x.device, {"prefetch_dynamic_vbars": True})
        model_prefetch.prefetch_queue_pop(queue, x.device, layer)
        facts["prefetched, each fetch is right"] = [_fetched(layer, x).equal(merged) for _ in range(2)]
        model_prefetch.cleanup_prefetch_queues()
        return facts


def offloading(name):
    with machine("offloaded"):
        patcher, layer, _ = _loaded(name, "offloaded+lora")
        return {"marks": [layer.comfy_cast_weights, len(layer.weight_function), patcher.model.model_lowvram]}


def quantised_layers(name):
    facts = {}
    with machine("dynamic"):
        for load in ("fp8", "fp8mm", "int8"):
            _, layer, x = _loaded(name, load)
            calls = []
            layer.register_forward_hook(lambda *_, calls=calls: calls.append(1))
            ops.linear_input_act(layer, x, "gelu_tanh")
            is_widened = layer(x).equal(torch.nn.functional.linear(x, _fetched(layer, x), layer.bias))
            marks = layer.weight._layout_cls, layer._full_precision_mm, isinstance(layer, torch.nn.Linear)
            facts[load] = [*marks, is_widened, len(calls)]
        _, layer, x = _loaded(name, "dynamic+fp8+lora")
        first, second, third = (_fetched(layer, x) for _ in range(3))
        facts["with a LoRA, a fetch equals the next"] = [first.equal(second), second.equal(third)]
    return facts


def sampling(name):
    facts = {"Cancel is an Exception": issubclass(model_management.InterruptProcessingException, Exception)}

    def wrapper(executor, guider, sigmas, extra_args, callback, noise, *rest):
        facts["the wrapper gets"] = [
            guider.model_patcher is patcher,
            len(sigmas),
            *extra_args.keys() & {"model_options"},
        ]
        facts["and"] = [len(rest), executor.class_obj.sampler_function.__name__, "positive" in guider.conds]
        model_management.interrupt_current_processing()
        return executor(guider, sigmas, extra_args, callback, noise, *rest)

    with machine("plain"):
        patcher = build(MODELS[name], "plain")
        patcher.add_wrapper_with_key(patcher_extension.WrappersMP.SAMPLER_SAMPLE, "test", wrapper)
        try:
            sample(MODELS[name], patcher, 2)
        except model_management.InterruptProcessingException:
            facts["a layer raises it, and it is over"] = not model_management.interrupt_processing
    return facts
