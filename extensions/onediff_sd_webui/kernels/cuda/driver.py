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
    "cuCtxGetCurrent": "p",
    "cuCtxPushCurrent_v2": "p",
    "cuCtxPopCurrent_v2": "p",
    "cuModuleLoadData": "pp",
    "cuModuleGetFunction": "ppp",
    "cuLaunchKernel": "piiiiiiippp",
}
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
    _driver().call("cuDeviceGraphMemTrim", _handle_of(device))


def _handle_of(device: torch.device) -> int:
    _driver().call("cuDeviceGet", byref(handle := c_int()), device.index)
    return handle.value


class Module:
    """It stays loaded for good, since CUDA graphs hold its kernels."""

    def __init__(self, image: bytes, device: torch.device) -> None:
        self._device = device
        self._context = _driver().create("cuDevicePrimaryCtxRetain", _handle_of(device))  # torch's own
        self._functions: dict[str, c_void_p] = {}
        with self._in_context():
            self._module = _driver().create("cuModuleLoadData", image)

    def launch(self, name: str, grid: Sides, block: Sides, fields: Sequence[Field]) -> None:
        """`fields` are those of the struct that is the kernel's one parameter."""
        self.bind(name, grid, block)(packed(*fields))

    def bind(self, name: str, grid: Sides, block: Sides) -> Launch:
        """All of a launch but the struct's bytes and the stream."""
        if name not in self._functions:
            with self._in_context():
                self._functions[name] = _driver().create("cuModuleGetFunction", self._module, name.encode())
        function, context, index = self._functions[name], self._context.value, self._device.index
        (grid_x, grid_y), (block_x, block_y) = grid, block
        get_context, launch_kernel = _driver().untyped("cuCtxGetCurrent"), _driver().untyped("cuLaunchKernel")

        def launch(job: bytes) -> None:
            stream, parameters = c_void_p(stream_of(index)), byref(c_char_p(job))
            if not get_context(byref(current := c_void_p())) and current.value == context:
                status = launch_kernel(function, grid_x, grid_y, 1, block_x, block_y, 1, 0, stream, parameters, None)
            else:
                with self._in_context():
                    status = launch_kernel(function, *grid, 1, *block, 1, 0, stream, parameters, None)
            if status:
                raise NvidiaError(f"cuLaunchKernel failed with status {status}")

        return launch

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        """This thread may have none yet, or another card's."""
        _driver().call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _driver().create("cuCtxPopCurrent_v2")
