"""What it takes to fork a process in which a user's script has run."""

import contextlib
import ctypes
import fcntl
import os
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import torch

from trainperf._utils import openmp
from trainperf._utils.optional import psutil

# tqdm's thread only redraws bars that have stalled.
_IGNORED_THREADS = ("TMonitor",)
# Most native pools, such as OpenBLAS's and Arrow's, start anew after a fork. Those with these names do not.
_FORK_UNSAFE_POOLS = ("polars", "rayon", "tokio", "tf_", "grpc")
_IDLE_AT_IMPORT = "polars-ooc-"  # it cleans up files. Polars starts its pools only when it is first used


def why_not_forkable(module: torch.nn.Module) -> str | None:
    """What the script holds that a forked trial would lose, or share with the other trials."""
    if has_started_cuda():
        return "it has initialised CUDA"
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and type(thread).__name__ not in _IGNORED_THREADS:
            return f"it runs a thread ({thread.name})"
    if pool := _fork_unsafe_pool():
        return f"it runs native threads ({pool})"
    if any(map(_is_working, psutil.Process().children())):
        return "it has child processes"
    _close_hub_connections()
    if any(target.startswith("socket:") for _, target in _open_descriptors()):
        return "it has a socket open"
    tensors = (*module.parameters(), *module.buffers())
    if any(type(tensor) in (torch.Tensor, torch.nn.Parameter) and _is_shared(tensor) for tensor in tensors):
        return "its weights are in shared memory"
    if not openmp.release_threads():
        return "its OpenMP library cannot release its threads"
    return None


def has_started_cuda() -> bool:
    """Through torch or any other library. A forked process could not use it."""
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # Only the driver can tell. NVML, which is safe to fork, opens the same device files.
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _close_hub_connections() -> None:
    """Any `from_pretrained` leaves an idle one open. Hugging Face's client makes a new one when it next needs it."""
    if hub := sys.modules.get("huggingface_hub.utils"):
        for name in ("close_session", "reset_sessions"):  # from 1.0 on, and before
            getattr(hub, name, lambda: None)()


def _fork_unsafe_pool() -> str | None:
    # Hugging Face's tokenizers give their pool up after a fork, unless this variable insists on it.
    if "tokenizers" in sys.modules and os.environ.get("TOKENIZERS_PARALLELISM", "").lower() in ("true", "1"):
        return "tokenizers"
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            name = (task / "comm").read_text().strip()
            if (
                int(task.name) != os.getpid()
                and name.startswith(_FORK_UNSAFE_POOLS)
                and not name.startswith(_IDLE_AT_IMPORT)
                and name != psutil.Process().name()
            ):
                return name
    return None


def _is_shared(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.device.type == "cpu" and tensor.is_shared()


def _is_working(child: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return child.status() != psutil.STATUS_ZOMBIE and "resource_tracker" not in " ".join(child.cmdline())
    return False


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # a script may have put anything there
            stream.flush()


def reopen_files() -> None:
    """A forked process shares each open file's position with its parent, so one trial's reads would move the next's."""
    for descriptor, _ in _open_descriptors():
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode) or flags & (os.O_APPEND | os.O_PATH):
            continue
        with contextlib.suppress(OSError):  # its permissions have changed since
            reopened = os.open(f"/proc/self/fd/{descriptor}", flags & os.O_ACCMODE)
            os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(reopened)


def _open_descriptors() -> Iterator[tuple[int, str]]:
    """Each with what it refers to, apart from the standard streams."""
    for name in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{name}")
        except FileNotFoundError:  # the one that the listing itself used
            continue
        if int(name) > 2:
            yield int(name), target
