"""The calls into CUDA that capturing needs. The policy is in `cuda_graphs`, where a CPU can test it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...graph.ambient import no_garbage_collection
from ...kernels.cuda import cards, driver

Result = TypeVar("Result")


class CudaDevice:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The allocator reuses memory only within a stream, so one pool needs one stream for all its captures.
        self._stream = torch.cuda.Stream(device)
        self._last_replay: Any = None
        # Destroying any one frees the stream's cuBLAS workspace, which the others still use (pytorch#193402).
        self.graphs: list[Any] = []

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info(self._device)[0])

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def is_idle(self) -> bool:
        return bool(torch.cuda.current_stream(self._device).query())

    def return_cached_memory(self) -> None:
        with torch.cuda.device(self._device):
            torch.cuda.empty_cache()
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync" and cards.is_nvidia(self._device):
            driver.return_graph_memory(self._device)

    def timed(self, work: Callable[[], Result]) -> tuple[Result, float, float]:
        """With the seconds until all was launched, and until the GPU had finished."""
        torch.cuda.synchronize(self._device)
        start = time.perf_counter()
        result = work()
        launched = time.perf_counter()
        torch.cuda.synchronize(self._device)
        return result, launched - start, time.perf_counter() - start

    def warm_up(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        """Run on the capture stream, so that cuBLAS and cuDNN set up their workspaces outside the capture."""
        try:
            with self._on_capture_stream():
                return work()
        finally:
            self.return_cached_memory()  # or its blocks would stay with this stream, unused

    def capture(self, work: Callable[[], list[Tensor]], sibling: Any) -> tuple[Any, list[Tensor]]:
        """A graph of `work` in the pool of the graph `sibling`, or in a new pool, and the tensors that it writes."""
        try:
            return self._capture(work, torch.cuda.graph_pool_handle() if sibling is None else sibling.pool())
        except RuntimeError:
            # A spoiled capture leaves torch's random generator waiting for its end. A whole one sets that right.
            with contextlib.suppress(RuntimeError):
                outside = torch.empty(1, device=self._device)  # a graph that is never launched must allocate nothing
                self._capture(lambda: [outside.zero_()], torch.cuda.graph_pool_handle())
            raise

    def _capture(self, work: Callable[[], list[Tensor]], pool: Any) -> tuple[Any, list[Tensor]]:
        self.graphs.append(graph := torch.cuda.CUDAGraph())
        # Collecting some other graph in the middle would spoil the capture.
        with self._on_capture_stream(), no_garbage_collection():
            # The generator's state is made here and must stay writable outside inference mode.
            with torch.inference_mode(False):
                # In the default mode, a live preview on another thread would fail, and spoil the capture too.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error says more
                    self._end(graph, pool)
                raise
            self._end(graph, pool)
        return graph, outputs

    def _end(self, graph: Any, pool: Any) -> None:
        """If the capture is spoiled, torch leaves its allocator capturing, and every later `empty_cache` fails."""
        try:
            graph.capture_end()
        except RuntimeError:
            with contextlib.suppress(RuntimeError):  # it had got far enough to end that itself
                _stop_allocating_to(pool, self._device.index)
                torch._C._cuda_releasePool(self._device.index, pool)
            raise

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """Graphs share their scratch memory, so one on another stream must wait for the one before."""
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            if self._last_replay is not None and self._last_replay != stream:
                stream.wait_stream(self._last_replay)
            self._last_replay = stream
            yield

    @contextlib.contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)


def _stop_allocating_to(pool: Any, index: int) -> None:
    private: Any = torch._C
    stop = getattr(private, "_cuda_endAllocateToPool", None) or private._cuda_endAllocateCurrentStreamToPool
    try:
        stop(index, pool)
    except TypeError:  # before torch 2.3, it finds the pool by the current stream
        stop(index)
