"""What the hosts share to measure a job with and without OneDiff, and to say the result."""

import contextlib
import threading
from collections.abc import Iterator

import psutil
import torch

WARM_UP_STEPS = 2
_SAME_SPEED = 0.03  # one image each cannot tell a smaller gap from chance
_SECONDS_BETWEEN_LOOKS = 0.02


def is_faster(ratio: float) -> bool:
    return ratio - 1 >= _SAME_SPEED


def speed_in_words(ratio: float) -> str:
    if abs(ratio - 1) < _SAME_SPEED:
        return f"About the same speed with OneDiff ({ratio:.2f}x)."
    return f"{ratio:.2f}x as fast with OneDiff{'' if ratio > 1 else ', which is slower'}."


def cost_in_words(seconds: float, most_bytes: int, memory: str) -> str:
    return f"{seconds:.2f} s, {most_bytes / 2**30:.1f} GB of {memory} at most"


def memory_of(device: torch.device) -> str:
    """The kind that `peak_bytes` watches."""
    return "VRAM" if device.type == "cuda" else "RAM"


@contextlib.contextmanager
def peak_bytes(device: torch.device) -> Iterator[list[int]]:
    """Fills in its one item by the end."""
    peak = [0]
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield peak
        peak[0] = torch.cuda.max_memory_reserved(device)
        return
    process, is_over = psutil.Process(), threading.Event()

    def watch() -> None:
        while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
            peak[0] = max(peak[0], process.memory_info().rss)

    peak[0] = process.memory_info().rss
    threading.Thread(target=watch, name="onediff-memory", daemon=True).start()
    try:
        yield peak
    finally:
        is_over.set()
