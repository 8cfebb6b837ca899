"""List the places in which a dataset can keep state: attributes, containers, closures, class attributes and globals."""

import array
import dis
import enum
import functools
import io
import itertools
import numbers
import os
import sys
import sysconfig
import threading
import types
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from trainperf._utils.crawl import Slot, attributes, item_count, references
from trainperf._utils.optional import np
from trainperf._utils.rng import GENERATORS
from trainperf._utils.source import is_library, names_used
from trainperf._utils.torch_internals import MODULE_ATTRIBUTES, tables_of

IMMUTABLE = (str, bytes, numbers.Number, type(None), np.generic, enum.Enum, os.PathLike, range, torch.dtype)
_CONTAINERS = (dict, list, tuple, set, deque)
FLAT_SEQUENCES = (bytearray, array.array)
_WRAPPERS = (types.MethodType, functools.partial, staticmethod, classmethod, property, functools.cached_property)
_FRAMEWORKS = {"lightning", "pytorch_lightning", "lightning_fabric", "trainperf"}
# Libraries whose objects hold the user's choices in plain attributes, and keep no scratch values there.
_TRANSPARENT = {"torch", "torchvision", "torchaudio", "timm", "argparse", "collections", "types", "functools"}
_STATELESS = ("Logger", "member_descriptor", "getset_descriptor", "cython_function_or_method", "fused_cython_function")
# A longer container is entered only if its members can change, and all of them fit in the budget of values.
_SHORT, _MAX_VALUES = 100, 8192


def is_fixed(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, IMMUTABLE) or (
        issubclass(kind, tuple) and len(value) <= _SHORT and all(map(is_fixed, value))
    )


class Reachable:
    """Each list holds pairs of a path, such as `dataset.transform.calls`, and what is there.

    Random generators are left to `rng`. Of a module, a Trainer or a LightningModule, which lead to everything else,
    only those attributes count that some reachable code names. The objects in `exclude` are not entered.
    """

    def __init__(self, roots: dict[str, Any], exclude: Iterable[Any] = ()) -> None:
        self.tables: list[tuple[str, Any]] = []  # containers, `__dict__`s and classes
        self.slots: list[tuple[str, Slot]] = []
        self.arrays: list[tuple[str, Any]] = []  # and tensors
        self.bulk: list[tuple[str, Any]] = []  # long containers, and pandas' tables
        self.opaque: list[tuple[str, Any]] = []  # libraries' objects, which are not entered
        self.foreign: list[tuple[str, Any]] = []  # installed packages' objects, which are
        self.files: list[tuple[str, Any]] = []
        self.iterators: list[tuple[str, Any]] = []  # their position can be neither seen nor restored
        self.memos: list[tuple[str, Any]] = []  # functions under `lru_cache`
        self.functions: list[types.FunctionType] = []  # the project's own
        self._budget, self._seen = _MAX_VALUES, {id(value): value for value in exclude}
        self._packages: set[str] = set()  # installed ones that define a dataset, and so count as the project's own
        self._names: set[str] = set()
        self._by_name: list[tuple[str, Any, set[str]]] = []
        self._queue = deque(roots.items())
        while self._queue:
            path, value = self._queue.popleft()
            if not issubclass(type(value), (*IMMUTABLE, *GENERATORS)) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(path, value)
            if not self._queue:
                self._enter_by_name()
        self.reads_environment = not self._names.isdisjoint({"environ", "getenv"})

    def _visit(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, np.ndarray | torch.Tensor):
            self.arrays.append((path, value))
        elif issubclass(kind, _CONTAINERS):
            self._visit_container(path, value)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif issubclass(kind, type):
            self._visit_class(value)
        elif kind in _WRAPPERS:
            self._queue += ((path, part.value) for part in references(value))
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            self._queue.append((path, value.__self__))
        elif kind is threading.local:
            self._queue.append((path, vars(value)))
        elif kind in FLAT_SEQUENCES:
            self.bulk.append((path, value))
        elif kind is weakref.ref:
            self._queue.append((path, value()))
        elif issubclass(kind, types.ModuleType):
            self._by_name += [(value.__name__, value, set())] if self._is_own(value.__name__) else []
        elif kind.__name__ not in _STATELESS:
            self._visit_object(path, value)

    def _visit_container(self, path: str, value: Any) -> None:
        count, is_tuple = item_count(value), issubclass(type(value), tuple)
        first = next((part.value for part in references(value, hidden=False) if count), None)
        holds_code = callable(first) or issubclass(type(first), Dataset)
        cost = count * (1 + item_count(first))
        is_short = count <= _SHORT and self._budget > 0
        if holds_code or is_short or (cost <= self._budget and not is_fixed(first)):
            self._budget -= count
            self.tables += [] if is_tuple else [(path, value)]
            items = dict.items(value) if issubclass(type(value), dict) else enumerate(value)
            self._queue += ((f"{path}[{_label(key)}]", item) for key, item in items if not is_fixed(item))
        else:
            self.bulk.append((path, value))
        if type(value) not in _CONTAINERS:
            self._add_attributes(path, value)

    def _visit_function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_slot(name, Slot(cell, "cell_contents"))
        if not self._is_own(function.__globals__.get("__name__")):
            return
        self.functions.append(function)
        self._names.update(names_used(function.__code__))
        for operation, name in _global_names(function.__code__):
            if operation == "IMPORT_NAME":
                self._queue.append((name, sys.modules.get(name)))
            else:
                self._add_slot(name, Slot(function.__globals__, name))
        parts = vars(function), function.__defaults__, function.__kwdefaults__
        self._queue += ((function.__name__, part) for part in parts)

    def _visit_class(self, kind: type) -> None:
        if self._is_own(kind.__module__) and not _is_framework(kind):
            self.tables.append((kind.__name__, kind))
            for name, member in vars(kind).items():
                if not name.startswith("__") or (type(member) is types.FunctionType and name != "__init__"):
                    self._queue += [] if name == "_abc_impl" else [(f"{kind.__name__}.{name}", member)]
            self._queue += ((base.__name__, base) for base in kind.__bases__)

    def _visit_object(self, path: str, value: Any) -> None:
        kind: Any = type(value)
        package = _package(kind.__module__)
        is_dataset = issubclass(kind, Dataset) or kind.__module__ == "datasets.arrow_dataset"
        if is_dataset and not is_library(package):
            self._packages.add(package)
        is_native = not kind.__dictoffset__ and not hasattr(kind, "__slots__")
        is_own = self._is_own(kind.__module__) and not is_native
        if _is_framework(kind) and not is_dataset:
            self._by_name.append((path, value, set()))
        elif not is_own and issubclass(kind, io.IOBase):
            self.files.append((path, value))
        elif not is_own and hasattr(kind, "__next__"):
            self.iterators.append((path, value))
        elif package == "functools" and hasattr(kind, "cache_info"):
            self.memos.append((path, value))
            self._queue.append((path, value.__wrapped__))
        elif is_own or is_dataset or ((package in _TRANSPARENT or not is_library(package)) and attributes(value)):
            self._add_attributes(path, value)
        else:
            is_data = package == "pandas" and kind.__name__ in ("DataFrame", "Series")
            (self.bulk if is_data else self.opaque).append((path, value))

    def _add_attributes(self, path: str, value: Any) -> None:
        kind, held = type(value), attributes(value)
        table = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
        package = _package(kind.__module__)
        is_foreign = not self._is_own(kind.__module__) and package not in _TRANSPARENT
        scratch = {name for name in held if is_foreign and _is_scratch(package, name)}
        self.foreign += [(path, value)] if is_foreign else []
        if not scratch and kind.__dictoffset__:
            self.tables.append((path, table))
        unwanted = scratch
        if issubclass(kind, nn.Module):  # most of what torch keeps there is empty tables of hooks
            unwanted = scratch | MODULE_ATTRIBUTES
            self._queue += ((path, part) for part in tables_of(value) if part)
        for name, member in held.items():
            if name not in scratch and (scratch or name not in table):
                self.slots.append((f"{path}.{name}", Slot(table if name in table else value, name)))
            self._queue += [] if name in unwanted else [(f"{path}.{name}", member)]
        self._queue.append((path, kind))

    def _enter_by_name(self) -> None:
        count = -1
        while count != len(self._names):
            count = len(self._names)
            for path, owner, done in self._by_name:
                for name in sorted(self._names - done):
                    done.add(name)
                    self._add_named(f"{path}.{name}", owner, name)

    def _add_named(self, path: str, owner: Any, name: str) -> None:
        kind = type(owner)
        for table in (getattr(owner, "__dict__", {}), *(tables_of(owner) if issubclass(kind, nn.Module) else ())):
            if name in table and not name.startswith("__"):
                self._add_slot(path, Slot(table, name))
        base = next((base for base in kind.__mro__ if name in vars(base)), None)
        if base is None or name in ("__init__", "__dict__", "__class__"):
            return
        member = vars(base)[name]
        if self._is_own(base.__module__):
            self._queue.append((path, member))
            self.slots += [] if hasattr(type(member), "__get__") else [(path, Slot(base, name))]
        elif isinstance(member, property) and isinstance(member.fget, types.FunctionType):
            self._names.update(names_used(member.fget.__code__))

    def _add_slot(self, path: str, slot: Slot) -> None:
        self.slots.append((path, slot))
        self._queue.append((path, slot.get()))

    def _is_own(self, module: Any) -> bool:
        return not _is_installed(str(module)) or _package(module) in self._packages


def _is_scratch(package: str, name: str) -> bool:
    """What an installed package writes during a call without affecting the next."""
    return "cache" in name or (package == "albumentations" and name in ("params", "processors", "check_each_transform"))


def _is_framework(kind: type) -> bool:
    return any(_package(base.__module__) in _FRAMEWORKS for base in kind.__mro__)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _label(key: Any) -> str:
    return f"{key!r:.30}" if type(key) in (int, str) else "..."


@functools.cache
def _is_installed(module: str) -> bool:
    """Judged by its file, since a project may well have a package named `datasets`."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or _package(module) == "trainperf":
        return is_library(module)
    return module != "__main__" and ("-packages" in file or file.startswith(sysconfig.get_path("stdlib")))


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[tuple[str, str]]:
    """The globals and imports that the code uses, each with its operation. Attributes of the same name do not count."""
    operations = ("LOAD_GLOBAL", "STORE_GLOBAL", "IMPORT_NAME")
    found = [(step.opname, step.argval) for step in dis.get_instructions(code) if step.opname in operations]
    nested = (_global_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return list(dict.fromkeys(itertools.chain(found, *nested)))
