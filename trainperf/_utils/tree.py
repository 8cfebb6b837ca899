"""Walk a sample or a batch, whether it is made of mappings, sequences, named tuples, dataclasses or other objects.

Reading runs none of the batch's own code: a property may raise, and a lazy mapping may load more data. So a mapping
that is not a dict or a UserDict is walked by its attributes. torch's pytree and Lightning's `apply_to_collection` do
not serve, because they take unregistered objects for leaves and rebuild containers that have not changed.
"""

import copy
import enum
import functools
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from trainperf._utils.crawl import attributes
from trainperf._utils.optional import np

_SCALARS = (str, bytes, int, float, complex, type(None), np.generic, enum.Enum)
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial)
# A batch may refer to a model or a dataset, but their contents are no part of it.
_LEAVES = (torch.Tensor, np.ndarray, nn.Module, Dataset, DataLoader, *_SCALARS, *_CODE)
_MAX_OBJECT_DEPTH = 6  # containers may nest without limit
_LONG_LIST = 1000

_Pairs = Iterable[tuple[Any, Any]]


def children(node: Any) -> dict[Any, Any]:
    """What the node holds directly, by key, position or attribute name. Empty for a leaf."""
    read = _reader(type(node))  # type: ignore[arg-type]
    return dict(read(node)) if read else {}


def with_children(node: Any, new: dict[Any, Any]) -> Any:
    """A copy of the node, of the same type, with these children replaced. The node itself if none of them differs."""
    old = children(node) if new else {}
    changes = {key: child for key, child in new.items() if child is not old[key]}
    return _rebuilt(node, changes) if changes else node


def walk(batch: Any) -> Iterator[Any]:
    """Yield the batch and all that it holds, parents first. A container that is met again is left out."""
    return _walk(batch, set(), _MAX_OBJECT_DEPTH)


def find(batch: Any, kind: Any) -> Iterator[Any]:
    """Yield the values of this type, or tuple of types, in order."""
    return (node for node in walk(batch) if issubclass(type(node), kind))


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    return find(batch, torch.Tensor)


def tree_map(batch: Any, kind: Any, function: Callable[[Any], Any], *, enter_objects: bool = True) -> Any:
    """Replace each value of this type by `function(value)`. The batch itself is not changed.

    Only the containers on the way to a new value are copied. A value that occurs twice is replaced by one result.
    Without `enter_objects`, only dicts, UserDicts and sequences are entered.
    """
    return _map(batch, kind, function, {}, _MAX_OBJECT_DEPTH if enter_objects else 0)


def _walk(node: Any, seen: set[int], depth: int) -> Iterator[Any]:
    read = _reader(type(node))  # type: ignore[arg-type]
    if read is None:
        yield node
    elif id(node) not in seen:
        seen.add(id(node))
        yield node
        depth -= read is _attribute_pairs
        if depth >= 0 and not _is_long_scalar_list(node, read):
            for _, child in read(node):
                yield from _walk(child, seen, depth)


def _map(node: Any, kind: Any, function: Callable[[Any], Any], done: dict[int, Any], depth: int) -> Any:
    if issubclass(type(node), kind):
        if id(node) not in done:
            done[id(node)] = function(node)
        return done[id(node)]
    read = _reader(type(node))  # type: ignore[arg-type]
    depth -= read is _attribute_pairs
    if read is None or depth < 0 or _is_long_scalar_list(node, read):
        return node
    if id(node) not in done:
        done[id(node)] = node  # what a cycle leads back to
        changes = {
            key: new for key, child in read(node) if (new := _map(child, kind, function, done, depth)) is not child
        }
        if changes:
            done[id(node)] = _rebuilt(node, changes)
    return done[id(node)]


def _is_long_scalar_list(node: Any, read: Any) -> bool:
    return read is enumerate and len(node) > _LONG_LIST and issubclass(type(node[0]), _SCALARS)


@functools.lru_cache(maxsize=1024)
def _reader(kind: Any) -> Callable[[Any], _Pairs] | None:
    """The function that lists the children of this type's objects, or None for a leaf."""
    if issubclass(kind, _LEAVES):
        return None
    if issubclass(kind, dict):
        return dict.items
    if issubclass(kind, list | tuple | deque):
        return enumerate
    if issubclass(kind, UserDict):  # such as Hugging Face's BatchEncoding
        return lambda node: node.data.items()
    return types.MappingProxyType.items if kind is types.MappingProxyType else _attribute_pairs


def _attribute_pairs(node: Any) -> _Pairs:
    return attributes(node).items()


def _rebuilt(node: Any, changes: dict[Any, Any]) -> Any:
    kind = type(node)
    if issubclass(kind, tuple):
        items = [changes.get(position, item) for position, item in enumerate(node)]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if kind is types.MappingProxyType:
        return kind(dict(node) | changes)
    rebuilt, has_items = copy.copy(node), _reader(kind) is not _attribute_pairs  # type: ignore[arg-type]
    for key, child in changes.items():
        if has_items:
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # a dataclass may be frozen
    return rebuilt
