"""Private names of torch's that tensor subclasses need."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing as return_and_correct_aliasing

without_torch_function = torch._C.DisableTorchFunctionSubclass


def tensor_without_memory(kind: Any, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass, with the shape and strides of `like`."""
    layout = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    tensor = torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=dtype, device=device, **layout)  # type: ignore
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # an extension in C++ would otherwise get a null pointer
    return tensor


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def shares_memory(operator: Any) -> bool:
    """Whether an `aten` operator writes to an argument, or returns a view of one."""
    return any(argument.alias_info for argument in operator._schema.arguments)


@contextlib.contextmanager
def as_the_caller() -> Iterator[None]:
    """Within `__torch_dispatch__`: operators meet autograd and autocast again, as the caller's did."""
    with torch.overrides.enable_reentrant_dispatch():
        # That also brings back the keys of a dispatch mode which has passed the operator on, and left the stack.
        for key in () if has_dispatch_mode() else ("Python", "PythonTLSSnapshot"):
            torch._C._dispatch_tls_set_dispatch_key_included(getattr(torch._C.DispatchKey, key), False)
        yield
