"""Every private name of torch that trainperf uses. tests/test_torch_internals.py fails by name when one is gone."""

import sys
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Modules

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
# The attribute in which `Module.compile` keeps the compiled call.
COMPILED_CALL = "_compiled_call_impl"
# What torch itself keeps in a module's `__dict__`: its parameters, children, hooks and mode.
MODULE_ATTRIBUTES = frozenset({*vars(nn.Module()), COMPILED_CALL})
FSDP_ATTRIBUTE_PREFIXES = ("__composable_api_", "_is_fsdp_", "_fsdp_")


def buffers_of(module: nn.Module) -> MutableMapping[str, Any]:
    """The module's own table of buffers, including those that are None."""
    return module._buffers


def is_registered(module: nn.Module, name: str) -> bool:
    """Whether the name is that of a parameter or a child."""
    return name in module._parameters or name in module._modules


def uncompiled_call(module: nn.Module) -> Any:
    """What calling the module runs: its hooks and its `forward`."""
    return module._call_impl


# Tensors


def is_sharded(tensor: torch.Tensor) -> bool:
    # Importing DTensor takes a second, and there can be none before it is imported.
    dtensor = sys.modules.get("torch.distributed.tensor")
    return dtensor is not None and isinstance(tensor, dtensor.DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor, outside autograd. Any other tensor is returned as it is."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of changes in place. Writes through `.data`, and BatchNorm's to its statistics, escape it."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if version_of(tensor) != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor. The public accessors refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def shared_storage(size: int) -> torch.UntypedStorage:
    """Bytes in shared memory, without the copy that `share_memory_` makes."""
    return torch.UntypedStorage._new_shared(size)


# The compiler and the profiler


def dynamo_counters() -> dict[str, Any]:
    """torch.compile's counts of frames and graph breaks. Empty until it is imported, which takes seconds."""
    return sys.modules["torch._dynamo.utils"].counters if "torch._dynamo.utils" in sys.modules else {}


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled()
