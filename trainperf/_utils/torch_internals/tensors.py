"""Tensors' memory and versions, and the operators that write to them."""

import contextlib
import functools
import sys
from typing import Any

import torch
from torch.utils import _python_dispatch

from trainperf._utils.torch_internals.version import TORCH


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """Compiled code runs as it is written under it. An older torch would give up compiling that code for good."""

    def __enter__(self) -> Any:
        stance = contextlib.ExitStack()
        if TORCH < (2, 14) and "torch._dynamo" in sys.modules:
            with contextlib.suppress(RuntimeError):  # within compiled code, the stance cannot be changed
                stance.enter_context(torch.compiler.set_stance("force_eager"))
        vars(self).setdefault("_stances", []).append(stance)  # a mode may be entered again within itself
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        with vars(self)["_stances"].pop():
            super().__exit__(*error)


def version_of(tensor: torch.Tensor) -> int:
    """Autograd's count of changes in place. Writes through `.data`, and BatchNorm's to its statistics, escape it."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if version_of(tensor) != version:
        arguments: Any = ((tensor,), (version,)) if TORCH >= (2, 7) else (tensor, version)
        torch._C._autograd._unsafe_set_version_counter(*arguments)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def memory_users(tensor: torch.Tensor) -> int:
    """How many tensors and storage objects hold its memory."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor. The public accessors refuse one that is not coalesced."""
    return [tensor._indices(), tensor._values()]


def shared_storage(size: int) -> torch.UntypedStorage:
    """Bytes in shared memory, without the copy that `share_memory_` makes."""
    return torch.UntypedStorage._new_shared(size)


def multiply_all(tensors: list[torch.Tensor], factor: Any) -> None:
    torch._foreach_mul_(tensors, factor)


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call of an `aten` operator changes in place."""
    tensors: list[torch.Tensor] = []
    for position, name in _written_arguments(operator):
        value = args[position] if position < len(args) else kwargs.get(name)
        tensors += value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tensors


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments if hasattr(operator, "_schema") else ())
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


# Matrix products, convolutions and attention, as `aten` names them.
COSTLY_OPERATORS = (
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_mm", "_grouped_mm"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_for_cpu"),
    *("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention"),
)


def without_dispatch_modes() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


def configure_cuda_allocator(options: str) -> None:
    if TORCH < (2, 10):
        torch.cuda.memory._set_allocator_settings(options)
    else:
        torch._C._accelerator_setAllocatorSettings(options)


def allows_tf32() -> bool:
    """In CUDA's matrix products, by whichever of torch's switches."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if TORCH >= (2, 9) else matmul.allow_tf32


def has_cuda_kernel(operator: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{operator}", "CUDA")


def dispatch_modes() -> list[Any]:
    return torch.utils._python_dispatch._get_current_dispatch_mode_stack()
