"""An x86-64 processor's instruction sets on Windows, which reports only a few of them. The names are Linux's."""

import ctypes
import sys
from collections.abc import Callable

Cpuid = Callable[[int, int], list[int]]  # from a leaf and a subleaf to EAX, EBX, ECX and EDX

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000000
_BITS = {
    (1, 0, _ECX): "0:sse3 9:ssse3 12:fma 19:sse4_1 20:sse4_2 22:movbe 23:popcnt 28:avx 29:f16c",
    (1, 0, _EDX): "25:sse 26:sse2",
    (7, 0, _EBX): "3:bmi1 5:avx2 8:bmi2 16:avx512f 17:avx512dq 19:adx 21:avx512ifma 28:avx512cd 29:sha_ni "
    "30:avx512bw 31:avx512vl",
    (7, 0, _ECX): "1:avx512vbmi 6:avx512_vbmi2 8:gfni 9:vaes 10:vpclmulqdq 11:avx512_vnni 12:avx512_bitalg "
    "14:avx512_vpopcntdq",
    (7, 0, _EDX): "8:avx512_vp2intersect 22:amx_bf16 23:avx512_fp16 24:amx_tile 25:amx_int8",
    (7, 1, _EAX): "4:avx_vnni 5:avx512_bf16 23:avx_ifma",
    (7, 1, _EDX): "4:avx_vnni_int8 5:avx_ne_convert 10:avx_vnni_int16 19:avx10 21:apx",
    (_EXTENDED + 1, 0, _ECX): "5:abm 6:sse4a 11:xop 16:fma4 21:tbm",
}
# void cpuid(uint32 leaf, uint32 subleaf, uint32 registers[4]), by Windows' calling convention
_CODE = bytes.fromhex(
    "4989d9"  # mov r9, rbx
    "89c8 89d1"  # mov eax, ecx; mov ecx, edx
    "0fa2"  # cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; and the other three after it
    "4c89cb c3"  # mov rbx, r9; ret
)
_COMMIT_AND_RESERVE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x04, 0x20


def instruction_sets(cpuid: Cpuid) -> list[str]:
    found = []
    for (leaf, subleaf, register), bits in _BITS.items():
        if leaf <= cpuid(leaf & _EXTENDED, 0)[_EAX]:  # beyond its last leaf, a processor answers with another one
            word = cpuid(leaf, subleaf)[register]
            found += [name for bit, name in (each.split(":") for each in bits.split()) if word >> int(bit) & 1]
    return sorted(found)


def on_windows() -> list[str]:
    """With the registers that Windows lets a program use. Raises OSError where a policy forbids generated code."""
    if sys.platform != "win32":
        raise OSError("this is not Windows")
    kernel, size = ctypes.WinDLL("kernel32"), ctypes.c_size_t(len(_CODE))
    kernel.VirtualAlloc.restype, kernel.GetEnabledXStateFeatures.restype = ctypes.c_void_p, ctypes.c_uint64
    if not (address := kernel.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)):
        raise ctypes.WinError()
    ctypes.memmove(address, _CODE, len(_CODE))
    if not kernel.VirtualProtect(ctypes.c_void_p(address), size, _EXECUTE_READ, ctypes.byref(ctypes.c_uint32())):
        raise ctypes.WinError()
    function = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(address)

    def cpuid(leaf: int, subleaf: int) -> list[int]:
        function(leaf, subleaf, registers := (ctypes.c_uint32 * 4)())
        return list(registers)

    return [*instruction_sets(cpuid), f"xstate={kernel.GetEnabledXStateFeatures():x}"]
