"""What torch does not offer: loading compiled kernels, and launching them on its current stream."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_void_p

import torch

from ..fields import Field, packed
from ..tracing import Launch
from .libraries import Library, NvidiaError

PROTOTYPES = {
    "cuInit": "i",
    "cuDriverGetVersion": "p",
    "cuDeviceGet": "pi",
    "cuDevicePrimaryCtxRetain": "pi",
    "cuDeviceGraphMemTrim": "i",
    "cuCtxPushCurrent_v2": "p",
    "cuCtxPopCurrent_v2": "p",
    "cuModuleLoadData": "pp",
    "cuModuleGetFunction": "ppp",
    "cuLaunchKernel": "piiiiiiippp",
}
CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_INVALID_HANDLE = 201, 400
_WRONG_CONTEXT = CUDA_ERROR_INVALID_CONTEXT, CUDA_ERROR_INVALID_HANDLE  # this thread has none, or another card's
Sides = tuple[int, int]
# The handle of a card's current stream. torch's public way builds a `Stream` object first.
stream_of: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


@functools.cache
def _driver() -> Library:
    library = Library("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1", PROTOTYPES)
    library.call("cuInit", 0)
    return library


def version() -> int:
    _driver().call("cuDriverGetVersion", byref(found := c_int()))
    return found.value


def return_graph_memory(device: torch.device) -> None:
    """Under cudaMallocAsync, the driver keeps the memory of CUDA graphs that are gone."""
    _driver().call("cuDeviceGraphMemTrim", _handle_of(device, _driver()))


def _handle_of(device: torch.device, library: Library) -> int:
    library.call("cuDeviceGet", byref(handle := c_int()), device.index)
    return handle.value


class Module:
    """It stays loaded for good, since CUDA graphs hold its kernels."""

    def __init__(
        self,
        image: bytes,
        device: torch.device,
        library: Library | None = None,
        stream: Callable[[int], int] | None = None,
    ) -> None:
        """`library` and `stream` stand in for the driver and for `stream_of`."""
        self._device, self._driver, self._stream_of = device, library or _driver(), stream or stream_of
        self._context = self._driver.create("cuDevicePrimaryCtxRetain", _handle_of(device, self._driver))  # torch's own
        self._functions: dict[str, c_void_p] = {}
        with self._in_context():
            self._module = self._driver.create("cuModuleLoadData", image)

    def launch(self, name: str, grid: Sides, block: Sides, fields: Sequence[Field]) -> None:
        """`fields` are those of the struct that is the kernel's one parameter."""
        self.bind(name, grid, block)(packed(*fields))

    def bind(self, name: str, grid: Sides, block: Sides) -> Launch:
        """All of a launch but the struct's bytes and the stream."""
        if name not in self._functions:
            with self._in_context():
                self._functions[name] = self._driver.create("cuModuleGetFunction", self._module, name.encode())
        function, index, current_stream = self._functions[name], self._device.index, self._stream_of
        (grid_x, grid_y), (block_x, block_y), launch_kernel = grid, block, self._driver.untyped("cuLaunchKernel")

        def launch(job: bytes) -> None:
            stream, parameters = c_void_p(current_stream(index)), byref(c_char_p(job))
            status = launch_kernel(function, grid_x, grid_y, 1, block_x, block_y, 1, 0, stream, parameters, None)
            if status in _WRONG_CONTEXT:  # nothing was launched; asking beforehand would slow every launch
                with self._in_context():
                    status = launch_kernel(function, *grid, 1, *block, 1, 0, stream, parameters, None)
            if status:
                raise NvidiaError(f"cuLaunchKernel failed with status {status}")

        return launch

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """This thread may have none yet, or another card's."""
        self._driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._driver.create("cuCtxPopCurrent_v2")
