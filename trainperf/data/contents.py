"""Look inside what is too large or too foreign to compare for every batch: for changes, and for open handles."""

import contextlib
import copyreg
import functools
import itertools
import operator
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from trainperf._utils.fingerprint import fingerprint, tensor_bytes
from trainperf._utils.optional import Image, np
from trainperf._utils.rng import GENERATORS
from trainperf._utils.snapshot_entries import has_plain_memory
from trainperf.data.reachable import Reachable, is_fixed

Named = list[tuple[str, Any]]
_CONTAINERS = (list, tuple, dict, set, deque)
_UNPICKLED = (type, types.FunctionType, types.BuiltinFunctionType, np.ndarray, torch.Tensor)
_LARGE_BYTES, _BACKUP_BYTES = 2**24, 2**28
# What it costs to check one member of a container, in the bytes that could be hashed meanwhile.
_IDENTITY_COST, _PICKLE_COST = 64, 4096


class Contents:
    """`data` is arrays, long containers and tables. `objects` are libraries', which change as they run."""

    def __init__(self, data: Named, objects: Named) -> None:
        self._data = [(path, value) for path, value in data if not _is_mapped_file(as_array(value))]
        self._members = [list(_members(value)) for _, value in self._data]
        self._objects = objects
        self.generators: list[Any] = []  # those among the data, whose states are no part of it
        self._digests = [_data_digest(value, self.generators) for _, value in self._data]
        self._object_digests = [_digest(value) for _, value in objects]
        self.cost = sum(_cost(value) for _, value in self._data) + _PICKLE_COST * len(objects)  # in bytes

    def back_up(self) -> Callable[[], None]:
        """Copy the arrays and tables, as far as they are not too large for that. Returns what writes them back."""
        parts = [part for _, part in self._data if has_bytes(part) or isinstance(part, np.ndarray) or _is_table(part)]
        parts.sort(key=_cost)
        totals = itertools.accumulate(map(_cost, parts))
        parts = [part for part, total in zip(parts, totals, strict=True) if total <= _BACKUP_BYTES]
        copies = [(part, read_bytes(part) if has_bytes(part) else part.copy()) for part in parts]

        def restore() -> None:
            for part, saved in copies:
                if isinstance(saved, bytes):
                    write_bytes(part, saved)
                elif not _is_table(part):
                    np.copyto(part, saved)
                elif not part.equals(saved):
                    part.__init__(saved)

        return restore

    def changed(self, objects: bool = False) -> str | None:
        for (path, value), members, digest in zip(self._data, self._members, self._digests, strict=True):
            now = list(_members(value))
            if (
                len(now) != len(members)
                or not all(map(operator.is_, now, members))
                or _data_digest(value, []) != digest
            ):
                return path
        pairs = zip(self._objects, self._object_digests, strict=True) if objects else ()
        return next((path for (path, value), digest in pairs if _digest(value) != digest), None)


def as_array(value: Any) -> Any:
    """A tensor's memory, as an array if NumPy has its type. Never keep it: sending the tensor away moves it."""
    if isinstance(value, torch.Tensor) and value.is_cpu and has_plain_memory(value):
        with contextlib.suppress(TypeError, RuntimeError):
            return value.detach().numpy()
        return value.data  # autograd does not count writes to it
    return value


def has_bytes(value: Any) -> bool:
    """Whether it is an array or a tensor that `read_bytes` and `write_bytes` take."""
    if isinstance(value, torch.Tensor):
        return value.is_cpu and has_plain_memory(value)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def read_bytes(value: Any) -> bytes:
    if isinstance(array := as_array(value), np.ndarray):
        return array.tobytes()
    with tensor_bytes(array) as data:
        return bytes(data)


def write_bytes(value: Any, saved: bytes) -> None:
    """Put back what `read_bytes` gave, unless the size has changed since."""
    if (array := as_array(value)).nbytes != len(saved) or read_bytes(array) == saved:
        return
    if isinstance(array, np.ndarray):
        array[...] = np.frombuffer(saved, array.dtype).reshape(array.shape)
    else:
        with torch.inference_mode(array.is_inference()):
            array.copy_(torch.frombuffer(bytearray(saved), dtype=array.dtype).view(array.shape))


def find_handle(found: Reachable) -> str | None:
    """Describe something that belongs to one process, and that a forked worker must not share.

    That is whatever refuses to be pickled: files, connections, locks, thread pools, and libraries' native objects.
    """
    for path, array in found.arrays:
        if isinstance(array, torch.Tensor) and not array.is_cpu:
            return f"{path} is a tensor on {array.device.type}"
    if found.files:
        return f"{found.files[0][0]} is an open file, whose position processes cannot share"
    samples = [(path, _first_members(value)) for path, value in found.bulk if isinstance(value, _CONTAINERS)]
    for path, value in (*found.opaque, *samples):
        handles: list[type] = []
        with contextlib.suppress(Exception):
            fingerprint(value, functools.partial(_note_handle, handles, set()))
        if handles:
            verb = "is" if handles[0] is type(value) else "holds"
            return f"{path} {verb} a {handles[0].__name__}, which processes cannot share"
    refusing = (f"{path} is a {type(value).__name__}" for path, value in found.foreign if not _can_pickle(value))
    return next((f"{text}, which processes cannot share" for text in refusing), None)


def _can_pickle(value: Any) -> bool:
    """The object itself, without regard to what it holds."""
    try:
        return type(value) in copyreg.dispatch_table or bool(value.__reduce_ex__(5))
    except Exception:
        return False


def _note_handle(handles: list[type], picklable: set[type], value: Any) -> Any:
    if isinstance(value, Image.Image) and getattr(value, "fp", None):  # it is yet to be read from its file
        handles.append(type(value))
    if (summary := _summarize(value)) is not None or isinstance(value, np.ndarray | torch.Tensor):
        return summary or "array"
    if not isinstance(value, _UNPICKLED) and type(value) not in picklable:
        picklable.add(type(value)) if _can_pickle(value) else handles.append(type(value))
    return None


def _summarize(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, (*GENERATORS, types.ModuleType)) or kind.__name__ == "Logger":
        return "ignored"
    if issubclass(kind, Image.Image) and getattr(value, "fp", None):  # pickling would load it
        return "unread image"
    if kind.__module__ == "pyarrow.lib" and kind.__name__.endswith("Buffer"):  # immutable, and often a mapped file
        return "buffer", value.address
    return "mapped" if issubclass(kind, np.memmap) else None


def _digest(value: Any, generators: list[Any] | None = None) -> str:
    def summarize(part: Any) -> Any:
        if generators is not None and isinstance(part, GENERATORS):
            generators.append(part)
        return _summarize(part)

    try:
        return fingerprint(value, summarize)
    except Exception:  # such as a value that is nested too deeply
        return ""


def _data_digest(value: Any, generators: list[Any]) -> str:
    if _is_table(value):  # its pickle changes as it is read
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        arrays = [part.to_numpy() for part in (*value.axes, *columns)]
        return _digest([array.tolist() if array.dtype.hasobject else array for array in arrays])
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.ravel().tolist()
    return "" if _has_fixed_members(value) else _digest(value, generators)


def _is_table(value: Any) -> bool:
    return type(value).__module__.startswith("pandas")


def _members(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.flat
    return value.values() if isinstance(value, dict) else value if isinstance(value, _CONTAINERS) else ()


def _first_members(container: Any) -> list[Any]:
    return list(itertools.islice(_members(container), 100))


def _has_fixed_members(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and all(map(is_fixed, _first_members(value)))


def _cost(value: Any) -> int:
    if isinstance(value, _CONTAINERS):
        if _has_fixed_members(value):
            return len(value) * _IDENTITY_COST
        first = next(iter(_members(value)))
        parts = _members(first) or [first]
        return len(value) * (_PICKLE_COST + sum(getattr(part, "nbytes", 0) for part in parts))
    if isinstance(value, np.ndarray | torch.Tensor) and value.dtype != object:
        return int(value.nbytes)
    return int(getattr(value, "size", 0) or sys.getsizeof(value)) * _IDENTITY_COST


def _is_mapped_file(value: Any) -> bool:
    """Whether a large array's memory is a file's, or shared between processes. It may be far too large to read."""
    if not (has_bytes(value) or isinstance(value, np.ndarray)) or value.nbytes < _LARGE_BYTES:
        return False
    address = value.data_ptr() if isinstance(value, torch.Tensor) else value.__array_interface__["data"][0]
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for fields in map(str.split, maps):
            start, stop = (int(bound, 16) for bound in fields[0].split("-"))
            if start <= address < stop:
                return fields[4] != "0"  # the inode
    return isinstance(value, np.memmap)
