"""Keep the images that a data set decodes with Pillow or OpenCV, for one whose samples cannot be kept whole.

All of its `__getitem__` still runs. An image is found by its file's name, size and time, so none can be out of date.
"""

import contextlib
import functools
import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import PIL
from PIL import Image
from torch.utils.data import DataLoader

from trainperf.data.cache import Record, Records, open_records
from trainperf.data.loader.comparing import difference
from trainperf.data.loader.dataset_cache import CHUNK, DatasetCache, Runner, cache_name, read_as_written
from trainperf.data.loader.randomness import RandomStates
from trainperf.data.loader.run_in_workers import apart, keys_in_use, spread
from trainperf.data.loader.state import State, stamp
from trainperf.data.loader.stored import from_bytes, to_bytes
from trainperf.data.shares import chunks

_VERSION = 1
_PROBES = 8
_STILL_FORMATS = ("JPEG", "PNG", "BMP", "PPM")
# Given a reader's key for a file, and the reading itself, what the data set is to get.
Lookup = Callable[[int, Callable[[], Any]], Any]


@contextlib.contextmanager
def _readers_through(lookup: Lookup) -> Iterator[None]:
    def read(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        file = args[0] if args else None
        path = file.name if type(file) is io.BufferedReader and file.seekable() and not file.tell() else file
        if not isinstance(path, str | os.PathLike):
            return original(*args, **kwargs)
        identity = repr((name, os.path.abspath(path), stamp(path), args[1:], kwargs))
        key = int.from_bytes(hashlib.blake2b(identity.encode(errors="replace"), digest_size=8).digest(), signed=True)
        return lookup(key, lambda: original(*args, **kwargs))

    with contextlib.ExitStack() as undo:
        for module, name in ((Image, "open"), (sys.modules.get("cv2"), "imread")):
            if module:
                undo.enter_context(
                    mock.patch.object(module, name, functools.partial(read, getattr(module, name), name))
                )
        yield


@dataclass(eq=False)
class FileCache(DatasetCache):
    """The last record holds the key of each of the others."""

    dataset: Any
    records: Records

    def __post_init__(self) -> None:
        keys = self.records[len(self.records) - 1][0]
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def position(self, key: int) -> int | None:
        at = int(np.searchsorted(self._keys, key))
        return int(self._order[at]) if at < len(self._keys) and self._keys[at] == key else None

    def read(self, keys: Sequence[Any], runner: Runner | None = None) -> Any:
        def lookup(key: int, read: Callable[[], Any]) -> Any:
            position = self.position(key)
            return read() if position is None else from_bytes(self.records[position][0], {})

        with _readers_through(lookup):
            return read_as_written(self.dataset, keys)


def _decoded(dataset: Any, keys: Sequence[int]) -> dict[int, bytes]:
    """The images that these samples read. The random generators are left as they were."""
    images, states = {}, RandomStates([dataset])

    def keep(key: int, read: Callable[[], Any]) -> Any:
        image = read()
        is_still = getattr(image, "format", None) in _STILL_FORMATS and not getattr(image, "is_animated", False)
        if key not in images and (is_still or isinstance(image, np.ndarray)):
            with contextlib.suppress(OSError):  # a damaged file is left to the data set
                images[key] = to_bytes([], image)
                return from_bytes(np.frombuffer(images[key], np.uint8), {})
            return read()
        return image

    try:
        with _readers_through(keep):
            read_as_written(dataset, keys)
    finally:
        states.restore()
    return images


def _probe(dataset: Any, keys: Sequence[int]) -> dict[int, bytes]:
    """As `_decoded`, but nothing if the data set gives other samples from stored images, as after a `draft`."""
    states = RandomStates([dataset])

    def samples(lookup: Lookup) -> Any:
        states.restore()
        with _readers_through(lookup):
            return from_bytes(np.frombuffer(to_bytes([], read_as_written(dataset, keys)), np.uint8), {})

    try:
        images = _decoded(dataset, keys)
        stored = samples(
            lambda key, read: from_bytes(np.frombuffer(images[key], np.uint8), {}) if key in images else read()
        )
        return {} if difference(samples(lambda _, read: read()), stored) else images
    except Exception:
        return {}
    finally:
        states.restore()


def open_file_cache(loader: DataLoader[Any], mode: str, purpose: Any) -> FileCache | None:
    """None if the data set decodes no files, or cannot be shown to give the same from stored ones."""
    dataset, keys = loader.dataset, keys_in_use(loader)
    probes = spread(dataset, keys, _PROBES)
    (probed,) = apart(loader, functools.partial(_probe, dataset), [probes])
    if not probed:
        return None

    def fill() -> Iterator[Record]:
        stored: dict[int, None] = {}
        for images in apart(loader, functools.partial(_decoded, dataset), list(chunks(keys.tolist(), CHUNK))):
            yield from ((np.frombuffer(image, np.uint8), "") for key, image in images.items() if key not in stored)
            stored |= dict.fromkeys(images)
        yield np.array(list(stored), np.int64), ""

    def is_current(records: Records) -> bool:
        return None not in map(FileCache(dataset, records).position, probed)

    size = sum(map(len, probed.values())) * len(keys) // len(probes)
    name = cache_name(loader, State(dataset), [purpose, "files"])
    return FileCache(dataset, open_records(mode, name, [_VERSION, PIL.__version__, len(keys)], fill, size, is_current))
