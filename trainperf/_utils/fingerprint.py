"""Short hashes by which to tell whether something has changed. Importing this loads neither torch nor NumPy."""

import contextlib
import ctypes
import hashlib
import json
import os
import pickle
import sys
import types
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from trainperf._utils.source import is_library

_LENGTH = 16


def digest(content: Any) -> str:
    """Of bytes, or of plain data as JSON. Stored runs and caches are keyed by it, so its values must not change."""
    if not isinstance(content, bytes | bytearray):
        content = json.dumps(content, sort_keys=True, default=str).encode()
    return hashlib.sha256(content).hexdigest()[:_LENGTH]


def fingerprint(value: Any, summarize: Callable[[Any], Any] = lambda _: None) -> str:
    """Of any object, by its content. It is the same in another process, but may not be under other library versions.

    Tensors and arrays count by shape, dtype and values, whatever their device or strides. The user's functions count
    by their code, and classes by their name. All else counts as it would be pickled, or by its type if it cannot be.
    Where `summarize` returns something other than None for an object, that counts in its place.
    """
    hasher = _Hasher(summarize)
    hasher.dump(_ordered(value))
    return hasher.hash.hexdigest()[:_LENGTH]


def file_stamp(path: Any) -> tuple[int, int]:
    """A file's size and the sum of its times, of which one cannot be set back. (-1, -1) if it is missing."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return -1, -1
    return stat.st_size, stat.st_mtime_ns + stat.st_ctime_ns


@contextlib.contextmanager
def tensor_bytes(tensor: Any) -> Iterator[memoryview]:
    """A tensor's values in order, for the length of the block. They are copied only if they do not lie so in memory."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if plain.nbytes and not (plain.data_ptr() and plain.untyped_storage().nbytes()):
        raise RuntimeError(f"This {type(tensor).__name__} has no memory of its own.")
    yield memoryview((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()) if plain.nbytes else b"")


class _Hasher(pickle.Pickler):
    """Hashes the pickle as it is written, and reads arrays in place."""

    def __init__(self, summarize: Callable[[Any], Any]) -> None:
        self.hash, self.summarize = hashlib.sha256(), summarize
        super().__init__(types.SimpleNamespace(write=self.hash.update), 5)

    def reducer_override(self, value: Any) -> Any:
        if value is str:  # the callable of the summaries below
            return NotImplemented
        summary = self.summarize(value)
        summary = _summary(value) if summary is None else summary
        if summary is None:
            with contextlib.suppress(Exception):
                if not isinstance(reduced := value.__reduce_ex__(5), str):
                    return reduced
        return str, (repr(_qualified_name(type(value)) if summary is None else summary),)


def _summary(value: Any) -> Any:
    if isinstance(value, types.FunctionType) and not is_library(value.__module__):
        return _code_summary(value.__code__)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return _qualified_name(value)
    torch, np = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor) and value.layout == torch.strided:
        if value.is_meta or value.is_nested or value.is_quantized:
            return None
        with tensor_bytes(value) as data:
            return tuple(value.shape), value.dtype, zlib.crc32(data)
    if np and isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, value.dtype, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return None


def _code_summary(code: types.CodeType) -> str:
    """Without line numbers, so that an edit elsewhere in the file changes nothing."""
    constants = [_code_summary(c) if isinstance(c, types.CodeType) else _ordered(c) for c in code.co_consts]
    return repr((code.co_code, code.co_names, constants))


def _qualified_name(value: Any) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _ordered(value: Any) -> Any:
    """The order of a set of strings differs from process to process."""
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else value
