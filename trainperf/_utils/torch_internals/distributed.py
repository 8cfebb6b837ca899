"""Sharded tensors and process groups."""

import socket
import sys
from typing import Any

import torch
from torch import nn

from trainperf._utils.torch_internals.version import TORCH

# Before, FSDP2 needed streams and an averaging collective that only GPUs had.
SHARDS_ON_CPU = TORCH >= (2, 8)


def is_sharded(tensor: torch.Tensor) -> bool:
    # Importing DTensor takes a second, and there can be none before it is imported.
    dtensor = sys.modules.get("torch.distributed.tensor")
    return dtensor is not None and isinstance(tensor, dtensor.DTensor)


def remove_sharding_state(module: nn.Module) -> None:
    """Take FSDP2's and tensor parallelism's class, hooks and records from one module. Its weights are left alone."""
    from torch.distributed import _composable_state
    from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
    from torch.distributed.fsdp import FSDPModule

    if isinstance(module, FSDPModule):
        module.__class__ = type(module).__bases__[-1]
    marks = "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied"
    for name in (STATE_KEY, REGISTRY_KEY, *marks):
        vars(module).pop(name, None)
    _composable_state._module_state_mapping.pop(module, None)
    for hooks in (table for name, table in vars(module).items() if name.endswith("_hooks") and isinstance(table, dict)):
        for key, hook in list(hooks.items()):
            if str(getattr(getattr(hook, "hook", hook), "__module__", "")).startswith("torch.distributed."):
                del hooks[key]


def collectives_made() -> int:
    """How many collectives this rank has begun in the default group."""
    group: Any = torch.distributed.group.WORLD if torch.distributed.is_initialized() else None
    return group._get_sequence_number_for_group() if group else 0


def own_shard(whole: torch.Tensor, like: Any) -> torch.Tensor:
    """Of a tensor that every rank has. All of them must call this, since torch 2.6 sends the first rank's."""
    from torch.distributed.tensor import distribute_tensor

    options: dict[str, Any] = {"src_data_rank": None} if TORCH >= (2, 7) else {}
    return distribute_tensor(whole, like.device_mesh, like.placements, **options)


def load_shards_alone(tensors: dict[str, torch.Tensor], folder: Any) -> None:
    """Fill whole tensors from a distributed checkpoint, without the other ranks."""
    from torch.distributed.checkpoint import FileSystemReader, state_dict_loader

    state_dict_loader._load_state_dict(tensors, FileSystemReader(folder), no_dist=True)


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def abort_process_groups() -> None:
    torch.distributed.distributed_c10d._abort_process_group()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor, outside autograd. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def store_on(listener: socket.socket) -> dict[str, Any]:
    """The arguments with which a TCPStore takes over this socket. An older torch's libuv server cannot."""
    return {"master_listen_fd": listener.detach(), "use_libuv": TORCH >= (2, 9)}


def keeps_ranks_in_step(ddp: Any) -> bool:
    """False for DDP over some of the ranks, or within `join`, where one may run out of batches early."""
    return ddp.process_group.size() == torch.distributed.get_world_size() and not ddp._join_config.enable
