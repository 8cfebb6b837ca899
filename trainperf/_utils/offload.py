"""Keep what a forward pass saves for its backward pass on the host."""

from collections.abc import Callable

import torch

from trainperf._utils.snapshot_entries import has_plain_memory


def save_on_host() -> torch.autograd.graph.saved_tensors_hooks:
    """Unlike `save_on_cpu`, it copies no weights and keeps the strides: attention kernels need a mask's padded rows."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda unpack: unpack())


def _pack(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    is_weight, tensor = isinstance(tensor, torch.nn.Parameter), tensor.detach()
    if is_weight or not has_plain_memory(tensor) or not tensor.numel():
        return lambda: tensor
    device, shape, strides = tensor.device, tensor.shape, tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = tensor.as_strided((span,), (1,)).cpu()
    return lambda: memory.to(device).as_strided(shape, strides)
