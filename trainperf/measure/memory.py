"""Memory held by tensors on the training device, and by processes on the host."""

import contextlib
import ctypes
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from trainperf._utils.optional import psutil
from trainperf._utils.torch_internals import sparse_parts

MB = 2**20
# The host's allocator, cuBLAS and cuDNN raise plain errors.
_OUT_OF_MEMORY = (
    "can't allocate memory",
    "out of memory",
    "not enough memory",
    "std::bad_alloc",
    "STATUS_ALLOC_FAILED",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY)


def device_peak(device: torch.device) -> int:
    """The most that CUDA's allocator has held for tensors since its peak was reset. 0 on any other device."""
    return torch.cuda.max_memory_allocated(device) + graph_pool_bytes(device) if device.type == "cuda" else 0


def graph_pool_bytes(device: torch.device) -> int:
    """What CUDA graphs keep for their activations. A replay allocates nothing, so the allocator counts it as free."""
    pools = (segment for segment in allocator_segments(device) if any(segment["segment_pool_id"]))
    return sum(segment["total_size"] - segment["allocated_size"] for segment in pools)


def allocator_segments(device: torch.device) -> list[dict[str, Any]]:
    """Only torch's own allocator can list them: `backend:cudaMallocAsync` and plugged-in ones raise."""
    with contextlib.suppress(RuntimeError):
        segments = torch.cuda.memory_snapshot() if device.type == "cuda" else []
        return [segment for segment in segments if segment["device"] == device.index]
    return []


def tensor_bytes(tensors: Iterable[Any], device: torch.device) -> int:
    """Bytes behind the tensors that are on a device, counting shared storage once."""
    storages = {}
    for tensor in tensors:
        if not torch.is_tensor(tensor) or nn.parameter.is_lazy(tensor) or tensor.device.type != device.type:
            continue
        for part in _plain_parts(tensor):
            storages[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
    return sum(storages.values())


def logical_bytes(tensor: torch.Tensor) -> int:
    """The bytes that an operator reads of a tensor: those of its elements, or of a sparse one's values and indices."""
    parts = [tensor] if tensor.layout in (torch.strided, torch.jagged) else _plain_parts(tensor)
    return sum(part.numel() * part.element_size() for part in parts)


def _plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # sharded or quantised
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for held in inner if torch.is_tensor(held) for part in _plain_parts(held)]
    if tensor.is_sparse:
        return sparse_parts(tensor)
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [] if tensor.is_mkldnn else [tensor]  # oneDNN's memory is opaque


def state_bytes(model: nn.Module, optimizers: list[torch.optim.Optimizer], device: torch.device) -> dict[str, int]:
    states = (value for optimizer in optimizers for state in optimizer.state.values() for value in state.values())
    return {
        "weights": tensor_bytes([*model.parameters(), *model.buffers()], device),
        "gradients": tensor_bytes((p.grad for p in model.parameters()), device),
        "optimizer": tensor_bytes(states, device),
    }


class _MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    ]


def heap_bytes() -> int:
    """Bytes allocated and not freed. Resident memory would also grow from fragmentation, and as a cache is read."""
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        return psutil.Process().memory_info().rss
    libc.mallinfo2.restype = _MallocInfo
    info = libc.mallinfo2()
    return info.hblkhd + info.uordblks  # in blocks that are mapped on their own, and in the heap


def host_bytes(also: Iterable[int] = (), skip: Iterable[int] = ()) -> int:
    """This process and its loader workers. Shared pages are divided among their users, so each counts once."""
    process, total = psutil.Process(), 0
    for pid in {process.pid, *(child.pid for child in process.children()), *also} - set(skip):
        with contextlib.suppress(psutil.Error):
            info = psutil.Process(pid).memory_full_info()
            total += getattr(info, "pss", info.rss)
    return total


def container_sizes(model: torch.nn.Module, others: Iterable[Any]) -> dict[str, int]:
    """The length of each list, dict and set on the model's layers, and on other objects such as callbacks."""
    users = [owner for owner in others if not type(owner).__module__.startswith("trainperf.")]
    owners = [*model.named_modules(), *((type(owner).__name__, owner) for owner in users)]
    return {
        f"{path}.{name}".lstrip("."): len(value)
        for path, owner in owners
        for name, value in vars(owner).items()
        if isinstance(value, list | dict | set)
    }


def held_bytes(device: torch.device) -> int:
    return heap_bytes() + (torch.cuda.memory_allocated(device) if device.type == "cuda" else 0)
