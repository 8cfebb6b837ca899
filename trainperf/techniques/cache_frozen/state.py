"""All that a frozen layer's output depends on, apart from its arguments."""

import contextlib
import dis
import functools
import itertools
import operator
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from trainperf._utils import torch_internals
from trainperf._utils.crawl import Slot
from trainperf._utils.optional import np
from trainperf._utils.patch import refill
from trainperf._utils.rng import is_generator
from trainperf._utils.snapshot import is_helper
from trainperf._utils.snapshot_entries import LARGE_ELEMENTS, SCALARS
from trainperf._utils.source import is_installed, names_used
from trainperf.techniques.cache_frozen.contents import TensorContents

_MAX_DEPTH, _MAX_MEMBERS = 5, 256


class LayerState:
    """The attributes of a module and of all within it, their training mode and hooks, and the globals they name."""

    def __init__(self, module: nn.Module) -> None:
        self.modules: list[nn.Module] = []
        self.tensors: list[torch.Tensor] = []
        self.generators: list[Any] = []
        self._tables: list[Any] = []  # dicts, lists and sets
        self._readers: list[Callable[[], Any]] = []  # of what is in no table, such as a global
        self._seen: set[int] = set()
        self._add(module, _MAX_DEPTH)
        inner_hooks = [table for inner in self.modules[1:] for table in torch_internals.forward_hooks_of(inner)]
        self._tables += inner_hooks
        # Hugging Face's models gather their hidden states by hooks, for their own output.
        gathers = any(vars(inner).get("_output_capturing_hooks_installed") for inner in self.modules)
        origins = (str(getattr(hook, "__module__", "")) for table in inner_hooks for hook in table.values())
        self.has_inner_hooks = not all(gathers and origin.startswith("transformers.") for origin in origins)
        self.weights = [tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter)]
        self._views = [table.values() if isinstance(table, dict) else table for table in self._tables]
        self._saved, self._values = [table.copy() for table in self._tables], self._read()
        self.contents = TensorContents(self.tensors)

    def holds(self) -> bool:
        now, then = self._read(), self._values
        return len(now) == len(then) and (all(map(operator.is_, now, then)) or all(map(_is_same, now, then)))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For a call that was put off, and runs after the model has gone from `eval` to `train`, for example."""
        present = [] if self.holds() else [table.copy() for table in self._tables]
        _refill_each(self._tables, self._saved if present else [])
        try:
            yield
        finally:
            _refill_each(self._tables, present)

    def _read(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._views), *(read() for read in self._readers)]

    def _add(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if issubclass(kind, SCALARS) or id(value) in self._seen or not depth:
            return
        self._seen.add(id(value))
        if issubclass(kind, torch.Tensor):
            self.tensors.append(value)
        elif is_generator(value):
            self.generators.append(value)
        elif issubclass(kind, nn.Module):
            self._add_module(value, depth)
        elif issubclass(kind, dict | list | set | tuple | deque):
            self._add_members(value, depth)
        elif kind is np.ndarray and value.size <= LARGE_ELEMENTS:
            self._readers.append(value.tobytes)
        elif _is_the_projects(value):
            self._add_function(value, depth)
        elif is_helper(kind) and hasattr(value, "__dict__"):
            self._add_members(vars(value), depth)

    def _add_module(self, module: nn.Module, depth: int) -> None:
        self.modules.append(module)
        self._tables.append(vars(module))
        for table in torch_internals.tables_of(module):
            self._tables.append(table)
            for member in table.values():
                self._add(member, depth)
        for name, value in vars(module).items():
            if name not in torch_internals.MODULE_ATTRIBUTES:
                self._add(value, depth - 1)
        for base in type(module).__mro__:
            self._add_class(base)

    def _add_members(self, container: Any, depth: int) -> None:
        if len(container) > _MAX_MEMBERS:  # a vocabulary, or a log
            self._readers.append(container.__len__)
            return
        if not isinstance(container, tuple):
            self._tables.append(container)
        for member in container.values() if isinstance(container, dict) else container:
            self._add(member, depth - 1)

    def _add_class(self, kind: type) -> None:
        if id(kind) not in self._seen and any(map(_is_the_projects, vars(kind).values())):
            self._add_slots([Slot(kind, name) for name in vars(kind) if not name.startswith("__")], _MAX_DEPTH)
        self._seen.add(id(kind))

    def _add_function(self, function: Any, depth: int) -> None:
        """Its closure and its globals, and those that it takes from the project's other files."""
        names, scope = _globals_read(function.__code__), function.__globals__
        files = [scope[name] for name in names if _is_the_projects(scope.get(name), types.ModuleType)]
        slots = [Slot(cell, "cell_contents") for cell in function.__closure__ or ()]
        slots += [Slot(vars(file), name) for file in files for name in names_used(function.__code__)]
        self._add_slots([*slots, *(Slot(scope, name) for name in names if name in scope)], depth)

    def _add_slots(self, slots: list[Slot], depth: int) -> None:
        for slot in slots:
            if (value := slot.get()) is slot.get():  # a class method is made anew each time
                self._readers.append(slot.get)
                self._add(value, depth - 1)


def _is_the_projects(code: Any, kind: type = types.FunctionType) -> bool:
    file = type(code) is kind and (getattr(code, "__file__", None) or getattr(code, "__code__", None))
    return bool(file) and not is_installed(str(getattr(file, "co_filename", file)))


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> list[str]:
    """Not `co_names`, by which `self.model` would seem to be the script's global `model`."""
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _globals_read(each))
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return list(dict.fromkeys((*own, *inner)))


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if type(now) is tuple:
        return len(now) == len(then) and all(map(_is_same, now, then))
    return isinstance(now, SCALARS) and bool(now == then)


def _refill_each(tables: list[Any], contents: list[Any]) -> None:
    for table, content in zip(tables, contents, strict=False):
        refill(table, content)
