"""What a replayed step may change beyond a model's `Snapshot`: the weights, and state outside the model."""

import contextlib
import functools
import io
import queue
import threading
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainperf._utils import snapshot_entries as entries
from trainperf._utils import torch_internals
from trainperf._utils.crawl import Reference, Slot, crawl, references
from trainperf._utils.optional import np
from trainperf._utils.side_effects import muted, refusing_data
from trainperf._utils.snapshot import MAX_DEPTH, Snapshot, is_helper
from trainperf._utils.source import is_library
from trainperf.errors import Unsupported

_CODE = (type, types.FunctionType, types.MethodType, functools.partial, staticmethod, classmethod, property)
# The large arrays that a step may write to. Any other is most likely a dataset, and is made read-only and not copied.
_written_arrays = WeakIdKeyDictionary()


class WritesToArray(Exception):
    """The step was stopped as it wrote to an array that had not been copied. The next snapshot will copy it."""


class ReplaySnapshot(Snapshot):
    """A model's snapshot that also restores the globals and closures that its code names, and the `others`.

    `changes` still speaks of the model alone. With `copy_on_write`, no weight or large tensor is copied until an
    operator is about to write to it within `watching`.
    """

    _max_depth = 2 * MAX_DEPTH  # as for an agent's environment, inside its wrappers

    def __init__(
        self, model: nn.Module, others: Iterable[Any], *, frozen_weights: bool = False, copy_on_write: bool = False
    ) -> None:
        self._writes = _WriteWatcher() if copy_on_write else None
        self._streams: dict[int, Any] = {}  # iterators, files and queues
        self._locked: list[np.ndarray] = []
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
        """Run the step within this. Its output is dropped, and it raises CannotReplay rather than use up data."""
        writes = self._writes or contextlib.nullcontext()
        with muted(self._streams), refusing_data(self._streams, self._places()), _read_only(self._locked), writes:
            yield

    def _places(self) -> list[tuple[Any, Any]]:
        """The attributes that hold an iterator whose position no snapshot can save."""
        opaque = {
            key
            for key, each in self._streams.items()
            if not (self._holds_state(type(each)) or issubclass(type(each), io.IOBase | queue.Queue | nn.Module))
        }
        tables = (entry.table for entry in (*self.entries, *self._outside) if type(entry) is entries.Attributes)
        return [(table, key) for table in tables for key in table if id(table[key]) in opaque] if opaque else []

    def _add_code(self, model: nn.Module) -> Iterator[tuple[Slot, Any]]:
        modules = list(model.modules())
        hooks = (
            hook
            for module in modules
            for table in torch_internals.hook_tables_of(module)[:-1]
            for hook in table.values()
        )
        functions = (
            value for module in modules for value in vars(module).values() if type(value) is types.FunctionType
        )
        for _, reference in crawl([*{type(module) for module in modules}, *hooks, *functions], _code_references):
            if not issubclass(type(reference.value), _CODE):
                self._add("", reference.value, MAX_DEPTH - 2)
                if reference.slot:
                    yield reference.slot, reference.value

    def _add(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, entries.SCALARS):
            return
        if hasattr(kind, "__next__") or issubclass(kind, queue.Queue):
            self._streams[id(value)] = value
        if issubclass(kind, torch.optim.Optimizer):  # its state is saved only if it steps, which a replay looks out for
            self.entries += [entries.ContainerItems(name, group) for group in getattr(value, "param_groups", ())]
        elif str(kind.__module__).startswith("omegaconf."):  # a config is a tree of objects, whatever its depth
            self._add_config(value)
        elif self._holds_state(kind) and _has_thread(value):  # its work during the replay must not be taken back
            self._streams |= {id(each): each for each in (value, *vars(value).values()) if hasattr(each, "__next__")}
        else:
            super()._add(name, value, depth)

    def _add_config(self, node: Any) -> None:
        if id(node) in self._seen or not hasattr(node, "__dict__"):
            return
        self._seen.add(id(node))
        self.entries.append(entries.Attributes("", vars(node), lambda _: True))
        for children in (value for value in vars(node).values() if type(value) in (dict, list)):
            self.entries.append(entries.ContainerItems("", children))
            for child in children.values() if isinstance(children, dict) else children:
                self._add_config(child)

    def _holds_state(self, kind: type) -> bool:
        return is_helper(kind) or issubclass(kind, torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler)

    def _entry_for(self, name: str, value: Any) -> entries.Entry | None:
        kind = type(value)
        if issubclass(kind, torch.Tensor) and entries.has_plain_memory(value):
            is_large = issubclass(kind, nn.Parameter) or value.numel() > entries.LARGE_ELEMENTS
            if is_large and self._writes:
                self._writes.protect(value)
                return None
            if is_large and self._is_outside:  # most likely the dataset
                return None
        if issubclass(kind, np.ndarray) and value.size > entries.LARGE_ELEMENTS and value.flags.writeable:
            if value in _written_arrays:
                return entries.ArrayValues(name, value)
            if self._writes and _can_lock(value):
                self._locked.append(value)
                return None
            if self._is_outside:
                return None
        return super()._entry_for(name, value)


def _has_thread(value: Any) -> bool:
    members = (value, *vars(value).values()) if hasattr(value, "__dict__") else ()
    return any(issubclass(type(member), threading.Thread) for member in members)


def _can_lock(array: np.ndarray) -> bool:
    """NumPy does not make an array writeable again if its memory is a tensor's."""
    try:
        array.flags.writeable = True
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def _read_only(arrays: list[np.ndarray]) -> Iterator[None]:
    for array in arrays:
        _spend_read_only_warning()
        array.flags.writeable = False
    try:
        yield
    except Exception as error:
        if not (arrays and "read-only" in str(error)):
            raise
        for array in arrays:
            _written_arrays[array] = True
        raise WritesToArray from error
    finally:
        for array in sorted(arrays, key=lambda array: isinstance(array.base, np.ndarray)):  # a view after its base
            array.flags.writeable = True


@functools.cache
def _spend_read_only_warning() -> None:
    """torch warns once in a process when it is given a read-only array, and the user has made none."""
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(Unsupported):  # there may be no NumPy
        torch.from_numpy(np.broadcast_to(np.zeros(1), 1))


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
