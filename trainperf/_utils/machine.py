"""Facts about this machine, found without loading torch."""

import contextlib
import functools
import math
import os
import platform
import signal
from importlib import metadata
from pathlib import Path

from trainperf import __version__
from trainperf._utils.nvml import driver_version, gpus
from trainperf._utils.optional import psutil

_LIBRARIES: tuple[str, ...] = ("torch", "torchvision", "lightning", "pytorch_lightning", "transformers", "accelerate")
_LIBRARIES += ("nvidia-dali-cuda130", "nvidia-dali-cuda120")


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def cores() -> int:
    """Cores that this process may use, within its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return min(count, math.ceil(int(quota) / int(period))) if quota.isdigit() else count


def free_memory() -> int:
    """Bytes of host memory that are still available, within the container's limit."""
    free = psutil.virtual_memory().available
    limit = _read("/sys/fs/cgroup/memory.max").strip()
    if not limit.isdigit():
        return free
    used = dict(line.split() for line in _read("/sys/fs/cgroup/memory.stat").splitlines())
    return min(free, int(limit) - int(used.get("anon", 0)) - int(used.get("shmem", 0)))


@functools.cache
def _cpu_info() -> dict[str, str]:
    pairs = (line.partition(":") for line in _read("/proc/cpuinfo").splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_supports(precision: str) -> bool:
    """Whether the CPU has matrix instructions for `bf16` or `fp16`."""
    needed = {"bf16": {"avx512_bf16", "amx_bf16", "bf16"}, "fp16": {"avx512_fp16", "amx_fp16"}}
    return bool(cpu_flags() & needed[precision])


def cpu_flags() -> set[str]:
    return set(_cpu_info().get("flags", _cpu_info().get("Features", "")).split())


def hardware() -> str:
    cpu = f"{cores()} x {_cpu_info().get('model name') or platform.processor() or platform.machine()}"
    # Virtual machines give one name to processors of several generations.
    if cpu_supports("bf16"):
        cpu += " with bf16"
    return f"{len(gpus())} x {gpus()[0].name}, {cpu}" if gpus() else cpu


@functools.cache
def versions() -> dict[str, str]:
    """Of this process's environment. A user's command may run in another."""
    installed = {"python": platform.python_version(), "trainperf": __version__}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed["dali" if "dali" in name else name] = metadata.version(name)
    return installed | ({"driver": driver_version()} if gpus() else {})


def oom_kills() -> int:
    """The kernel's count of out-of-memory kills."""
    counters = _read("/proc/vmstat") + _read("/sys/fs/cgroup/memory.events")
    return sum(int(line.split()[1]) for line in counters.splitlines() if line.startswith("oom_kill "))


def explain_exit(code: int, oom_kills_before: int) -> tuple[str, str]:
    """The status and reason for a process that exited without writing a result."""
    if code == -signal.SIGKILL and oom_kills() > oom_kills_before:
        return "oom", "The kernel killed it for lack of memory. Try micro_batch_size=auto, or fewer workers."
    if code < 0:
        return "crashed", f"It was killed by {signal.Signals(-code).name}."
    return "crashed", f"It exited with status {code} before it had a result."
