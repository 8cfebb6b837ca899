"""Memory held by tensors on the training device, and by processes on the host."""

import contextlib
import ctypes
from collections.abc import Iterable
from typing import Any

import psutil
import torch
from torch import nn

MB = 2**20


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def tensor_bytes(tensors: Iterable[Any], device: torch.device) -> int:
    """Bytes behind the tensors that are on a device, counting shared storage once."""
    storages = {}
    for tensor in tensors:
        if not torch.is_tensor(tensor) or nn.parameter.is_lazy(tensor) or tensor.device.type != device.type:
            continue
        for part in _plain_parts(tensor):
            storages[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
    return sum(storages.values())


def _plain_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):  # sharded or quantised
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for held in inner if torch.is_tensor(held) for part in _plain_parts(held)]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]


def state_bytes(model: nn.Module, optimizers: list[torch.optim.Optimizer], device: torch.device) -> dict[str, int]:
    states = (value for optimizer in optimizers for state in optimizer.state.values() for value in state.values())
    return {
        "weights": tensor_bytes([*model.parameters(), *model.buffers()], device),
        "gradients": tensor_bytes((p.grad for p in model.parameters()), device),
        "optimizer": tensor_bytes(states, device),
    }


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


def heap_bytes() -> int:
    """Bytes allocated and not freed. Resident memory would also grow from fragmentation, and as a cache is read."""
    if not hasattr(libc := ctypes.CDLL(None), "mallinfo2"):
        return psutil.Process().memory_info().rss
    libc.mallinfo2.restype = _MallocInfo
    info = libc.mallinfo2()
    return info.mapped + info.in_use


def host_bytes(also: Iterable[int] = (), skip: Iterable[int] = ()) -> int:
    """This process and its loader workers. Shared pages are divided among their users, so each counts once."""
    own, total = psutil.Process(), 0
    for pid in {own.pid, *(child.pid for child in own.children()), *also} - set(skip):
        with contextlib.suppress(psutil.Error):
            info = psutil.Process(pid).memory_full_info()
            total += getattr(info, "pss", info.rss)
    return total
