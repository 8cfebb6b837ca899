"""Decoded samples in one memory-mapped file, in RAM or on disk, shared by all workers and ranks of a machine."""

import contextlib
import json
import mmap
import os
import shutil
import struct
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from trainperf._utils import machine
from trainperf._utils.caches import SAMPLES, describe, remove_partial_files
from trainperf._utils.files import cache_dir, digest, replacing, write_atomically, writing
from trainperf.data.ahead import on_threads
from trainperf.errors import TrainperfError, Unsupported

# The file: the records, a table of (offset, form) for each, the forms as JSON, then this footer.
_VERSION = 1
_FOOTER = struct.Struct("<QQ16s")  # where the table and the forms begin; the content's key
_ALIGN = 64
_POPULATE_READ = 22
_HEADROOM = 0.8

# A sample's array, and a tag that says what to turn it back into.
Record = tuple[np.ndarray, str]


class Records:
    def __init__(self, path: str, key: str, owner: IO[bytes] | None = None) -> None:
        self.path, self.key, self._owner = path, key, owner
        with open(path, "rb") as file:
            # Copy-on-write: torch wants writable arrays, and nothing may alter the file.
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        table, forms, stored_key = _FOOTER.unpack(self._map[-_FOOTER.size :])
        if stored_key != key.encode():
            raise ValueError("another cache, or an incomplete one")
        if sys.platform == "linux" and len(self._map) < machine.free_memory() / 2:
            with contextlib.suppress(OSError):  # before Linux 5.14, the first epoch faults the pages in instead
                self._map.madvise(_POPULATE_READ)
        self._table = np.frombuffer(self._map, np.int64, (forms - table) // 8, table).reshape(-1, 2)
        self._forms = json.loads(self._map[forms : -_FOOTER.size])

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, i: int) -> Record:
        offset, form = self._table[i].tolist()
        shape, dtype, tag = self._forms[form]
        return np.ndarray(shape, dtype, self._map, offset), tag

    def discard(self) -> None:
        """Keep later runs from finding it."""
        if self._owner is None and not self.path.startswith("/proc/"):
            Path(self.path).unlink(missing_ok=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self.path, self.key)


def open_cache(mode: str, name: Any, content: Any, count: int, load: Callable[[int], Record], size: int) -> Records:
    """The cache called `name`, filled by `load` unless it already holds `content`. `size` is its expected bytes."""

    def records() -> Iterator[Record]:
        return on_threads(range(count), load, 4 * machine.cores(), machine.cores())  # decoders release the GIL

    return open_records(mode, name, content, records, size)


def open_records(
    mode: str,
    name: Any,
    content: Any,
    records: Callable[[], Iterable[Record]],
    size: int,
    is_current: Callable[[Records], bool] = lambda _: True,
) -> Records:
    """There is one cache of each name: other content takes its place. A name's first member says what it is of."""
    folder, key = _folder(mode), digest([_VERSION, name, content])
    path = folder / f"{digest(name)}.{mode}"
    remove_partial_files(folder)
    with FileLock(f"{path}.lock"):
        try:
            stored = Records(str(path) if mode == "disk" else _shared_file(path, key), key)
        except (OSError, ValueError, struct.error):
            stored = None
        if stored is not None and is_current(stored):
            return stored
        # Outdated, or left by a killed process. Whoever still maps it keeps it.
        for stale in (path, *folder.glob(f".{path.name}.*.partial")):
            stale.unlink(missing_ok=True)
        _check_room(mode, size, folder)
        if mode == "disk":
            with replacing(path) as file:
                _fill(file, key, records())
                os.fsync(file.fileno())
            describe(path, name[0] if isinstance(name, list) else name)
            return Records(str(path), key)
        file, address = _memory_file(key)
        _fill(file, key, records())
        write_atomically(path, address)
        return Records(address, key, file)


def _folder(mode: str) -> Path:
    """A cache in memory needs one only for the lock and the address that its ranks share, so any will do."""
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


def _memory_file(key: str) -> tuple[IO[bytes], str]:
    """Not in /dev/shm: containers keep that small, and a killed process would leave the file behind."""
    if not hasattr(os, "memfd_create"):
        file = tempfile.NamedTemporaryFile(prefix=f"trainperf-{key}")  # noqa: SIM115
        return file, file.name
    fd = os.memfd_create(f"trainperf-{key}")
    return os.fdopen(fd, "wb"), f"/proc/{os.getpid()}/fd/{fd}"


def _shared_file(pointer: Path, key: str) -> str:
    """Where another rank holds the RAM cache."""
    address = pointer.read_text()
    if f"trainperf-{key}" not in os.path.realpath(address):
        raise FileNotFoundError(address)
    return address


def _check_room(mode: str, size: int, folder: Path) -> None:
    free = machine.free_memory() if mode == "ram" else shutil.disk_usage(folder).free
    if size > _HEADROOM * free:
        way_out = "Try cache=disk." if mode == "ram" else "Set TRAINPERF_CACHE to a larger disk, or use cache=none."
        raise Unsupported(
            f"cache={mode} needs {size / 1e9:.2f} GB and may take {_HEADROOM:.0%} of the {free / 1e9:.2f} GB "
            f"that are free. {way_out}"
        )


def _fill(file: IO[bytes], key: str, records: Iterable[Record]) -> None:
    forms: dict[tuple[Any, ...], int] = {}
    table, offset = array("q"), 0
    for values, tag in records:
        table.extend((offset, forms.setdefault((values.shape, values.dtype.str, tag), len(forms))))
        offset += file.write(np.ascontiguousarray(values).data) + file.write(bytes(-values.nbytes % _ALIGN))
    file.write(table.tobytes() + json.dumps(list(forms)).encode())
    file.write(_FOOTER.pack(offset, offset + 8 * len(table), key.encode()))
    file.flush()
