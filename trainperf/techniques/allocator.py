"""Set up the allocator: to keep freed memory for reuse, or to expose reads of memory that was never written."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import torch

from trainperf._utils.patch import Undo
from trainperf._utils.torch_internals import configure_cuda_allocator
from trainperf.errors import NoEffect

# mallopt's parameters, from malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _PERTURB = -1, -3, -4, -6
_PLUG_BYTES = 4 * 2**20
_plugs: list[ctypes.c_void_p] = []
_pooling: list[object] = []  # one for each run that has asked for it


def pooled_allocator(device: torch.device) -> Undo:
    if device.type == "cuda":
        return _expandable_segments()
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        raise NoEffect("pooling needs a CUDA device, or a CPU with glibc")
    # glibc hands large freed blocks back to the kernel, and each step then faults them in again.
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    while _plugs:
        libc.free(_plugs.pop())
    _pooling.append(device)

    def undo() -> None:
        _pooling.pop()
        if _pooling:
            return
        libc.mallopt(_MMAP_MAX, 65536)
        libc.malloc_trim(0)
        _plug_holes(libc)
        # glibc's self-adjusting thresholds cannot be switched on again; these are where they settle.
        libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_TRIM_THRESHOLD, 64 * 2**20)

    return undo


def _plug_holes(libc: ctypes.CDLL) -> None:
    """A heap cannot shrink past a live block, and its holes would go on serving as a pool, flattering the baseline.

    The plugs are never written, so they take no memory.
    """
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.mallopt(_MMAP_THRESHOLD, _PLUG_BYTES)
    end = libc.sbrk(ctypes.c_ssize_t(0))
    while (block := ctypes.c_void_p(libc.malloc(_PLUG_BYTES))).value and block.value + _PLUG_BYTES < end:
        _plugs.append(block)
    libc.free(block)


@contextlib.contextmanager
def poisoned_host_memory() -> Iterator[None]:
    """Fill each new block with 3e38, so that a kernel which reads memory that it never wrote is wrong every time.

    oneDNN's bf16 gradient of a 3 x 3 convolution on a 1 x 1 input does, and is right whenever it finds zeros.
    """
    mallopt = ctypes.CDLL(None).mallopt if platform.libc_ver()[0] == "glibc" else lambda *_: None
    mallopt(_PERTURB, 0x7F ^ 0xFF)
    try:
        yield
    finally:
        mallopt(_PERTURB, 0)


def _expandable_segments() -> Undo:
    configured = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or ""
    if "expandable_segments:True" in configured:
        raise NoEffect("the environment already turns expandable segments on")
    # Each call resets the options that it does not name, so the user's are repeated.
    prefix = f"{configured}," if configured else ""
    configure_cuda_allocator(f"{prefix}expandable_segments:True")
    return lambda: configure_cuda_allocator(f"{prefix}expandable_segments:False")
