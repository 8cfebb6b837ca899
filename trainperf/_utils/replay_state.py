"""What a replayed step may change beyond a model's `Snapshot`: the weights, and state outside the model."""

import builtins
import contextlib
import functools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from trainperf._utils import snapshot_entries as entries
from trainperf._utils import torch_internals
from trainperf._utils.crawl import Reference, Slot, crawl, references
from trainperf._utils.patch import override
from trainperf._utils.snapshot import MAX_DEPTH, Snapshot
from trainperf._utils.source import is_library

_CODE = (type, types.FunctionType, types.MethodType, functools.partial, staticmethod, classmethod, property)


class CannotReplay(Exception):
    """The step does something that could not be taken back. It is stopped before it does."""


class ReplaySnapshot(Snapshot):
    """A model's snapshot that also restores the globals and closures that its code names, and the `others`.

    `changes` still speaks of the model alone. With `copy_on_write`, no weight or large tensor is copied until an
    operator is about to write to it within `watching`.
    """

    def __init__(
        self, model: nn.Module, others: Iterable[Any], *, frozen_weights: bool = False, copy_on_write: bool = False
    ) -> None:
        self._writes = _WriteWatcher() if copy_on_write else None
        self._iterators: dict[int, Any] = {}
        self._is_outside = False
        super().__init__(model, frozen_weights=frozen_weights or copy_on_write)
        inside, self.entries, self._is_outside = self.entries, [], True
        for other in others:
            if hasattr(other, "__dict__"):
                self._add_table("", vars(other), MAX_DEPTH - 2)
            else:
                self._add("", other, MAX_DEPTH - 2)
        self._slots = list(self._add_code(model))
        self.entries, self._outside = inside, self.entries

    def restore(self) -> None:
        if self._writes:
            self._writes.restore()
        super().restore()
        for entry in self._outside:
            entry.restore()
        for slot, value in self._slots:
            if slot.get() is not value:
                slot.set(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run the step within this. It raises CannotReplay rather than take an item from an iterator that it holds."""

        def checked_next(iterator: Any, *default: Any) -> Any:
            if id(iterator) in self._iterators:
                raise CannotReplay("the step would take items from an iterator of its own")
            return plain_next(iterator, *default)

        with contextlib.ExitStack() as undo:
            if self._iterators:
                plain_next = builtins.next
                undo.callback(override(builtins, "next", checked_next))
            undo.enter_context(self._writes or contextlib.nullcontext())
            yield

    def _add_code(self, model: nn.Module) -> Iterator[tuple[Slot, Any]]:
        modules = list(model.modules())
        hooks = (
            hook
            for module in modules
            for table in torch_internals.hook_tables_of(module)[:-1]
            for hook in table.values()
        )
        for _, reference in crawl([*{type(module) for module in modules}, *hooks], _code_references):
            if not issubclass(type(reference.value), _CODE):
                self._add("", reference.value, MAX_DEPTH - 2)
                if reference.slot:
                    yield reference.slot, reference.value

    def _add(self, name: str, value: Any, depth: int) -> None:
        if hasattr(type(value), "__next__"):
            self._iterators[id(value)] = value
        super()._add(name, value, depth)

    def _entry_for(self, name: str, value: Any) -> entries.Entry | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor) and entries.has_plain_memory(value):
            is_large = issubclass(kind, nn.Parameter) or value.numel() > entries.LARGE_ELEMENTS
            if is_large and self._writes:
                self._writes.protect(value)
                return None
            if is_large and self._is_outside:  # most likely the dataset
                return None
        if kind is np.ndarray and self._is_outside and value.size > entries.LARGE_ELEMENTS:
            return None
        return super()._entry_for(name, value)


def _code_references(value: Any) -> Iterable[Reference]:
    if not issubclass(type(value), _CODE):
        return ()
    function = getattr(value, "__func__", None) or getattr(value, "func", value)
    is_ours = str(getattr(function, "__module__", "")).startswith("trainperf.") and not isinstance(value, type)
    is_plumbing = is_ours or (type(value) is types.FunctionType and is_library(value.__globals__.get("__name__")))
    if is_plumbing:  # its closure is not the project's state, but it may decorate a function of the project's
        return [Reference("__wrapped__", getattr(value, "__wrapped__", None))]
    return references(value)


class _WriteWatcher(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._memory: list[tuple[torch.Tensor, torch.Tensor, int]] = []
        self._unwritten: dict[int, list[torch.Tensor]] = {}  # by the address of their storage
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def protect(self, tensor: torch.Tensor) -> None:
        self._memory.append((tensor, memory := tensor.data, torch_internals.version_of(tensor)))
        self._unwritten.setdefault(memory.untyped_storage().data_ptr(), []).append(memory)

    def restore(self) -> None:
        for memory, saved in self._copies:
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(saved)
        for tensor, memory, version in self._memory:
            if tensor.data_ptr() != memory.data_ptr():  # as after `weight.data = ...`
                tensor.data = memory
            torch_internals.set_version(tensor, version)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in torch_internals.written_tensors(func, args, kwargs or {}):
            if entries.has_plain_memory(tensor):
                for memory in self._unwritten.pop(tensor.untyped_storage().data_ptr(), ()):
                    self._copies.append((memory, memory.to("cpu", copy=True)))
        return func(*args, **kwargs or {})
