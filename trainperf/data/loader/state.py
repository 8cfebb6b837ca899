"""Digests of what a data set's samples can depend on in this process: its attributes, its code and their globals."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import types
import zlib
from collections.abc import Collection, Iterator, Mapping
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from trainperf._utils.source import globals_used, is_library
from trainperf.data.loader.randomness import GENERATORS
from trainperf.data.loader.slots import LONG, Slot, is_dataset
from trainperf.data.transforms.recognise import torchvision_name

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
_CODE = (type, types.FunctionType)
_DEPTH = 24
_MANY_PARTS = 5000  # from here on, a collection is digested whole


class State:
    """`digests` has one for each part, under a path such as `dataset.loader.size`.

    `instead` maps the id of a part to what counts in its place. Parts at or below an `ignored` path do not count.
    """

    def __init__(self, root: Any, instead: Mapping[int, Any] | None = None, ignored: Collection[str] = ()) -> None:
        self.digests: dict[str, str] = {}
        self.named: list[Any] = []  # the values that may name files
        self._instead, self._ignored = instead or {}, ignored
        self._seen: dict[int, Any] = {}
        self.places: dict[str, tuple[Slot, Any]] = {}  # the parts that can be assigned, each with its value
        self._add("dataset", root, 0)

    def looks_unchanged(self) -> bool:
        """Quick enough for every batch. It sees each assignment, but no change inside an array or a long list."""
        return all(slot.get() is value for slot, value in self.places.values())

    def differences(self, other: "State") -> list[str]:
        paths = self.digests.keys() | other.digests.keys()
        return sorted(path for path in paths if self.digests.get(path) != other.digests.get(path))

    def _add(self, path: str, value: Any, depth: int) -> None:
        if path in self._ignored:
            return
        value = self._instead.get(id(value), value)
        kind = type(value)
        if issubclass(kind, str | os.PathLike | list | tuple | np.ndarray | dict):
            self.named.append(value)
        if kind in _PLAIN or depth > _DEPTH or (kind in (list, tuple, dict) and len(self.digests) > _MANY_PARTS):
            self.digests[path] = _digest(value)
            return
        if id(value) in self._seen:
            self.digests[path] = "as before"
            return
        self._seen[id(value)] = value
        own, parts = _parts(value)
        self.digests[path] = _digest(own)
        for name, part in parts:
            if type(part) is Slot and f"{path}.{name}" not in self._ignored:
                self.places[f"{path}.{name}"] = part, part.get()
            self._add(f"{path}.{name}", part.get() if type(part) is Slot else part, depth + 1)


def _parts(value: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """What stands for the value itself, and its named parts. A part that can be assigned is given as its Slot."""
    kind = type(value)
    if kind is types.FunctionType:
        if is_library(value.__module__):
            return _name(value), []
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts = [(name, Slot(cell, "cell_contents")) for name, cell in cells]
        parts += [(name, Slot(table, name)) for table, name in globals_used(value)]
        return _code(value.__code__), [*parts, ("defaults", (value.__defaults__, value.__kwdefaults__))]
    if issubclass(kind, type):
        bases = [base for base in reversed(value.__mro__) if not is_library(base.__module__)]
        members = {name: member for base in bases for name, member in vars(base).items()}
        wanted = [name for name in members if type(members[name]) is types.FunctionType or not name.startswith("__")]
        members |= {name: Slot(value, name) for name in wanted if not hasattr(type(members[name]), "__get__")}
        return _name(value), [(name, members[name]) for name in wanted if name != "__init__"]
    if kind in (staticmethod, classmethod, property):
        return None, [("function", value.fget if kind is property else value.__func__)]
    if kind is types.MethodType:
        return None, [("function", value.__func__), *_named_by(value.__func__, value.__self__, set())]
    if kind is functools.partial:
        return None, [("function", value.func), ("args", value.args), ("keywords", value.keywords)]
    if kind is dict and len(value) <= LONG:
        return _digest(list(value)), [(i, Slot(value, key)) for i, key in enumerate(value)]
    if kind in (list, tuple) and (len(value) <= LONG or issubclass(type(value[0]), Dataset)):
        return len(value), [(i, Slot(value, i) if kind is list else member) for i, member in enumerate(value)]
    if _is_made_of_attributes(value):
        return None, [("class", kind), *((name, Slot(vars(value), name)) for name in vars(value))]
    return value, []


def _is_made_of_attributes(value: Any) -> bool:
    kind = type(value)
    is_data = issubclass(kind, dict | list | tuple | set | np.ndarray | torch.Tensor | types.ModuleType)
    is_data = is_data or issubclass(kind, GENERATORS)
    if is_data or not hasattr(value, "__dict__") or kind.__module__.startswith("datasets."):
        return False
    return (
        not is_library(kind.__module__)
        or is_dataset(value)
        or bool(torchvision_name(value))
        or kind.__name__ in _HOLDERS
    )


_HOLDERS = ("StandardTransform", "Namespace", "SimpleNamespace")


def _named_by(function: Any, owner: Any, done: set[str]) -> Iterator[tuple[str, Any]]:
    """What a method reads of its object. A data module holds much more than its `collate` or `augment` needs."""
    code = getattr(function, "__code__", None)
    if code is None or is_library(function.__module__) or not hasattr(owner, "__dict__"):
        yield "self", owner
        return
    for name in _names(code):
        if name in done:
            continue
        done.add(name)
        member = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
        if name in vars(owner):
            yield name, Slot(vars(owner), name)
        elif member is not None:
            yield name, member
            yield from _named_by(getattr(member, "fget", member), owner, done) if _has_code(member) else ()


def _has_code(member: Any) -> bool:
    return isinstance(member, types.FunctionType | property)


def _names(code: types.CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, types.CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _code(code: types.CodeType) -> str:
    """Without line numbers, so that an edit elsewhere in the file changes nothing."""
    constants = [_code(c) if isinstance(c, types.CodeType) else _ordered(c) for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _ordered(value: Any) -> Any:
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else value


class _Hasher(pickle.Pickler):
    """Hashes what it would write. It takes any object, and reads arrays where they lie."""

    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=12)
        super().__init__(types.SimpleNamespace(write=self.hash.update), 5)

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        summary = _summary(value)
        if summary is None:
            with contextlib.suppress(Exception):
                if not isinstance(reduced := value.__reduce_ex__(5), str):
                    return reduced
        return str, (repr(summary or _name(type(value))),)


def _summary(value: Any) -> Any:
    """For what cannot be pickled, or should not be. None for anything else."""
    if isinstance(value, types.FunctionType) and not is_library(value.__module__):
        return _code(value.__code__)
    if isinstance(value, (*_CODE, types.BuiltinFunctionType)):
        return _name(value)
    if isinstance(value, (*GENERATORS, types.ModuleType, logging.Logger)):
        return "of no account"
    if isinstance(value, SynchronizedBase):
        return bytes(value.get_obj())
    if type(value).__name__ == "Trainer" and is_library(type(value).__module__):
        return "epoch", value.current_epoch
    if isinstance(value, np.memmap) and value.filename:
        return value.shape, value.offset, str(value.filename), stamp(value.filename)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_meta:
        flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8) if value.numel() else torch.empty(0)
        return value.shape, value.dtype, zlib.crc32(flat.numpy().data)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.dtype, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return None


def _digest(value: Any) -> str:
    hasher = _Hasher()
    try:
        hasher.dump(_ordered(value))
    except Exception:  # such as one that is nested too deeply
        return _name(type(value))
    return hasher.hash.hexdigest()


def stamp(path: Any) -> tuple[int, int]:
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return -1, -1
    return stat.st_size, stat.st_mtime_ns
