"""End the threads of GNU OpenMP, for which a forked process would wait for ever: https://gcc.gnu.org/PR58378"""

import ctypes
import os
import platform
import struct
import threading
import time

from trainperf._utils.optional import psutil

_OMP_PAUSE_SOFT, _RTLD_DI_TLS_MODID, _PT_TLS = 1, 9, 7


def release_threads() -> bool:
    """Those of the calling thread's pool, in each copy of the library: wheels bring their own. False if it cannot."""
    paths = {region.path for region in psutil.Process().memory_maps() if "libgomp" in os.path.basename(region.path)}
    for path in paths:
        if hasattr(library := ctypes.CDLL(path), "omp_pause_resource_all"):
            library.omp_pause_resource_all(_OMP_PAUSE_SOFT)
        elif (platform.machine(), platform.libc_ver()[0]) == ("x86_64", "glibc") and (size := _thread_local_size(path)):
            _hand_pool_to_ending_thread(library, size)
        elif "/torch/" in path or "/torch.libs/" in path:  # another library's seldom has a pool
            return False
    return True


def _hand_pool_to_ending_thread(library: ctypes.CDLL, size: int) -> None:
    """For the old copy in the wheels of torch 2.6 and its like, which frees a pool only when its owner ends.

    All that the library knows of a thread is in its thread-local storage, which in a new thread is zero.
    """
    count, own = library.omp_get_max_threads(), _thread_local_address(library)

    def take_over() -> None:
        library.omp_set_num_threads(1)  # so that the library is told of this thread's end
        ctypes.memmove(_thread_local_address(library), own, size)
        ctypes.memset(own, 0, size)

    (heir := threading.Thread(target=take_over)).start()
    heir.join()
    while os.path.exists(f"/proc/self/task/{heir.native_id}"):  # `join` does not wait for native destructors
        time.sleep(0.001)
    library.omp_set_num_threads(count)


def _thread_local_address(library: ctypes.CDLL) -> int:
    libc, module_and_offset = ctypes.CDLL(None), (ctypes.c_size_t * 2)()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_TLS_MODID, module_and_offset)
    libc.__tls_get_addr.restype = ctypes.c_void_p
    return libc.__tls_get_addr(module_and_offset)


def _thread_local_size(path: str) -> int:
    """From the program headers of the ELF file."""
    with open(path, "rb") as file:
        start, size, count = struct.unpack("<32xQ14xHH", file.read(58))
        file.seek(start)
        headers = [struct.unpack_from("<I36xQ", file.read(size)) for _ in range(count)]
    return next((in_memory for kind, in_memory in headers if kind == _PT_TLS), 0)
