"""Common libraries that open a path in native code, where Python's file functions do not see it.

Safety does not rest on this list: the kernel diverts or denies the writes of any library. It lets these libraries go on
working under Landlock, and keeps a large dataset from being copied only because it was opened for update.
"""

import functools
import os
import posix
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from trainperf._utils.patch import wrap
from trainperf.bootstrap.imports import when_imported
from trainperf.sandbox.copy_on_write import CopyOnWrite
from trainperf.sandbox.direct_reads import DirectReads
from trainperf.sandbox.state import FILES, Sandbox, is_within

Files = CopyOnWrite | DirectReads

# A file of this size that existed is opened read-only, where a smaller one would be copied into the layer.
LARGE_FILE_BYTES = 512 << 20
# Each with the position and the name of its path.
_WRITERS = {
    "torch.serialization:save": (1, "f"),
    "torch.jit:save": (1, "f"),
    "torch.jit:RecursiveScriptModule.save": (1, "f"),
    "safetensors:serialize_file": (1, "filename"),
    "cv2:imwrite": (0, "filename"),
    "pandas:DataFrame.to_parquet": (1, "path"),
    "pyarrow.parquet:write_table": (1, "where"),
    "soundfile:write": (0, "file"),
    "tokenizers:Tokenizer.save": (1, "path"),
}
_READERS = {
    "torch.serialization:load": (0, "f"),
    "torch.jit:load": (0, "f"),
    "safetensors:safe_open": (0, "filename"),
    "cv2:imread": (0, "filename"),
    "pandas:read_parquet": (0, "path"),
    "pyarrow.parquet:ParquetFile.__init__": (1, "source"),
    "pyarrow.parquet:read_table": (0, "source"),
    "pyarrow:memory_map": (0, "path"),
    "pyarrow:input_stream": (0, "source"),
    "soundfile:read": (0, "file"),
    "tokenizers:Tokenizer.from_file": (0, "path"),
    "torchvision.io.image:read_file": (0, "path"),
}


def redirect_native_libraries(files: Files) -> None:
    for target, (position, keyword) in _WRITERS.items():
        _patch(target, _moving(position, keyword, functools.partial(files.to_write, keep_content=False)))
    for target, (position, keyword) in _READERS.items() if isinstance(files, CopyOnWrite) else ():
        _patch(target, _moving(position, keyword, files.to_read))
    openers: dict[str, Callable[..., Any]] = {
        "numpy:memmap.__new__": _open_memmap,
        "h5py:File.__init__": _open_hdf5,
        "lmdb:open": _open_lmdb,
        "sqlite3.dbapi2:connect": _open_sqlite,
    }
    for target, opener in openers.items():
        _patch(target, functools.partial(opener, files))


def _patch(target: str, wrapper: Callable[..., Any]) -> None:
    module, _, attribute = target.partition(":")
    *classes, name = attribute.split(".")

    def patch(owner: Any) -> None:
        owner = functools.reduce(lambda outer, inner: getattr(outer, inner, None), classes, owner)
        if hasattr(owner, name):  # a module of the project's own may have a library's name
            wrap(None, owner, name)(wrapper)

    when_imported(module, patch)


def _moving(position: int, keyword: str, place_of: Callable[[str], str]) -> Callable[..., Any]:
    def moved(path: Any) -> str:
        return place_of(os.path.expanduser(os.fsdecode(path)))

    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > position and _is_path(args[position]):
            args = (*args[:position], moved(args[position]), *args[position + 1 :])
        elif _is_path(kwargs.get(keyword)):
            kwargs[keyword] = moved(kwargs[keyword])
        return original(*args, **kwargs)

    return call


def _open_memmap(files: Files, original: Any, cls: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """`r+` is NumPy's default. Under `c` the array can still be written, in memory."""
    kwargs |= dict(zip(("dtype", "mode", "offset", "shape", "order"), args, strict=False))
    if kwargs.get("mode", "r+") in ("r+", "readwrite") and _is_path(filename) and _is_too_large_to_copy(filename):
        kwargs["mode"] = "c"
    return original(cls, filename, **kwargs)


def _open_hdf5(files: Files, original: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    if _is_path(name):
        mode = "r" if mode in ("r+", "a") and _is_too_large_to_copy(name) else mode
        name = files.to_read(os.fsdecode(name)) if mode == "r" else files.to_write(os.fsdecode(name), mode != "w")
    original(file, name, mode, *args, **kwargs)


def _open_lmdb(files: Files, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs |= dict(zip(("map_size", "subdir", "readonly"), args, strict=False))
    path, is_folder = os.fsdecode(path), kwargs.get("subdir", True)
    data = os.path.join(path, "data.mdb") if is_folder else path
    if os.path.exists(data) and (kwargs.get("readonly") or _is_too_large_to_copy(data)):
        place, kwargs = files.to_read(data), kwargs | {"readonly": True, "lock": False}  # locking would write a file
    else:
        if is_folder and kwargs.get("create", True) and not kwargs.get("readonly") and not os.path.isdir(path):
            os.mkdir(path)
        place = files.to_write(data)
    if len(args) > 3:  # it has twenty parameters, and nobody passes the later ones by position
        return original(os.path.dirname(place) if is_folder else place, *args)
    return original(os.path.dirname(place) if is_folder else place, **kwargs)


def _open_sqlite(files: Files, original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    path, options = os.fsdecode(database), {}
    if kwargs.get("uri") and path.startswith("file:"):
        path, options = unquote(urlsplit(path).path), dict(parse_qsl(urlsplit(path).query))
    if path in ("", ":memory:") or options.get("mode") == "memory":
        return original(database, *args, **kwargs)
    if options.get("mode") == "ro" or _is_too_large_to_copy(path):
        place, options["mode"] = files.to_read(path), "ro"
    else:
        place = files.to_write(path)
        for log in filter(os.path.exists, (f"{path}-wal", f"{path}-journal")):
            files.to_write(log)
    return original(f"file:{quote(os.fsencode(place))}?{urlencode(options)}", *args, **kwargs | {"uri": True})


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and "://" not in os.fsdecode(value)


def _is_too_large_to_copy(path: Any) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) < LARGE_FILE_BYTES:
        return False
    sandbox, resolved = Sandbox.current(), os.path.realpath(path)
    is_copied = posix.access(f"{sandbox.layers[0]}/{FILES}{resolved}", os.F_OK)
    return not is_copied and not is_within(resolved, sandbox.writable)
