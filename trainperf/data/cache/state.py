"""Fingerprint what a dataset's samples can depend on in this process: its attributes, its code, and their globals."""

import functools
import logging
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import Dataset

from trainperf._utils.crawl import Reference, references
from trainperf._utils.fingerprint import digest, fingerprint
from trainperf._utils.optional import np
from trainperf._utils.source import is_library
from trainperf.data.transforms.intercept import LONG_COLLECTION, is_dataset
from trainperf.data.transforms.parse import torchvision_name

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_HASHED_WHOLE = (dict, list, tuple, set, np.ndarray, torch.Tensor)
_WRAPPERS = (types.MethodType, staticmethod, classmethod, property, functools.cached_property, functools.partial)
_LIBRARY_NAMESPACES = ("StandardTransform", "Namespace", "SimpleNamespace")


class DatasetState:
    """`fingerprints` has one entry for each part, under a path such as `dataset.loader.size`."""

    def __init__(self, dataset: Any) -> None:
        self.fingerprints: dict[str, str] = {}
        self._paths: dict[int, tuple[str, Any]] = {}  # by id, with the part, so that its id is not reused
        self._add("dataset", dataset)
        self.version = digest([self.fingerprints, str(torch.get_default_dtype())])

    def differences(self, other: "DatasetState") -> list[str]:
        paths = self.fingerprints.keys() | other.fingerprints.keys()
        return sorted(path for path in paths if self.fingerprints.get(path) != other.fingerprints.get(path))

    def _add(self, path: str, value: Any) -> None:
        if type(value) in _SCALARS:
            self.fingerprints[path] = repr(value)
        elif id(value) in self._paths:
            self.fingerprints[path] = f"as {self._paths[id(value)][0]}"
        else:
            self._paths[id(value)] = path, value
            summary, parts = _decompose(value)
            self.fingerprints[path] = fingerprint(summary, _summarize)
            for part in list(parts):
                self._add(f"{path}.{part.name}", part.value)


def _decompose(value: Any) -> tuple[Any, Iterable[Reference]]:
    """What is hashed for the value itself, and the parts that get fingerprints of their own."""
    kind = type(value)
    if kind is types.FunctionType:
        return value, references(value)
    if issubclass(kind, type):
        return value, references(value)
    if kind is dict and len(value) <= LONG_COLLECTION:
        # By position, since a key may be long or hold a dot.
        return list(value), (part._replace(name=i) for i, part in enumerate(references(value)))
    if kind in (list, tuple) and (len(value) <= LONG_COLLECTION or _has_code(value[0])):
        return (kind, len(value)), references(value)
    if kind in _WRAPPERS or _consists_of_attributes(value):
        return None, references(value, hidden=False)
    return value, ()


def _has_code(value: Any) -> bool:
    return issubclass(type(value), Dataset) or callable(value)


def _consists_of_attributes(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, _HASHED_WHOLE) or not hasattr(value, "__dict__"):
        return False
    is_known = is_dataset(value) or bool(torchvision_name(value)) or kind.__name__ in _LIBRARY_NAMESPACES
    return is_known or not is_library(kind.__module__)


def _summarize(value: Any) -> Any:
    return "a logger" if isinstance(value, logging.Logger) else None
