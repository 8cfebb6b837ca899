"""What a batch holds, whether it is a mapping, a sequence or an object, and copies of it that hold something else."""

import copy
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch


def members_of(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, torch.Tensor | np.ndarray) or callable(node):
        return {}
    slots = [name for name in getattr(type(node), "__slots__", ()) if hasattr(node, name)]
    return {name: getattr(node, name) for name in slots} | getattr(node, "__dict__", {})


def with_members(node: Any, members: dict[Any, Any]) -> Any:
    """A copy of `node` with these members, or `node` itself if they are its own."""
    before = members_of(node) if members else {}
    changed = {key: member for key, member in members.items() if member is not before[key]}
    if not changed:
        return node
    if isinstance(node, list | tuple):
        return type(node)(*members.values()) if hasattr(node, "_fields") else type(node)(members.values())
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return members
    rebuilt = copy.copy(node)
    for key, member in changed.items():
        if isinstance(rebuilt, MutableMapping):
            rebuilt[key] = member
        else:
            object.__setattr__(rebuilt, key, member)  # dataclasses may be frozen
    return rebuilt
