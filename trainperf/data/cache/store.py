"""A list of arrays in one memory-mapped file, in RAM or on disk, shared by all workers and ranks of a machine."""

import contextlib
import json
import mmap
import os
import shutil
import struct
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from trainperf._utils import machine
from trainperf._utils.caches import SAMPLES, describe, remove_partial_files
from trainperf._utils.files import cache_dir, replacing, write_atomically, writing
from trainperf._utils.fingerprint import digest
from trainperf.errors import TrainperfError, Unsupported

# The file: the records, a table of (offset, type) for each, the types (shape and dtype) as JSON, then the footer.
_VERSION = 2
_FOOTER = struct.Struct("<QQ16s")  # where the table and the types begin; the content's key
_ALIGN = 64
_MADV_POPULATE_READ = 22
_MAX_SHARE_OF_FREE = 0.8


class RecordFile:
    def __init__(self, path: str, key: str, owner: IO[bytes] | None = None) -> None:
        self.path, self.key, self._owner = path, key, owner
        with open(path, "rb") as file:
            # Copy-on-write: torch wants writable arrays, and nothing may alter the file.
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        table, types, stored_key = _FOOTER.unpack(self._map[-_FOOTER.size :])
        if stored_key != key.encode():
            raise ValueError("another cache, or an incomplete one")
        if sys.platform == "linux" and len(self._map) < machine.free_memory() / 2:
            with contextlib.suppress(OSError):  # before Linux 5.14, the first epoch faults the pages in instead
                self._map.madvise(_MADV_POPULATE_READ)
        self._table = np.frombuffer(self._map, np.int64, (types - table) // 8, table).reshape(-1, 2)
        self._types = json.loads(self._map[types : -_FOOTER.size])

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, i: int) -> np.ndarray:
        offset, number = self._table[i].tolist()
        shape, dtype = self._types[number]
        return np.ndarray(shape, dtype, self._map, offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFile, (self.path, self.key)


def open_store(
    mode: str,
    name: Any,
    content: Any,
    fill: Callable[[], Iterable[bytes | np.ndarray]],
    size: int,
) -> RecordFile:
    """Open the cache called `name`. Unless it holds `content`, replace it with what `fill` yields.

    `name` and `content` are plain data; `trainperf cache` shows the first item of a name. `size` is the expected bytes.
    """
    folder, key = cache_folder(mode), digest([_VERSION, name, content])
    path = folder / f"{digest(name)}.{mode}"
    remove_partial_files(folder)
    with FileLock(f"{path}.lock"):
        with contextlib.suppress(OSError, ValueError, struct.error):
            return RecordFile(str(path) if mode == "disk" else ram_cache_address(path, key), key)
        # Outdated, or left by a killed process. Whoever still maps it keeps it.
        for stale in (path, *folder.glob(f".{path.name}.*.partial")):
            stale.unlink(missing_ok=True)
        check_space(mode, size, folder)
        if mode == "disk":
            with replacing(path) as file:
                _write(file, key, fill())
                os.fsync(file.fileno())
            describe(path, name[0] if isinstance(name, list) else name)
            return RecordFile(str(path), key)
        file, address = memory_file(key)
        _write(file, key, fill())
        write_atomically(path, address)
        return RecordFile(address, key, file)


def cache_folder(mode: str) -> Path:
    """A RAM cache keeps only its lock and its address in the folder, so it can fall back to a temporary one."""
    try:
        folder = cache_dir(SAMPLES)
        with (
            writing(folder, "Set TRAINPERF_CACHE to a folder that can be written."),
            tempfile.TemporaryFile(dir=folder),
        ):
            return folder
    except TrainperfError:
        if mode == "disk":
            raise
    folder = Path(tempfile.gettempdir(), f"trainperf-{os.getuid()}-samples")
    with writing(folder, "Set TRAINPERF_CACHE to a folder that can be written."):
        folder.mkdir(0o700, exist_ok=True)
        if folder.stat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
    return folder


def memory_file(key: str) -> tuple[IO[bytes], str]:
    """Not in /dev/shm: containers keep that small, and a killed process would leave the file behind."""
    if not hasattr(os, "memfd_create"):
        file = tempfile.NamedTemporaryFile(prefix=f"trainperf-{key}")  # noqa: SIM115
        return file, file.name
    fd = os.memfd_create(f"trainperf-{key}")
    return os.fdopen(fd, "wb"), f"/proc/{os.getpid()}/fd/{fd}"


def ram_cache_address(pointer: Path, key: str) -> str:
    """The path under /proc at which another rank holds the RAM cache open."""
    address = pointer.read_text()
    if f"trainperf-{key}" not in os.path.realpath(address):
        raise FileNotFoundError(address)
    return address


def check_space(mode: str, size: int, folder: Path) -> None:
    free = machine.free_memory() if mode == "ram" else shutil.disk_usage(folder).free
    if size > _MAX_SHARE_OF_FREE * free:
        way_out = "Try cache=disk." if mode == "ram" else "Set TRAINPERF_CACHE to a larger disk, or use cache=none."
        raise Unsupported(
            f"cache={mode} needs {size / 1e9:.2f} GB and may take {_MAX_SHARE_OF_FREE:.0%} of the {free / 1e9:.2f} GB "
            f"that are free. {way_out}"
        )


def _write(file: IO[bytes], key: str, records: Iterable[bytes | np.ndarray]) -> None:
    types: dict[tuple[Any, ...], int] = {}
    table, offset = array("q"), 0
    for record in records:
        values = np.frombuffer(record, np.uint8) if isinstance(record, bytes) else record
        table.extend((offset, types.setdefault((values.shape, values.dtype.str), len(types))))
        offset += file.write(np.ascontiguousarray(values).data) + file.write(bytes(-values.nbytes % _ALIGN))
    file.write(table.tobytes() + json.dumps(list(types)).encode())
    file.write(_FOOTER.pack(offset, offset + 8 * len(table), key.encode()))
    file.flush()
