"""On a GPU an index out of range ends the process. In part of a batch, an index may point to a sample that is gone."""

from collections.abc import Iterator
from typing import Any

import torch

from trainperf._utils import torch_internals


class CheckedIndices(torch_internals.TorchDispatchMode):
    """Raise IndexError before the kernel runs, as a CPU would. Each check waits for the device."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) == "aten":
            given = dict(zip(torch_internals.argument_names(func), args, strict=False))
            for index, size in _indices(func.overloadpacket.__name__, given):
                if index.numel() and (int(index.max()) >= size or int(index.min()) < -size):
                    raise IndexError(f"index {int(index.abs().max())} is out of bounds for a size of {size}")
        return func(*args, **kwargs or {})


def _indices(operator: str, given: dict[str, Any]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor of indices, with the size of the dimension that it indexes."""
    source = given.get("self")
    if not isinstance(source, torch.Tensor) or not source.dim():
        return
    if isinstance(given.get("index"), torch.Tensor) and "dim" in given:  # gather, scatter, index_select, index_add
        yield given["index"], source.shape[given["dim"]]
    elif operator == "nll_loss_forward":  # the classes of a contrastive loss are the samples
        yield given["target"][given["target"] != given["ignore_index"]], source.shape[-1]
    elif "index" in operator and isinstance(given.get("indices"), list | tuple):
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < source.dim():
                yield index, source.shape[dim]
            dim += index.dim() if is_mask else 1
