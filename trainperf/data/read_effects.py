"""See what reading samples does besides returning them: changes to the dataset, and questions about the worker."""

import bisect
import contextlib
import copy
import functools
import itertools
import operator
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset, get_worker_info

from trainperf._utils.crawl import Slot, attributes
from trainperf._utils.optional import np
from trainperf._utils.snapshot_entries import MISSING, SCALARS, has_plain_memory
from trainperf._utils.source import names_used
from trainperf._utils.torch_internals import version_of
from trainperf.data.contents import Contents, as_array, find_handle, has_bytes, read_bytes, write_bytes
from trainperf.data.reachable import FLAT_SEQUENCES, Reachable, is_fixed

BYTES_PER_BATCH = 2**18  # of arrays, that can be compared for every batch
GUARD_BYTES, PROBE_BYTES = 2**22, 2**26
_MUTABLE = (list, dict, set, deque, *FLAT_SEQUENCES)
_SEEDING = {"seed", "manual_seed", "default_rng", "RandomState", "Random", "SeedSequence"}


class StateSnapshot:
    """The state that the roots can reach. `changed`, `save` and `restore` are cheap enough for every batch.

    They cover every assignment, tensors' counts of changes, and the values of the smallest arrays, up to `array_bytes`
    in all. What is larger is left to `contents`. Random generators are no part of it.
    """

    def __init__(
        self, roots: Sequence[Any] | dict[str, Any], array_bytes: int = BYTES_PER_BATCH, exclude: Iterable[Any] = ()
    ) -> None:
        named = roots if isinstance(roots, dict) else {type(root).__name__: root for root in roots}
        self.reachable = found = Reachable(named, exclude)
        self._tables = [vars(table) if isinstance(table, type) else table for _, table in found.tables]
        self._views = [_values(table) for table in self._tables]
        self._tensors = [(path, array) for path, array in found.arrays if isinstance(array, torch.Tensor)]
        self._growing: list[tuple[str, Any]] = [
            (path, value) for path, value in found.bulk if isinstance(value, _MUTABLE)
        ]
        # Long lists of numbers or names are compared by value, which takes a nanosecond for each.
        flat = sorted((pair for pair in self._growing if _is_flat(pair[1])), key=lambda pair: len(pair[1]))
        lengths = itertools.accumulate(len(value) for _, value in flat)
        self._flat_lists = [pair for pair, total in zip(flat, lengths, strict=True) if total <= array_bytes // 8]
        self._flat_lists += [("os.environ", os.environ)] if found.reads_environment else []
        self._small: list[tuple[str, Any]] = []
        self._large: list[tuple[str, Any]] = []
        writable = [(path, array) for path, value in found.arrays if (array := _writable_memory(value)) is not None]
        for path, array in sorted(writable, key=lambda pair: pair[1].nbytes):
            array_bytes -= array.nbytes + 1024
            is_small = array_bytes >= 0 and has_bytes(array)
            (self._small if is_small else self._large).append((path, array))
        self._rows: StateSnapshot | None = None
        self._save()

    def keep_rows(self, dataset: Any, keys: Iterable[Any]) -> "StateSnapshot":
        """Let `restore` cover these samples' rows in the large arrays and long lists too, which a read may write to."""
        numbers = {row for key in keys for row in _row_numbers(dataset, key)}
        rows: dict[str, Any] = {}
        for path, part in (*self._large, *self.reachable.bulk):
            if has_bytes(array := as_array(part)) and array.ndim:
                rows |= {f"{path}.{row}": array[row : row + 1] for row in numbers}
            elif isinstance(part, list) or (isinstance(part, np.ndarray) and part.ndim):
                rows |= {f"{path}.{row}": part[row] for row in numbers if row < len(part)}
        self._rows = StateSnapshot(rows, PROBE_BYTES)
        return self

    def contents(self) -> Contents:
        """A record of the large arrays, long lists and libraries' objects, which takes a pass over them all."""
        return Contents([*self._large, *self.reachable.bulk], self.reachable.opaque)

    def save(self) -> None:
        """Accept the present values. Objects that have been assigned since are not entered."""
        if not self._looks_same():
            self._save()
        self._positions = [_position(file) for _, file in self.reachable.files]

    def changed(self, allow_handles: bool = False) -> str | None:
        """The path of something that differs. `allow_handles` accepts a file or database that is opened lazily."""
        if self._looks_same():
            return None
        for path, _, _, before, now in self._assignments():
            if not (allow_handles and _is_new_handle(before, now)):
                return path
        for (path, container), saved in zip(self._flat_lists, self._flat_copies, strict=True):
            if not _is_equal(container, saved):
                return path
        paths = [path for path, _ in (*self._tensors, *self._growing, *self.reachable.memos, *self._small)]
        for path, before, now in zip(paths, self._marks, self._read_marks(), strict=True):
            if before != now:
                return path
        self._save()
        return None

    def restore(self, keep_handles: bool = True, truncate: bool = True) -> None:
        """`truncate` drops what has been added to long containers."""
        if self._rows:
            self._rows.restore()
        for (_, file), position in zip(self.reachable.files, self._positions, strict=True):
            if position is not None and _position(file) != position and not file.closed:
                file.seek(position)
        if self._looks_same():
            return
        for _, holder, key, before, now in list(self._assignments()):
            if not (keep_handles and _is_new_handle(before, now)):
                _put_back(holder, key, before)
        for (_, container), saved in zip(self._flat_lists, self._flat_copies, strict=True):
            if not _is_equal(container, saved):
                _put_back(container, MISSING, saved)
        marks = iter(self._marks[len(self._tensors) :])
        for (_, container), length in zip(self._growing, marks, strict=False):
            while truncate and len(container) > length and not isinstance(container, set):
                container.popitem() if isinstance(container, dict) else container.pop()
        for (_, memo), size in zip(self.reachable.memos, marks, strict=False):
            if not size:
                memo.cache_clear()
        for (_, array), saved in zip(self._small, marks, strict=True):
            write_bytes(array, saved)
        self._save()

    @contextlib.contextmanager
    def as_saved(self) -> Iterator[None]:
        """Restore the state for the length of the block."""
        present = copy.copy(self)
        present.save()
        self.restore(keep_handles=False, truncate=False)
        try:
            yield
        finally:
            present.restore(keep_handles=False)

    def why_not_restorable(self) -> str | None:
        """None if a read can be taken back."""
        files = zip(self.reachable.files, self._positions, strict=True)
        streams = [(path, file) for (path, file), position in files if position is None and _is_input(file)]
        return next(
            (f"{path} is an iterator, which a check would advance" for path, _ in self.reachable.iterators + streams),
            None,
        )

    def _save(self) -> None:
        self._copies = [dict(table.items()) if hasattr(table, "items") else list(table) for table in self._tables]
        self._slot_values = [_get(slot) for _, slot in self.reachable.slots]
        self._lengths, self._flat = list(map(len, self._tables)), list(itertools.chain.from_iterable(self._views))
        self._marks, self._flat_copies = self._read_marks(), [_copy(value) for _, value in self._flat_lists]
        self._positions = [_position(file) for _, file in self.reachable.files]

    def _read_marks(self) -> list[Any]:
        return [
            *(version_of(tensor) for _, tensor in self._tensors),
            *(len(container) for _, container in self._growing),
            *(memo.cache_info().currsize for _, memo in self.reachable.memos),
            *(read_bytes(array) for _, array in self._small),
        ]

    def _looks_same(self) -> bool:
        return (
            list(map(len, self._tables)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._flat))
            and all(map(operator.is_, (_get(slot) for _, slot in self.reachable.slots), self._slot_values))
            and self._read_marks() == self._marks
            and all(map(_is_equal, (value for _, value in self._flat_lists), self._flat_copies))
        )

    def _assignments(self) -> Iterator[tuple[str, Any, Any, Any, Any]]:
        """The path, holder, key, former and present value of each. A whole list or set has the key MISSING."""
        for (path, holder), table, saved in zip(self.reachable.tables, self._tables, self._copies, strict=True):
            if isinstance(saved, list):
                if len(table) != len(saved) or not all(map(_is_same, table, saved)):
                    yield path, holder, MISSING, saved, table
                continue
            now = dict(table.items())
            for key in saved | now:
                before, value = saved.get(key, MISSING), now.get(key, MISSING)
                # Python itself adds members such as `__slotnames__` to a class.
                if not _is_same(before, value) and not (
                    isinstance(holder, type) and key.startswith("__") and before is MISSING
                ):
                    yield f"{path}.{key}" if isinstance(key, str) else path, holder, key, before, value
        for (path, slot), before in zip(self.reachable.slots, self._slot_values, strict=True):
            if not _is_same(before, value := _get(slot)):
                yield path, slot.holder, slot.key, before, value


@contextlib.contextmanager
def preserve_dataset(dataset: Any, keys: Iterable[Any]) -> Iterator[StateSnapshot]:
    """Take back what the block's reads change. A file that they open lazily stays open, as it would in training."""
    snapshot = StateSnapshot({"dataset": dataset}, PROBE_BYTES).keep_rows(dataset, keys)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _row_numbers(dataset: Any, key: Any) -> Iterator[int]:
    """What a key, or a list of keys, becomes in the dataset and in each one that it wraps."""
    if isinstance(key, list):
        yield from (row for each in key for row in _row_numbers(dataset, each))
    elif isinstance(key, int | np.integer) and key >= 0:
        yield (row := int(key))
        if isinstance(dataset, Subset) and row < len(dataset.indices):
            yield from _row_numbers(dataset.dataset, int(dataset.indices[row]))
        elif isinstance(dataset, ConcatDataset) and row < len(dataset):
            part = bisect.bisect_right(dataset.cumulative_sizes, row)
            yield from _row_numbers(dataset.datasets[part], row - [0, *dataset.cumulative_sizes][part])
        else:
            inner = (value for value in attributes(dataset).values() if isinstance(value, Subset | ConcatDataset))
            yield from (number for each in inner for number in _row_numbers(each, row))


def _values(table: Any) -> Any:
    """A view that follows the table."""
    return table.values() if hasattr(table, "items") else table


def _get(slot: Slot) -> Any:
    return slot.holder.get(slot.key, MISSING) if type(slot.holder) is dict else slot.get()


def _is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, SCALARS) and first == second)


def _copy(container: Any) -> Any:
    return dict(container) if container is os.environ else copy.copy(container)


def _is_flat(container: Any) -> bool:
    return is_fixed(next(iter(_values(container)), None))


def _is_equal(container: Any, saved: Any) -> bool:
    try:
        return bool(container == saved)
    except Exception:  # a member has been replaced by an array
        return False


def _put_back(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, FLAT_SEQUENCES):
        holder[:] = value
    elif key is MISSING:
        holder.clear()
        holder.update(value) if hasattr(holder, "update") else holder.extend(value)
    elif value is not MISSING:
        Slot(holder, key).set(value)
    elif isinstance(holder, type):
        delattr(holder, key)
    else:
        del holder[key]


def _is_new_handle(before: Any, now: Any) -> bool:
    """Each process may open one for itself. A plain file does not count: its position is state."""
    if before is not None and before is not MISSING:
        return False
    if isinstance(now, np.memmap):
        return not now.flags.writeable
    found = Reachable({"": now})
    return not (found.functions or found.iterators or found.files) and find_handle(found) is not None


def _writable_memory(array: Any) -> Any:
    """None if the values cannot change, or are not in plain host memory."""
    if isinstance(array, torch.Tensor):
        return array if array.is_cpu and has_plain_memory(array) else None
    base = array.base if isinstance(array.base, np.ndarray) else array
    return array if array.flags.writeable else base if base.flags.writeable else None


def _position(file: Any) -> int | None:
    try:
        return file.tell() if _is_input(file) else None
    except (OSError, ValueError):  # a pipe, or a text file that is being iterated
        return None


def _is_input(file: Any) -> bool:
    return not file.closed and file.readable()


def names_worker_identity(found: Reachable, also_seed: bool = True) -> str | None:
    """What `watch_worker_identity` cannot intercept: a generator's `initial_seed`, and a seed from the process id."""
    for function in found.functions:
        names = set(names_used(function.__code__))
        if also_seed and "initial_seed" in names:
            return "initial_seed()"
        if names & {"getpid", "current_process"} and names & _SEEDING:
            return "the process id"
    return None


_questions: list[list[str]] = []


@contextlib.contextmanager
def watch_worker_identity() -> Iterator[list[str]]:
    """Yields a list of the calls to `get_worker_info` and `torch.initial_seed`, other than torch's and our own.

    The functions' code is exchanged, and not the names, since most modules have imported them already.
    """
    functions: list[Any] = [] if _questions else [get_worker_info, torch.initial_seed]
    originals = [function.__code__ for function in functions]
    _questions.append([])
    for function in functions:
        function.__defaults__, function.__code__ = (_reporter(function),), _ask.__code__
    try:
        yield _questions[-1]
    finally:
        _questions.pop()
        for function, code in zip(functions, originals, strict=True):
            function.__code__, function.__defaults__ = code, None


def _ask(report: Any = None) -> Any:
    return report()


@functools.cache
def _reporter(function: Any) -> Any:
    original = type(function)(function.__code__, function.__globals__)

    def report() -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller.partition(".")[0] not in ("torch", "trainperf"):
            for questions in _questions:
                questions.append(f"{function.__name__}()")
        return original()

    return report
