"""Count what is in a batch, whatever its shape."""

import contextlib
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, DataLoader, Dataset

_SCALARS = (str, bytes, int, float, type(None))
_LEAVES = (torch.Tensor, np.ndarray)
# A batch may refer to these, and what they hold is not part of it.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, nn.Module, Dataset, DataLoader)
_MAX_DEPTH = 6
_LONG_LIST = 1000


def _members(value: Any) -> list[Any]:
    """What an object stores. None of its code is run: a property may raise, and a lazy mapping may load."""
    kind = type(value)
    if issubclass(kind, (*_LEAVES, *_NOT_DATA)):
        return []
    if issubclass(kind, dict):
        return list(dict.values(value))
    if kind is types.MappingProxyType:
        return list(value.values())
    if issubclass(kind, list | tuple):
        return [] if len(value) > _LONG_LIST and isinstance(value[0], _SCALARS) else list(value)
    members = []
    with contextlib.suppress(AttributeError):
        members += object.__getattribute__(value, "__dict__").values()
    for slot in (slot for base in kind.__mro__ if "__slots__" in vars(base) for slot in vars(base).values()):
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):  # it was never set
                members.append(slot.__get__(value))
    return members


def _parts(value: Any, seen: set[int], depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """The value and all that it holds. A container that is met again, as in a cycle, is left out."""
    if issubclass(type(value), _LEAVES):
        yield value
    elif not issubclass(type(value), _SCALARS) and id(value) not in seen:
        seen.add(id(value))
        yield value
        for member in _members(value) if depth else ():
            yield from _parts(member, seen, depth - 1)


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    return (part for part in _parts(batch, set()) if issubclass(type(part), torch.Tensor))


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
    parts = list(_parts(batch, set()))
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
        if not issubclass(kind, _NOT_DATA) and isinstance(getattr(kind, name, None), property):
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
    stored = (batch, *_members(batch))  # a BatchEncoding keeps a dict in an attribute
    table: Any = next((table for table in stored if issubclass(type(table), dict) and "input_ids" in table), {})
    tokens, mask = dict.get(table, "input_ids"), dict.get(table, "attention_mask")
    if not torch.is_tensor(tokens):
        return 0
    if torch.is_tensor(mask) and not (tokens.is_nested or mask.is_nested) and mask.shape == tokens.shape:
        return mask.sum()
    return tokens.numel()
