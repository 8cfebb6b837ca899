"""The NVIDIA GPUs that this process may use. NVML is asked, because unlike CUDA it is safe to use before a fork."""

import contextlib
import functools
import os
from dataclasses import dataclass
from typing import Any

from trainperf._utils.optional import pynvml


@dataclass(frozen=True)
class Gpu:
    """A whole GPU or a MIG instance."""

    name: str
    uuid: str  # unlike an index, it is the same in every container and Slurm job
    memory: int  # 0 where it is shared with the host
    exclusive: bool  # compute mode EXCLUSIVE_PROCESS


@functools.cache
def gpus() -> list[Gpu]:
    """The visible ones, in the order in which CUDA numbers them."""
    if not pynvml:
        return []
    try:
        pynvml.nvmlInit()
        boards = [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
        present = [_instances(board) for board in boards]
    except pynvml.NVMLError:  # no driver, or no permission
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [instances[0] for instances in present if instances]
    chosen = []
    for name in visible.split(","):
        if not (gpu := _find(name.strip(), present)):
            break  # CUDA too ignores everything from the first name that is not valid
        chosen.append(gpu)
    return chosen


def busy_share(gpu: Gpu) -> float:
    """The share of the last second or so in which any process ran a kernel on it. 0 where it does not tell."""
    handle = _query(pynvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
    return getattr(handle and _query(pynvml.nvmlDeviceGetUtilizationRates, handle), "gpu", 0) / 100


def driver_version() -> str:
    return pynvml.nvmlSystemGetDriverVersion()


def _find(name: str, present: list[list[Gpu]]) -> Gpu | None:
    """By its index, or by a unique prefix of its UUID."""
    if name.isdigit():
        return next(iter(present[int(name)]), None) if int(name) < len(present) else None
    matches = [gpu for instances in present for gpu in instances if name and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def _instances(board: Any) -> list[Gpu]:
    """The board itself, or under MIG its instances."""
    exclusive = _query(pynvml.nvmlDeviceGetComputeMode, board) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    handles = [board]
    if (_query(pynvml.nvmlDeviceGetMigMode, board) or [None])[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        slots = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(board))
        found = (_query(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, board, slot) for slot in slots)
        handles = [handle for handle in found if handle is not None]
    return [
        Gpu(
            name=pynvml.nvmlDeviceGetName(handle),
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            memory=getattr(_query(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", 0),
            exclusive=exclusive,
        )
        for handle in handles
    ]


def _query(function: Any, *args: Any) -> Any:
    """None where the GPU lacks the feature, or the MIG slot is empty."""
    with contextlib.suppress(pynvml.NVMLError):
        return function(*args)
    return None
