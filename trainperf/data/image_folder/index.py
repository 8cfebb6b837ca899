"""The list of a folder's images with their classes and sizes, in arrays that forked workers can share."""

import contextlib
import hashlib
import multiprocessing
import os
import sys
import unicodedata
import zipfile
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from trainperf._utils import machine
from trainperf._utils.files import RESULT_FOLDERS, cache_dir, digest, replacing
from trainperf.data.image_folder.decode import DEEP_KINDS, Kind
from trainperf.data.image_folder.headers import probe, why_unreadable
from trainperf.errors import ConfigError, TrainperfError

_VERSION = 2
_CHUNK = 2000
_EXTENSIONS = tuple(b".jpg .jpeg .jpe .jfif .png .bmp .webp .gif .tif .tiff .ppm .pgm .avif".split())
_NOT_DATA: tuple[bytes, ...] = (
    b"__MACOSX",
    b"@eaDir",
    b"$RECYCLE.BIN",
    b"__pycache__",
    b"lost+found",
    b"Thumbs.db",
    b"desktop.ini",
)
_NOT_DATA += tuple(map(os.fsencode, RESULT_FOLDERS))


@dataclass(frozen=True)
class Index:
    root: bytes
    classes: list[str]
    names: bytes  # every path below the root, each followed by a zero byte
    starts: np.ndarray  # where each image's name begins
    labels: np.ndarray
    sizes: np.ndarray  # upright height and width
    kinds: np.ndarray
    fingerprint: str  # changes when any file does
    # Where training and validation were split from one index: that one, and each image's position in it.
    whole: "Index | None" = None
    positions: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, i: int) -> str:
        start = self.starts[i]
        return os.fsdecode(self.root + b"/" + self.names[start : self.names.index(0, start)])

    def select(self, chosen: np.ndarray) -> "Index":
        return replace(
            self,
            starts=self.starts[chosen],
            labels=self.labels[chosen],
            sizes=self.sizes[chosen],
            kinds=self.kinds[chosen],
            fingerprint=hashlib.sha256(self.fingerprint.encode() + chosen.tobytes()).hexdigest()[:16],
            whole=None,
            positions=None,
        )

    def part(self, chosen: np.ndarray) -> "Index":
        return replace(self.select(chosen), whole=self, positions=chosen)


def _subfolders(root: Path) -> list[Path]:
    try:
        return sorted(path for path in root.iterdir() if path.is_dir() and is_data(os.fsencode(path.name)))
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {root}: {error.strerror}.") from None


def index_folder(root: Path) -> Index:
    """Index `root/CLASS/**`. Only the classes whose files changed since the last time are opened again."""
    base = os.fsencode(root.resolve())
    stored = _load(base)
    classes, names, stamps = [], [], []
    # macOS and Linux spell accents differently.
    for name, folder in sorted((unicodedata.normalize("NFC", f.name), f) for f in _subfolders(root)):
        listing, stamp = _list(base, os.fsencode(folder.name))
        if listing:
            classes.append(name)
            names.append(listing)
            stamps.append(stamp)
    if not classes:
        raise ConfigError(
            f"{root} has no class folders with images. Expected files such as {root}/cat/1.jpg, "
            "in JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF."
        )
    new = [i for i, stamp in enumerate(stamps) if stamp not in stored or Kind.UNREADABLE in stored[stamp][:, 2]]
    fresh = _probe_all(base, [names[i] for i in new])
    probes = stored | {stamps[i]: headers for i, headers in zip(new, fresh, strict=True)}
    table = np.concatenate([probes[stamp] for stamp in stamps])
    counts = [len(probes[stamp]) for stamp in stamps]
    if new:
        _store(base, stamps, counts, table)
    blob = b"".join(names)
    starts = np.concatenate([[0], np.cumsum(np.concatenate([_lengths(listing) for listing in names]))[:-1]])
    labels = np.repeat(np.arange(len(classes)), counts)
    return Index(base, classes, blob, starts, labels, table[:, :2], table[:, 2], digest(stamps))


def readable(index: Index, skip: bool) -> tuple[Index, list[str]]:
    """The index without its unreadable files, and their paths. Unless `skip`, they are an error."""
    bad = np.flatnonzero(index.kinds == Kind.UNREADABLE)
    if not len(bad):
        return index, []
    if skip and len(bad) < len(index):
        return index.select(np.flatnonzero(index.kinds != Kind.UNREADABLE)), [index.path(int(i)) for i in bad]
    named = "; ".join(f"{index.path(i)} ({why_unreadable(os.fsencode(index.path(i)))})" for i in bad[:5])
    more = f", and {len(bad) - 5} more" if len(bad) > 5 else ""
    raise TrainperfError(f"Cannot read {named}{more}. Repair or remove, or set data.skip_unreadable=true.")


def on_one_scale(indexes: list[Index]) -> list[Index]:
    """Give all 16-bit images the range of the brightest, and all 32-bit ones likewise: a dark image must stay dark."""
    present = set(np.concatenate([np.unique(index.kinds) for index in indexes]).tolist())
    for family in DEEP_KINDS:
        if used := present.intersection(family):
            indexes = [
                replace(
                    index,
                    kinds=np.where(np.isin(index.kinds, family), max(used), index.kinds),
                    fingerprint=digest([index.fingerprint, max(used)]),
                )
                for index in indexes
            ]
    return indexes


def is_data(name: bytes) -> bool:
    return not name.startswith(b".") and name not in _NOT_DATA


def is_image(name: bytes) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def _list(base: bytes, folder: bytes) -> tuple[bytes, str]:
    """A class's image names in order, and a digest of their sizes and times."""
    names, stats = bytearray(), array("q")
    for name, size, changed in _walk(base, folder, frozenset([base])):
        names += name + b"\0"
        stats.extend((size, changed))
    return bytes(names), hashlib.sha256(names + stats.tobytes()).hexdigest()[:16]


def _walk(base: bytes, folder: bytes, above: frozenset[bytes]) -> Iterator[tuple[bytes, int, int]]:
    real = os.path.realpath(base + b"/" + folder)
    if real in above:  # a link back to a parent
        return
    try:
        with os.scandir(real) as entries:
            files, folders = [], []
            for entry in entries:
                if not is_data(entry.name):
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif is_image(entry.name):
                    files.append(entry.name)
        fd = os.open(real, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {os.fsdecode(real)}: {error.strerror}.") from None
    try:
        for name in sorted(files):
            try:
                stat = os.stat(name, dir_fd=fd)
            except OSError:  # a broken link, which the probe will name
                yield folder + b"/" + name, -1, -1
            else:
                yield folder + b"/" + name, stat.st_size, stat.st_mtime_ns
    finally:
        os.close(fd)
    for name in sorted(folders):
        yield from _walk(base, folder + b"/" + name, above | {real})


def _lengths(listing: bytes) -> np.ndarray:
    return np.diff(np.flatnonzero(np.frombuffer(listing, np.uint8) == 0), prepend=-1)


def _probe_all(base: bytes, listings: list[bytes]) -> list[np.ndarray]:
    chunks = []
    for listing in listings:
        edges = [0, *np.cumsum(_lengths(listing))[_CHUNK - 1 : -1 : _CHUNK], len(listing)]
        chunks += [listing[a:b] for a, b in pairwise(edges)]
    counts = [listing.count(0) for listing in listings]
    if sum(counts) > _CHUNK and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        with ProcessPoolExecutor(min(16, machine.cores()), multiprocessing.get_context("fork")) as pool:
            tables = list(pool.map(_probe_chunk, [base] * len(chunks), chunks))
    else:
        tables = [_probe_chunk(base, chunk) for chunk in chunks]
    return np.split(np.concatenate(tables), np.cumsum(counts)[:-1]) if tables else []


def _probe_chunk(base: bytes, names: bytes) -> np.ndarray:
    return np.array([probe(base + b"/" + name) for name in names.split(b"\0")[:-1]], np.int32)


def _file(base: bytes, version: int = _VERSION) -> Path:
    return cache_dir("index") / f"v{version}-{hashlib.sha256(base).hexdigest()[:16]}.npz"


def _load(base: bytes) -> dict[str, np.ndarray]:
    try:
        with np.load(_file(base)) as stored:
            tables = np.split(stored["table"], np.cumsum(stored["counts"])[:-1])
            return dict(zip(stored["stamps"].tolist(), tables, strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, TrainperfError):
        return {}


def _store(base: bytes, stamps: list[str], counts: list[int], table: np.ndarray) -> None:
    # Without a place to keep it, the index is only built again next time.
    with contextlib.suppress(TrainperfError), replacing(_file(base)) as file:
        np.savez(file, stamps=stamps, counts=counts, table=table)
        _file(base, _VERSION - 1).unlink(missing_ok=True)
