import copy
import functools

import comfy_aimdo
from torch import nn

from . import ops
from .patcher_extension import CallbacksMP, copy_nested_dicts

SMALL = 16 * 1024  # bytes; such a layer stays on the card


def _merge(up, down, weight):
    return weight.addmm_(up, down)


class ModelPatcher:
    def __init__(self, model, load_device, offload_device):
        self.model, self.load_device, self.patches, self.hook_patches = model, load_device, {}, {}
        self.model_options, self.wrappers, self.callbacks, self.backup = {"transformer_options": {}}, {}, {}, {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options, clone.wrappers = map(copy_nested_dicts, (self.model_options, self.wrappers))
        clone.callbacks = copy_nested_dicts(self.callbacks)
        return clone

    def is_dynamic(self):
        return False

    def add_wrapper_with_key(self, wrapper_type, key, wrapper):
        self.wrappers.setdefault(wrapper_type, {}).setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, wrapper_type, key):
        self.wrappers.get(wrapper_type, {}).pop(key, None)

    def get_wrappers(self, wrapper_type, key):
        return self.wrappers.get(wrapper_type, {}).get(key, [])

    def add_callback_with_key(self, call_type, key, callback):
        self.callbacks.setdefault(call_type, {}).setdefault(key, []).append(callback)

    def remove_callbacks_with_key(self, call_type, key):
        self.callbacks.get(call_type, {}).pop(key, None)

    def pre_run(self):
        self.model.current_patcher = self

    def cleanup(self):
        for callback in [each for by_key in self.callbacks.get(CallbacksMP.ON_CLEANUP, {}).values() for each in by_key]:
            callback(self)

    def set_model_unet_function_wrapper(self, unet_wrapper_function):
        self.model_options["model_function_wrapper"] = unet_wrapper_function

    def model_size(self):
        return sum(4 * layer.weight.numel() for layer, _ in self._layers())

    def load(self, device_to=None, lowvram_model_memory=0, force_patch_weights=False, full_load=True):
        """What does not fit merges its LoRA on each call."""
        room = self.model_size() if full_load else lowvram_model_memory
        for layer, lora in self._layers():
            room -= 4 * layer.weight.numel()
            if room < 0:
                layer.prev_comfy_cast_weights, layer.comfy_cast_weights = layer.comfy_cast_weights, True
                layer.weight_function, self.model.model_lowvram = [lora] if lora else [], True
            elif lora:
                self.backup[layer] = own = layer.weight
                merged = lora(ops._widened(own).clone())
                merged = own.requantize_from_float(merged, scale="recalculate") if ops._is_quantised(own) else merged
                layer.weight = nn.Parameter(merged, requires_grad=False)

    def unpatch_model(self):
        for layer, _ in self._layers():
            layer.weight = self.backup.pop(layer, layer.weight)
            if hasattr(layer, "prev_comfy_cast_weights"):
                layer.comfy_cast_weights, layer.weight_function = vars(layer).pop("prev_comfy_cast_weights"), []

    def _layers(self):
        for path, layer in self.model.named_modules():
            if hasattr(layer, "comfy_cast_weights"):
                yield layer, functools.partial(_merge, *self.patches[path]) if path in self.patches else None


class ModelPatcherDynamic(ModelPatcher):
    def is_dynamic(self):
        return True

    def load(self, device_to=None, *_):
        model = self.model
        if not hasattr(model, "vbar"):
            model.vbar, model.pins = comfy_aimdo.model_vbar.ModelVBAR(), {"loads": 0}
        model.pins["loads"] += 1
        for layer, lora in self._layers():
            layer.comfy_cast_weights, layer.seed_key, layer._pin_state = True, "", model.pins
            layer._v_signature = None
            if (size := 4 * layer.weight.numel()) > SMALL:
                layer._v = getattr(layer, "_v", None) or model.vbar.alloc(size)
                layer.weight_lowvram_function, layer.weight_function = lora, []
