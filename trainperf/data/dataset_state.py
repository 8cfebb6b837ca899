"""Fingerprint what a dataset's samples can depend on in this process: its attributes, its code, and their globals."""

import functools
import logging
import os
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from trainperf._utils.crawl import Reference, Slot, references
from trainperf._utils.fingerprint import file_stamp, fingerprint
from trainperf._utils.rng import GENERATORS
from trainperf._utils.source import is_library, names_used
from trainperf.data.transforms.intercept import LONG_COLLECTION, is_dataset
from trainperf.data.transforms.parse import torchvision_name

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_HASHED_WHOLE = (dict, list, tuple, set, np.ndarray, torch.Tensor, types.ModuleType, *GENERATORS)
_LIBRARY_NAMESPACES = ("StandardTransform", "Namespace", "SimpleNamespace")
_MAX_DEPTH = 24
_MAX_PARTS = 5000  # beyond this, each collection is hashed whole


class DatasetState:
    """`fingerprints` has one entry for each part, under a path such as `dataset.loader.size`.

    `substitutes` maps the id of a part to what counts in its place. Parts at or below an `ignored` path do not count.
    """

    def __init__(self, root: Any, substitutes: Mapping[int, Any] | None = None, ignored: Collection[str] = ()) -> None:
        self.fingerprints: dict[str, str] = {}
        self.slots: dict[str, tuple[Slot, Any]] = {}  # the parts that can be assigned, each with its value
        self.possible_paths: list[Any] = []  # the strings and collections, which may name files
        self._substitutes, self._ignored = substitutes or {}, ignored
        self._seen: dict[int, Any] = {}
        self._add("dataset", Reference("", root), 0)

    def looks_unchanged(self) -> bool:
        """Cheap enough for every batch. It sees any assignment, but no change inside an array or a long list."""
        return all(slot.get() is value for slot, value in self.slots.values())

    def differences(self, other: "DatasetState") -> list[str]:
        paths = self.fingerprints.keys() | other.fingerprints.keys()
        return sorted(path for path in paths if self.fingerprints.get(path) != other.fingerprints.get(path))

    def _add(self, path: str, part: Reference, depth: int) -> None:
        if path in self._ignored:
            return
        if part.slot:
            self.slots[path] = part.slot, part.value
        value = self._substitutes.get(id(part.value), part.value)
        kind = type(value)
        if issubclass(kind, str | os.PathLike | list | tuple | np.ndarray | dict):
            self.possible_paths.append(value)
        is_too_large = kind in (list, tuple, dict) and len(self.fingerprints) > _MAX_PARTS
        if kind in _SCALARS or depth > _MAX_DEPTH or is_too_large:
            self.fingerprints[path] = _fingerprint(value)
        elif id(value) in self._seen:
            self.fingerprints[path] = "seen before"
        else:
            self._seen[id(value)] = value
            summary, parts = _decompose(value)
            self.fingerprints[path] = _fingerprint(summary)
            for inner in list(parts):
                self._add(f"{path}.{inner.name}", inner, depth + 1)


def _decompose(value: Any) -> tuple[Any, Iterable[Reference]]:
    """What is hashed for the value itself, and the parts that get fingerprints of their own."""
    kind = type(value)
    if kind is types.FunctionType:
        return value, () if is_library(value.__module__) else references(value)
    if issubclass(kind, type):
        return value, _class_members(value)
    if kind is types.MethodType:
        return None, [Reference("__func__", value.__func__), *_attributes_used(value.__func__, value.__self__, set())]
    if kind is dict and len(value) <= LONG_COLLECTION:
        # By position, since a key may be long or hold a dot.
        return _fingerprint(list(value)), (part._replace(name=i) for i, part in enumerate(references(value)))
    if kind in (list, tuple) and (len(value) <= LONG_COLLECTION or issubclass(type(value[0]), Dataset)):
        return len(value), references(value)
    if kind in (staticmethod, classmethod, property, functools.partial):
        return None, references(value)
    if _consists_of_attributes(value):
        return None, references(value, hidden=False)
    return value, ()


def _class_members(kind: type) -> Iterator[Reference]:
    for member in references(kind):
        if member.slot and member.slot.key == "__init__":  # its effects are in the attributes
            continue
        is_visible = member.slot and member.slot.key == member.name
        # Read through the subclass, where an assignment would hide the value of its base.
        yield member._replace(slot=Slot(kind, member.name)) if is_visible else member


def _consists_of_attributes(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _HASHED_WHOLE) or not hasattr(value, "__dict__") or kind.__module__.startswith("datasets."):
        return False
    is_known = is_dataset(value) or bool(torchvision_name(value)) or kind.__name__ in _LIBRARY_NAMESPACES
    return is_known or not is_library(kind.__module__)


def _attributes_used(method: Any, owner: Any, done: set[str]) -> Iterator[Reference]:
    """What a method reads of its object. A DataModule holds much more than its `collate` or `augment` needs."""
    code = getattr(method, "__code__", None)
    if code is None or is_library(method.__module__) or not hasattr(owner, "__dict__"):
        yield Reference("self", owner)
        return
    for name in names_used(code):
        if name in done:
            continue
        done.add(name)
        member = next((vars(base)[name] for base in type(owner).__mro__ if name in vars(base)), None)
        if name in vars(owner):
            yield Reference(name, vars(owner)[name], Slot(vars(owner), name))
        elif member is not None:
            yield Reference(name, member)
            if isinstance(member, types.FunctionType | property):
                yield from _attributes_used(getattr(member, "fget", member), owner, done)


def _fingerprint(value: Any) -> str:
    try:
        return fingerprint(value, _summarize)
    except Exception:  # such as a value that is nested too deeply
        return type(value).__qualname__


def _summarize(value: Any) -> Any:
    if isinstance(value, (*GENERATORS, types.ModuleType, logging.Logger)):
        return "ignored"
    if isinstance(value, SynchronizedBase):
        return bytes(value.get_obj())
    if type(value).__name__ == "Trainer" and is_library(type(value).__module__):
        return "epoch", value.current_epoch
    if isinstance(value, np.memmap) and value.filename:
        return value.shape, value.offset, str(value.filename), file_stamp(value.filename)
    return None
