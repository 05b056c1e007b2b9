import comfy_aimdo

from . import model_management, ops

PREFETCH_QUEUES = []


def make_prefetch_queue(queue, device, transformer_options):
    if not (transformer_options.get("prefetch_dynamic_vbars") and model_management.NUM_STREAMS):
        return None
    PREFETCH_QUEUES.append([None, *queue, None])
    return PREFETCH_QUEUES[-1]


def prefetch_queue_pop(queue, device, module):
    """Releases the block before, and fetches all of this one."""
    if queue is not None:
        _release(queue.pop(0))
        layers = [each for each in queue[0].modules() if hasattr(each, "_v")] if queue[0] else []
        queue[0] = ops.start_transfers(layers), (module, layers)


def cleanup_prefetched_modules(module, comfy_modules):
    for layer in comfy_modules:
        if vars(layer).pop("_prefetch", {}).get("signature"):
            comfy_aimdo.model_vbar.vbar_unpin(layer._v)


def cleanup_prefetch_queues():
    while PREFETCH_QUEUES:
        _release(PREFETCH_QUEUES.pop()[0])


def _release(entry):
    if entry is not None:
        if entry[0]:
            entry[0].wait_stream(None)
        cleanup_prefetched_modules(*entry[1])
