"""The list of a folder's images with their classes and sizes, in arrays that forked workers can share."""

import contextlib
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
from typing import AnyStr

from trainperf._utils import machine
from trainperf._utils.files import RESULT_FOLDERS, cache_dir, replacing
from trainperf._utils.fingerprint import digest, file_stamp
from trainperf._utils.optional import np
from trainperf.data.image_folder.decode import HIGH_DEPTH_KINDS, ImageKind
from trainperf.data.image_folder.headers import read_header, why_unreadable
from trainperf.errors import ConfigError, TrainperfError

_VERSION = 2
_FILES_PER_TASK = 2000
EXTENSIONS = tuple(b".jpg .jpeg .jpe .jfif .png .bmp .webp .gif .tif .tiff .ppm .pgm .avif".split())
_SYSTEM_FILES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "__pycache__", "lost+found", "Thumbs.db", "desktop.ini")
_NOT_DATA = frozenset(map(os.fsencode, (*_SYSTEM_FILES, *RESULT_FOLDERS)))


@dataclass(frozen=True)
class ImageIndex:
    root: bytes
    classes: list[str]
    names: bytes  # every path below the root, each followed by a zero byte
    starts: np.ndarray  # where each image's name begins
    labels: np.ndarray
    sizes: np.ndarray  # height and width, after EXIF rotation
    kinds: np.ndarray
    fingerprint: str  # changes when any file does

    def __len__(self) -> int:
        return len(self.labels)

    def path(self, i: int) -> str:
        start = self.starts[i]
        return os.fsdecode(self.root + b"/" + self.names[start : self.names.index(0, start)])

    def select(self, chosen: np.ndarray) -> "ImageIndex":
        return replace(
            self,
            starts=self.starts[chosen],
            labels=self.labels[chosen],
            sizes=self.sizes[chosen],
            kinds=self.kinds[chosen],
            fingerprint=digest(self.fingerprint.encode() + chosen.tobytes()),
        )

    def numbered(self) -> "ImageIndex":
        """With each image's position as its label, by which a part of the index still finds the image's mask."""
        return replace(self, labels=np.arange(len(self)))


def list_folder(folder: AnyStr) -> Iterator[os.DirEntry[AnyStr]]:
    """Without hidden files, and those of the system or of trainperf."""
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = os.fsencode(entry.name)
                if not name.startswith(b".") and name not in _NOT_DATA:
                    yield entry
    except OSError as error:
        raise ConfigError(f"Cannot read the folder {os.fsdecode(folder)}: {error.strerror}.") from None


def index_folder(root: Path) -> ImageIndex:
    """Index `root/CLASS/**`. Only the classes whose files changed since the last time are opened again."""
    base = os.fsencode(root.resolve())
    classes, names, stamps = [], [], []
    folders = [entry.name for entry in list_folder(str(root)) if entry.is_dir()]
    # macOS and Linux spell accents differently.
    for name, folder in sorted((unicodedata.normalize("NFC", folder), folder) for folder in folders):
        listing, stamp = _list_class(base, os.fsencode(folder))
        if listing:
            classes.append(name)
            names.append(listing)
            stamps.append(stamp)
    if not classes:
        raise ConfigError(
            f"{root} has no class folders with images. Expected files such as {root}/cat/1.jpg, "
            "in JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF."
        )
    return _index(base, classes, names, stamps)


def list_images(root: Path) -> list[str]:
    """The path below `root` of every image, at any depth."""
    return [os.fsdecode(name[2:]) for name, _, _ in _walk(os.fsencode(root.resolve()), b".", frozenset())]


def index_files(root: Path, paths: list[str]) -> ImageIndex:
    """Of these paths below `root`, as one class."""
    names = b"".join(os.fsencode(path) + b"\0" for path in paths)
    stamps = array("q", (number for path in paths for number in file_stamp(root / path)))
    return _index(os.fsencode(root.resolve()), [""], [names], [digest(names + stamps.tobytes())])


def _index(base: bytes, classes: list[str], names: list[bytes], stamps: list[str]) -> ImageIndex:
    stored = _load(base)
    new = [i for i, stamp in enumerate(stamps) if stamp not in stored or ImageKind.UNREADABLE in stored[stamp][:, 2]]
    fresh = _read_all_headers(base, [names[i] for i in new])
    headers_by_stamp = stored | {stamps[i]: headers for i, headers in zip(new, fresh, strict=True)}
    table = np.concatenate([headers_by_stamp[stamp] for stamp in stamps])
    counts = [len(headers_by_stamp[stamp]) for stamp in stamps]
    if new:
        _store(base, stamps, counts, table)
    blob = b"".join(names)
    starts = np.concatenate([[0], np.cumsum(np.concatenate([_name_lengths(listing) for listing in names]))[:-1]])
    labels = np.repeat(np.arange(len(classes)), counts)
    return ImageIndex(base, classes, blob, starts, labels, table[:, :2], table[:, 2], digest(stamps))


def drop_unreadable(index: ImageIndex, skip: bool) -> tuple[ImageIndex, list[str]]:
    """The index without its unreadable files, and their paths. Unless `skip`, they are an error."""
    bad = np.flatnonzero(index.kinds == ImageKind.UNREADABLE)
    if not len(bad):
        return index, []
    if skip and len(bad) < len(index):
        return index.select(np.flatnonzero(index.kinds != ImageKind.UNREADABLE)), [index.path(int(i)) for i in bad]
    named = "; ".join(f"{index.path(i)} ({why_unreadable(os.fsencode(index.path(i)))})" for i in bad[:5])
    more = f", and {len(bad) - 5} more" if len(bad) > 5 else ""
    raise TrainperfError(f"Cannot read {named}{more}. Repair or remove, or set data.skip_unreadable=true.")


def unify_bit_depth(indexes: list[ImageIndex]) -> list[ImageIndex]:
    """Give all 16-bit images the range of the brightest, and all 32-bit ones likewise: a dark image must stay dark."""
    present = set(np.concatenate([np.unique(index.kinds) for index in indexes]).tolist())
    for family in HIGH_DEPTH_KINDS:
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


def is_image(entry: os.DirEntry[AnyStr]) -> bool:
    return os.fsencode(entry.name).lower().endswith(EXTENSIONS) and not entry.is_dir()


def _list_class(base: bytes, folder: bytes) -> tuple[bytes, str]:
    """A class's image names in order, and a digest of their sizes and times."""
    names, stats = bytearray(), array("q")
    for name, size, changed in _walk(base, folder, frozenset([base])):
        names += name + b"\0"
        stats.extend((size, changed))
    return bytes(names), digest(names + stats.tobytes())


def _walk(base: bytes, folder: bytes, above: frozenset[bytes]) -> Iterator[tuple[bytes, int, int]]:
    real = os.path.realpath(base + b"/" + folder)
    if real in above:  # a link back to a parent
        return
    entries = list(list_folder(real))
    for name in sorted(entry.name for entry in entries if is_image(entry)):
        yield folder + b"/" + name, *file_stamp(real + b"/" + name)  # a broken link is later reported as unreadable
    for name in sorted(entry.name for entry in entries if entry.is_dir()):
        yield from _walk(base, folder + b"/" + name, above | {real})


def _name_lengths(listing: bytes) -> np.ndarray:
    return np.diff(np.flatnonzero(np.frombuffer(listing, np.uint8) == 0), prepend=-1)


def _read_all_headers(base: bytes, listings: list[bytes]) -> list[np.ndarray]:
    chunks = []
    for listing in listings:
        edges = [0, *np.cumsum(_name_lengths(listing))[_FILES_PER_TASK - 1 : -1 : _FILES_PER_TASK], len(listing)]
        chunks += [listing[a:b] for a, b in pairwise(edges)]
    counts = [listing.count(0) for listing in listings]
    if sum(counts) > _FILES_PER_TASK and sys.platform == "linux" and not multiprocessing.current_process().daemon:
        with ProcessPoolExecutor(min(16, machine.cores()), multiprocessing.get_context("fork")) as pool:
            tables = list(pool.map(_read_headers, [base] * len(chunks), chunks))
    else:
        tables = [_read_headers(base, chunk) for chunk in chunks]
    return np.split(np.concatenate(tables), np.cumsum(counts)[:-1]) if tables else []


def _read_headers(base: bytes, names: bytes) -> np.ndarray:
    return np.array([read_header(base + b"/" + name) for name in names.split(b"\0")[:-1]], np.int32)


def _index_path(base: bytes) -> Path:
    return cache_dir("index") / f"v{_VERSION}-{digest(base)}.npz"


def _load(base: bytes) -> dict[str, np.ndarray]:
    try:
        with np.load(_index_path(base)) as stored:
            tables = np.split(stored["table"], np.cumsum(stored["counts"])[:-1])
            return dict(zip(stored["stamps"].tolist(), tables, strict=True))
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, TrainperfError):
        return {}


def _store(base: bytes, stamps: list[str], counts: list[int], table: np.ndarray) -> None:
    # Without a place to keep it, the index is only built again next time.
    with contextlib.suppress(TrainperfError), replacing(_index_path(base)) as file:
        np.savez(file, stamps=stamps, counts=counts, table=table)
