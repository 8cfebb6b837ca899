"""Find the 16-bit tensors that a step has left behind, and give them the dtype that the script expects."""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.patch import Undo
from trainperf._utils.snapshot import MAX_DEPTH, is_helper
from trainperf._utils.snapshot_entries import SCALARS
from trainperf._utils.tree import tree_map

# A list is read from its end, where a step appends. After so many other items it is taken for a dataset, or as done.
_MAX_MISSES = 16
Place = tuple[Any, Any]  # a container, and a key in it


def find_kept(roots: Iterable[Any], dtype: torch.dtype, submodules: bool = True) -> list[Place]:
    """Where the modules, dicts and other objects hold a tensor of this dtype, or a tuple with one. Not parameters."""
    seen: set[int] = set()

    def holds(value: Any) -> bool:
        if issubclass(type(value), tuple):
            return any(map(holds, value[:_MAX_MISSES]))
        return type(value) is torch.Tensor and value.dtype == dtype

    def search(table: Any, keys: Iterable[Any], depth: int, patience: float = float("inf")) -> Iterator[Place]:
        misses = 0
        for key in keys:
            value, misses = table[key], misses + 1
            if not issubclass(type(value), SCALARS):
                for place in [(table, key)] if holds(value) else enter(value, depth - 1):
                    misses = 0
                    yield place
            if misses > patience:
                return

    def enter(value: Any, depth: int, is_root: bool = False) -> Iterator[Place]:
        kind: Any = type(value)
        if not depth or id(value) in seen:
            return
        seen.add(id(value))
        if issubclass(kind, list | deque):
            yield from search(value, reversed(range(len(value))), depth, _MAX_MISSES)
        elif issubclass(kind, dict):
            yield from search(value, reversed(value), depth, 16 * _MAX_MISSES)
        elif issubclass(kind, nn.Module):
            _, buffers, children = torch_internals.tables_of(value)
            yield from search(buffers, buffers, depth)
            yield from search(vars(value), vars(value).keys() - torch_internals.MODULE_ATTRIBUTES, depth)
            for child in children.values() if submodules else ():
                yield from enter(child, depth)
        elif (is_root or is_helper(kind)) and hasattr(value, "__dict__"):
            yield from search(vars(value), list(vars(value)), depth)

    return [place for root in roots for place in enter(root, MAX_DEPTH, is_root=True)]


def widen(places: list[Place], dtype: torch.dtype) -> Undo:
    """Put fp32 copies in these places. A tensor keeps its autograd graph."""
    undo = contextlib.ExitStack()
    with torch.inference_mode(False), torch.enable_grad():
        for table, key in places:
            undo.callback(table.__setitem__, key, table[key])
            table[key] = tree_map(table[key], torch.Tensor, lambda each: each.float() if each.dtype == dtype else each)
    return undo.close
