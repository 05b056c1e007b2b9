from types import SimpleNamespace

import torch

args = SimpleNamespace()
NUM_STREAMS = 0
get_offload_stream = get_aimdo_cast_buffer = current_stream = ensure_pin_registerable = None  # a card's
interrupt_processing = False
_loaded = {}  # by model


class InterruptProcessingException(BaseException):
    pass


class LoadedModel:
    def __init__(self, patcher):
        self.model = patcher

    def model_unload(self):
        self.model.unpatch_model()


def load_model_gpu(patcher):
    """Clones with the same patches share a load."""
    before = _loaded.get(patcher.model)
    if before is None or before.model.patches is not patcher.patches:
        if before:
            before.model_unload()
        patcher.load(patcher.load_device)
    _loaded[patcher.model] = LoadedModel(patcher)


def unload_all_models():
    while _loaded:
        _loaded.popitem()[1].model_unload()


def get_torch_device():
    return torch.device("cpu")


def get_free_memory(dev=None, torch_free_too=False):
    return (1 << 32, 0) if torch_free_too else 1 << 32


def reset_cast_buffers():
    pass


def interrupt_current_processing(value=True):
    global interrupt_processing
    interrupt_processing = value


def processing_interrupted():
    return interrupt_processing


def throw_exception_if_processing_interrupted():
    if interrupt_processing:
        interrupt_current_processing(False)
        raise InterruptProcessingException
