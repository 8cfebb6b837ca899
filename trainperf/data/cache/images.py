"""Cache the images that a dataset decodes with Pillow or OpenCV. For a dataset whose samples cannot be cached.

All of its `__getitem__` still runs. An image's key covers its file's name, size and time, so none can be stale.
"""

import contextlib
import functools
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import PIL
from PIL import Image
from torch.utils.data import DataLoader

from trainperf._utils.fingerprint import digest, file_stamp
from trainperf._utils.patch import override
from trainperf._utils.rng import preserve_rng
from trainperf.data.cache.base import PROBE_SAMPLES, DatasetCache, Fuse, cache_name, read_in_chunks
from trainperf.data.cache.serialize import deserialize, serialize
from trainperf.data.cache.store import RecordFile, open_store
from trainperf.data.compare import difference
from trainperf.data.dataset_state import DatasetState
from trainperf.data.probing import probe_indices, read_samples, run_in_workers, sampled_indices

_VERSION = 2
_STILL_FORMATS = ("JPEG", "PNG", "BMP", "PPM")
# Given an image's key and a function that really opens it, the image that the dataset is to get.
Lookup = Callable[[int, Callable[[], Any]], Any]


class ImageCache(DatasetCache):
    """The last record holds the key of each of the others."""

    def __init__(self, dataset: Any, records: RecordFile) -> None:
        self.dataset, self.records = dataset, records
        self._order = np.argsort(records[-1])
        self._sorted_keys = records[-1][self._order]

    def read(self, keys: Sequence[Any], fuse: Fuse | None = None) -> Any:
        return _read_with(self._lookup, self.dataset, keys)

    def position(self, key: int) -> int | None:
        at = int(np.searchsorted(self._sorted_keys, key))
        return int(self._order[at]) if at < len(self._order) and self._sorted_keys[at] == key else None

    def _lookup(self, key: int, open_image: Callable[[], Any]) -> Any:
        position = self.position(key)
        return open_image() if position is None else deserialize(self.records[position])


def open_image_cache(loader: DataLoader[Any], mode: str, purpose: Any) -> ImageCache | None:
    """None if the dataset decodes no files, or if cached images may change its samples."""
    dataset, count, probes = loader.dataset, len(sampled_indices(loader)), probe_indices(loader, PROBE_SAMPLES)
    (probed,) = run_in_workers(loader, functools.partial(_probe, dataset), [probes])
    if not probed:
        return None

    def fill() -> Iterator[bytes | np.ndarray]:
        stored: dict[int, None] = {}
        for images in read_in_chunks(loader, functools.partial(_decode_images, dataset)):
            yield from (image for key, image in images.items() if key not in stored)
            stored |= dict.fromkeys(images)
        yield np.array(list(stored), np.int64)

    records = open_store(
        mode,
        name=cache_name(loader, DatasetState(dataset), [purpose, "files"]),
        content=[_VERSION, PIL.__version__, count],
        fill=fill,
        size=sum(map(len, probed.values())) * count // len(probes),
        is_current=lambda records: None not in map(ImageCache(dataset, records).position, probed),
    )
    return ImageCache(dataset, records)


def _read_with(lookup: Lookup, dataset: Any, keys: Sequence[Any]) -> Any:
    """Read the samples while `Image.open` and `cv2.imread` go through `lookup`."""

    def open_image(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        file = args[0] if args else None
        path = file.name if type(file) is io.BufferedReader and file.seekable() and not file.tell() else file
        if not isinstance(path, str | os.PathLike):
            return original(*args, **kwargs)
        identity = repr((name, os.path.abspath(path), file_stamp(path), args[1:], kwargs))
        key = int(digest(identity.encode(errors="replace")), 16) - 2**63  # as an int64
        return lookup(key, lambda: original(*args, **kwargs))

    with contextlib.ExitStack() as undo:
        for module, name in ((Image, "open"), (sys.modules.get("cv2"), "imread")):
            if module:
                undo.callback(override(module, name, functools.partial(open_image, getattr(module, name), name)))
        return read_samples(dataset, keys)


def _decode_images(dataset: Any, keys: Sequence[int]) -> dict[int, bytes]:
    """The images that these samples read, serialized and by key. The random generators are left as they were."""
    images = {}

    def store(key: int, open_image: Callable[[], Any]) -> Any:
        image = open_image()
        is_still = getattr(image, "format", None) in _STILL_FORMATS and not getattr(image, "is_animated", False)
        if key in images or not (is_still or isinstance(image, np.ndarray)):
            return image
        try:
            images[key] = serialize(image)
        except OSError:  # a damaged file is left to the dataset
            return open_image()
        return deserialize(images[key])

    with preserve_rng(holders=[dataset]):
        _read_with(store, dataset, keys)
    return images


def _probe(dataset: Any, keys: Sequence[int]) -> dict[int, bytes]:
    """As `_decode_images`, but empty if cached images change the samples, as they do after `Image.draft`."""

    def samples(images: dict[int, bytes]) -> Any:
        def lookup(key: int, open_image: Callable[[], Any]) -> Any:
            return deserialize(images[key]) if key in images else open_image()

        with preserve_rng(holders=[dataset]):
            return deserialize(serialize(_read_with(lookup, dataset, keys)))

    try:
        images = _decode_images(dataset, keys)
        return {} if difference(samples({}), samples(images)) else images
    except Exception:
        return {}
