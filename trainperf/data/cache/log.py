"""A file of records that grows while a dataset is read. All workers and ranks of a machine read and append to it.

A record has a key, and a version of what it was made from. It is found only under both, so an outdated one is a miss.
"""

import contextlib
import fcntl
import hashlib
import mmap
import os
import struct
import threading
import time
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from trainperf._utils.caches import describe, remove_partial_files
from trainperf._utils.files import replacing, write_atomically
from trainperf._utils.fingerprint import digest
from trainperf._utils.optional import np
from trainperf.data.cache.store import cache_folder, check_space, memory_file, ram_cache_address
from trainperf.errors import Unsupported

# The file: the content's key, and then the records, each a header and its data, padded to whole words.
_VERSION = 3
_HEADER = struct.Struct("<8s16s16sQQ8x")  # a mark, the key, the version, the data's length and its checksum
_MARK = b"record\0\0"
_KEY_BYTES = 16
_SPACE_CHECK_BYTES = 1 << 26
_MIN_OUTDATED_BYTES = 1 << 26
# A file that was changed this lately may be changed again without a new time. Some file systems count whole seconds.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000

FileVersion = tuple[int, int, int, int]

_thread_lock = threading.RLock()  # a lock on the file keeps out only other processes
os.register_at_fork(
    before=_thread_lock.acquire, after_in_parent=_thread_lock.release, after_in_child=_thread_lock.release
)


def file_version(stat: os.stat_result) -> FileVersion:
    """No edit keeps it: unlike the modification time, the change time cannot be set back."""
    return stat.st_ino & 0xFFFFFFFF, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns  # an overlay sets the high bits


def current_version(path: str) -> FileVersion | None:
    try:
        return file_version(os.stat(path))
    except (OSError, ValueError):
        return None


def is_settled(version: FileVersion) -> bool:
    """Whether any edit from now on will give the file another version."""
    changed = version[3]
    return abs(time.time_ns() - changed) > (_TICK_NS if changed % 1_000_000 else _COARSE_TICK_NS)


class Records:
    """It keeps nothing, and counts what it is given."""

    is_full = False
    bytes_added = 0

    def get(self, key: Any, version: Any) -> np.ndarray | None:
        """The record's bytes, in memory that is the caller's own. Keys and versions count by their `repr`."""
        return None

    def view(self, key: Any, version: Any) -> np.ndarray | None:
        """As `get`, for a large record of which little is read. The caller must not write to it."""
        return None

    def has(self, key: Any, version: Any) -> bool:
        """Whether there is such a record, without reading it."""
        return False

    def put(self, key: Any, version: Any, *parts: Any) -> None:
        self.bytes_added += sum(map(len, parts))

    def refresh(self) -> None:
        """Learn of the records that other processes have added."""


class RecordLog(Records):
    def __init__(self, mode: str, path: str, content: str, owner: IO[bytes] | None = None) -> None:
        self.mode, self.path, self.content, self._owner = mode, path, content, owner
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115
        self._fd = self._file.fileno()
        if os.pread(self._fd, _KEY_BYTES, 0) != content.encode():
            self._file.close()
            raise ValueError("another cache")
        self._places: dict[bytes, tuple[int, int]] = {}  # the offset and size of each key's latest record
        self._map = np.empty(0, np.uint8)
        self._verified: set[int] = set()  # the offsets of the records whose checksums `view` has seen
        self._end, self._outdated_bytes, self._next_space_check = _KEY_BYTES, 0, 0
        self.refresh()

    def __del__(self) -> None:
        for file in (getattr(self, "_file", None), self._owner):
            if file:
                file.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (self.mode, self.path, self.content)

    @property
    def outdated_share(self) -> float:
        return self._outdated_bytes / self._end

    def get(self, key: Any, version: Any) -> np.ndarray | None:
        key, version = _hash(key), _hash(version)
        record = self._read(key, version)
        if record is None:
            self.refresh()
            record = self._read(key, version)
        return record

    def view(self, key: Any, version: Any) -> np.ndarray | None:
        offset, size = self._places.get(hashed := _hash(key), (0, 0))
        if offset not in self._verified:
            record = self.get(key, version)
            if record is not None and self._places[hashed][0] == offset:
                self._verified.add(offset)
            return record
        mapped = self._map
        if offset + size > len(mapped):
            try:  # copy-on-write, since torch wants writable arrays
                mapped = self._map = np.frombuffer(mmap.mmap(self._fd, self._end, access=mmap.ACCESS_COPY), np.uint8)
            except (OSError, ValueError):
                return self.get(key, version)
        _, _, stored_version, length, _ = _HEADER.unpack_from(mapped.data, offset)
        start = offset + _HEADER.size
        return mapped[start : start + length] if stored_version == _hash(version) else self.get(key, version)

    def has(self, key: Any, version: Any) -> bool:
        self.refresh()
        place = self._places.get(_hash(key))
        return place is not None and _hash(version) in os.pread(self._fd, _HEADER.size, place[0])

    def put(self, key: Any, version: Any, *parts: Any) -> None:
        if self.is_full:
            return
        key, version, length = _hash(key), _hash(version), sum(map(len, parts))
        data = b"".join((*parts, bytes(-length % 8)))
        record = _HEADER.pack(_MARK, key, version, length, _checksum(data)) + data
        try:
            with _thread_lock:
                fcntl.lockf(self._fd, fcntl.LOCK_EX)
                try:
                    self.refresh()
                    stored = self._read(key, version)  # ranks that read the same file would each add it
                    if stored is None or stored.tobytes() != data[:length]:
                        self._append(record)
                finally:
                    fcntl.lockf(self._fd, fcntl.LOCK_UN)
        except (OSError, Unsupported):  # what is stored stays in use
            self.is_full = True

    def refresh(self) -> None:
        with _thread_lock:
            file_size = os.fstat(self._fd).st_size
            while len(header := os.pread(self._fd, _HEADER.size, self._end)) == _HEADER.size:
                mark, key, _, length, _ = _HEADER.unpack(header)
                size = _HEADER.size + length + -length % 8
                if mark != _MARK or self._end + size > file_size:  # it is being written, or its writer was killed
                    break
                self._outdated_bytes += self._places.get(key, (0, 0))[1]
                self._places[key] = self._end, size
                self._end += size

    def _read(self, key: bytes, version: bytes) -> np.ndarray | None:
        if (place := self._places.get(key)) is None:
            return None
        record = np.empty(place[1], np.uint8)
        try:
            is_whole = os.preadv(self._fd, [record.data], place[0]) == place[1]
        except OSError:
            return None
        _, stored_key, stored_version, length, checksum = _HEADER.unpack_from(record.data)
        data = record[_HEADER.size :]
        is_valid = is_whole and stored_key == key and stored_version == version and _checksum(data) == checksum
        return data[:length] if is_valid else None

    def _append(self, record: bytes) -> None:
        if self._outdated_bytes > _MIN_OUTDATED_BYTES and self.outdated_share > 0.5:
            raise OSError("the data keeps changing")
        if self._end >= self._next_space_check:
            check_space(self.mode, 16 * _SPACE_CHECK_BYTES if self._next_space_check else 0, Path(self.path).parent)
            self._next_space_check = self._end + _SPACE_CHECK_BYTES
        if os.fstat(self._fd).st_size > self._end:
            os.ftruncate(self._fd, self._end)
        if os.pwrite(self._fd, record, self._end) < len(record):
            raise OSError("no space is left")
        self.bytes_added += len(record)


def open_log(mode: str, name: list[Any], content: Any, size: int) -> RecordLog:
    """Open the cache called `name`. Start it anew unless it holds `content`, and few of its records are outdated.

    `name` and `content` are plain data; `trainperf cache` shows the first item of a name. `size` is the expected bytes.
    """
    folder, key = cache_folder(mode), digest([_VERSION, name, content])
    path = folder / f"{digest(name)}.{mode}"
    remove_partial_files(folder)
    with FileLock(f"{path}.lock"):
        with contextlib.suppress(OSError, ValueError):
            log = RecordLog(mode, str(path) if mode == "disk" else ram_cache_address(path, key), key)
            if log.outdated_share < 0.25:
                return log
        path.unlink(missing_ok=True)  # whoever has it open keeps it
        check_space(mode, size, folder)
        if mode == "disk":
            with replacing(path) as file:
                file.write(key.encode())
            describe(path, name[0])
            return RecordLog(mode, str(path), key)
        owner, address = memory_file(key)
        owner.write(key.encode())
        owner.flush()
        write_atomically(path, address)
        return RecordLog(mode, address, key, owner)


def _reopened(mode: str, path: str, content: str) -> Records:
    """In a spawned worker. Another run may have replaced the file meanwhile."""
    try:
        return RecordLog(mode, path, content)
    except (OSError, ValueError):
        return Records()


def _hash(value: Any) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=_KEY_BYTES).digest()


def _checksum(data: Any) -> int:
    """Enough to notice the pages that a power cut has left unwritten."""
    return int(np.add.reduce(np.frombuffer(data, np.uint64)))
