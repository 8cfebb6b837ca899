"""Operators and their CPU kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

without_torch_function = torch._C.DisableTorchFunction


@contextlib.contextmanager
def full_precision_products() -> Iterator[None]:
    """Out of the reach of autocast, and of the bf16 that oneDNN may use under `set_float32_matmul_precision`."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        with torch._C._DisableAutocast():
            yield
    finally:
        if was_enabled:  # otherwise another thread may have been first, and will put it back
            torch._C._set_mkldnn_enabled(True)


def call_composite_kernel(operator: Any, *args: Any) -> Any:
    """Torch's own kernel of an operator that has one for all devices, past a CPU kernel that has been added."""
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)


@functools.cache
def own_cpu_kernel(name: str) -> Callable[..., Any] | None:
    """Ask before it is replaced. Before 2.9, torch does not hand its kernels out."""
    if not hasattr(torch.library, "get_kernel"):
        return None
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
    return functools.partial(kernel.call_boxed, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU))


def convolution_layout(images: Tensor, weight: Tensor, *options: Any) -> torch.memory_format:
    """That of a 2-D convolution's output and gradients. The options are those of `aten::convolution`."""
    backend = torch._C._select_conv_backend(images, weight, None, *options)
    return torch._C._conv_determine_backend_memory_format(images, weight, backend)


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It copies rows that are not contiguous, and reads a weight or its transpose in place."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")
