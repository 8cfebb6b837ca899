"""Count what is in a batch, whatever its shape."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, DataLoader, Dataset

from trainperf._utils.optional import np
from trainperf._utils.tree import children, walk


def count_samples(batch: Any, loader: Any = None, position: int = 0) -> int:
    """The samples in a loader's batch at `position`; 0 if there is no telling.

    The loader is asked first, since a batch's first dimension may be time, or the nodes of a graph. The batches of
    several loaders, in a list, a dict or a CombinedLoader, are added up.
    """
    if pairs := _batch_of_each_loader(batch, loader):
        return sum(count_samples(part, source, position) for part, source in pairs if part is not None)
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is BatchSampler:
        with contextlib.suppress(TypeError):  # the sampler has no length
            left = len(batches.sampler) - position * batches.batch_size  # type: ignore[arg-type]
            if left > 0:
                return min(batches.batch_size, left)
    parts = list(walk(batch))
    lengths = Counter(filter(None, (_stated_count(part, is_whole=part is batch) for part in parts)))
    lengths = lengths or Counter(filter(None, map(_first_dimension, parts)))
    commonest = lengths.most_common(1)[0][0] if lengths else 0
    expected = getattr(loader, "batch_size", None)
    if not isinstance(expected, int):
        return commonest
    # A batch can be short, but a length above the loader's own is some other dimension.
    return commonest if 0 < commonest < expected and expected not in lengths else expected


def _batch_of_each_loader(batch: Any, loader: Any) -> list[tuple[Any, Any]]:
    loaders = getattr(loader, "iterables", loader)
    if loaders is not loader and type(batch) is tuple and [type(index) for index in batch[1:]] == [int, int]:
        batch = batch[0]  # a CombinedLoader yields the batch with its own index and that of its loader
        if isinstance(loaders, DataLoader):
            return [(batch, loaders)]
    if not isinstance(loaders, dict | list | tuple) or not _has_loader(loaders):
        return []
    if isinstance(loaders, dict):
        matches = issubclass(type(batch), dict) and batch.keys() == loaders.keys()
        return [(batch[key], loaders[key]) for key in loaders] if matches else []
    matches = issubclass(type(batch), list | tuple) and len(batch) == len(loaders)
    return list(zip(batch, loaders, strict=True)) if matches else []


def _has_loader(loaders: Any) -> bool:
    """A plain list of batches is a loader too. Its first member tells it from a list of loaders."""
    if not isinstance(loaders, dict | list | tuple):
        return isinstance(loaders, DataLoader)
    return _has_loader(next(iter(loaders.values() if isinstance(loaders, dict) else loaders), None))


def _stated_count(part: Any, is_whole: bool) -> int | None:
    """The samples in a part that keeps them apart itself, while its tensors' first dimension is something else."""
    kind = type(part)
    if issubclass(kind, PackedSequence):
        return int(part.batch_sizes[0])
    if issubclass(kind, list | tuple):
        return len(part) if not is_whole and _is_uncollated(part) else None
    # PyTorch Geometric's name, and DGL's and TensorDict's.
    for name in ("num_graphs", "batch_size"):
        if not issubclass(kind, nn.Module | Dataset | DataLoader) and isinstance(getattr(kind, name, None), property):
            with contextlib.suppress(Exception):
                count = getattr(part, name)
                return int(count[0] if isinstance(count, torch.Size) else count)
    return None


def _is_uncollated(members: Any) -> bool:
    """Whether each member is one sample: detection targets, or sequences of many lengths."""
    if len(members) < 2:
        return False
    if all(type(member) is dict for member in members):
        alike = all(member.keys() == members[0].keys() for member in members)
        return alike and any(key in members[0] for key in ("boxes", "labels", "masks", "image_id"))
    if not all(issubclass(type(member), torch.Tensor) and member.dim() and not member.is_nested for member in members):
        return False
    alike = len({(member.dtype, member.shape[1:]) for member in members}) == 1
    return alike and len({len(member) for member in members}) > 1


def _first_dimension(part: Any) -> int | None:
    kind = type(part)
    if issubclass(kind, torch.Tensor):
        return part.size(0) if part.dim() else None
    if issubclass(kind, np.ndarray):
        return len(part) if part.ndim else None
    if issubclass(kind, list | tuple) and all(type(member) is str for member in part):
        return len(part)
    return None


def count_tokens(batch: Any) -> int | torch.Tensor:
    """Tokens without padding, in a batch that has Hugging Face's keys. A tensor, so that the device is not awaited."""
    if not issubclass(type(batch), Mapping):
        return 0
    table = children(batch)
    if "input_ids" not in table:  # a mapping of the user's own keeps a dict in an attribute
        table = next((children(inner) for inner in table.values() if type(inner) is dict and "input_ids" in inner), {})
    tokens, mask = table.get("input_ids"), table.get("attention_mask")
    if not torch.is_tensor(tokens):
        return 0
    if torch.is_tensor(mask) and not (tokens.is_nested or mask.is_nested) and mask.shape == tokens.shape:
        return mask.sum()
    return tokens.numel()
