"""Count what is in a batch, whatever its shape."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler


def _members(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, list | tuple):
        return list(batch)
    if dataclasses.is_dataclass(batch):
        return [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    return [] if isinstance(batch, type) else list(getattr(batch, "__dict__", {}).values())


def tensors_in(batch: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif depth:
        for member in _members(batch):
            yield from tensors_in(member, depth - 1)


def _lengths(batch: Any, depth: int = 6) -> Iterator[int]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        yield from batch.shape[:1]
    elif isinstance(batch, PackedSequence):
        yield int(batch.batch_sizes[0])
    elif isinstance(batch, list | tuple) and batch and all(isinstance(item, str) for item in batch):
        yield len(batch)
    elif depth:
        for member in _members(batch):
            yield from _lengths(member, depth - 1)


def count_samples(batch: Any, loader: Any = None, position: int = 0) -> int:
    """The samples in a loader's batch at `position`; 0 if there is no telling.

    The loader is asked first, since a batch's first dimension may be time, or the nodes of a graph.
    """
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is BatchSampler and hasattr(batches.sampler, "__len__"):
        left = len(batches.sampler) - position * batches.batch_size  # type: ignore[arg-type]
        if left > 0:
            return min(batches.batch_size, left)
    lengths = Counter(_lengths(batch))
    expected = getattr(loader, "batch_size", None)
    commonest = lengths.most_common(1)[0][0] if lengths else 0
    # A batch can be short, but a length above the loader's own is some other dimension.
    return expected if expected and (expected in lengths or not 0 < commonest < expected) else commonest


def count_tokens(batch: Any) -> int | torch.Tensor:
    """Tokens without padding, in a batch that has Hugging Face's keys. A tensor, so that the device is not awaited."""
    if not isinstance(batch, Mapping) or not torch.is_tensor(batch.get("input_ids")):
        return 0
    mask = batch.get("attention_mask")
    return mask.sum() if mask is not None and mask.shape == batch["input_ids"].shape else batch["input_ids"].numel()
