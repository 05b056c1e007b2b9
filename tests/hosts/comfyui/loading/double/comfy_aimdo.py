"""Only the names. `card.py` supplies the memory, as it does for a real ComfyUI."""

from types import SimpleNamespace


def _fault(place):
    return place[0].fault(*place[1:])


def _unpin(place):
    place[0].unpin(*place[1:])


model_vbar = SimpleNamespace(ModelVBAR=None, vbar_fault=_fault, vbar_unpin=_unpin)
host_buffer, torch = SimpleNamespace(HostBuffer=None), SimpleNamespace(aimdo_to_tensor=None)
