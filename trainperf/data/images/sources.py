"""Where images come from: files, a cache of them, or an array. Each hands out the pixels inside a box."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from trainperf.data.cache import Record, Records, open_cache
from trainperf.data.images.decode import decode
from trainperf.data.images.index import Index
from trainperf.data.transforms.crops import Transform, resize

# A training crop is decoded at no less than this many times the output size, so that it stays as sharp.
_OVERSAMPLING = 1.5


@dataclass(frozen=True)
class Files:
    index: Index

    @property
    def labels(self) -> np.ndarray:
        return self.index.labels

    @property
    def sizes(self) -> np.ndarray:
        return self.index.sizes

    def crop(self, i: int, box: list[int], size: int | None) -> np.ndarray:
        """With `size`, the pixels may be fewer, while still enough for an output of that size."""
        shrink = _allowed(box, size) if size else 1
        return _cut(decode(self.index.path(i), self.index.kinds[i], shrink), box, self.sizes[i])


@dataclass(frozen=True)
class Cached(Files):
    """Finished crops for validation. For training whole images, so that crops stay random, each in two sizes."""

    records: Records
    finished: bool

    def crop(self, i: int, box: list[int], size: int | None) -> np.ndarray:
        if self.finished:
            return self.records[i][0]
        small, _ = self.records[2 * i + 1]
        if size and _factor(small, self.sizes[i]) <= _allowed(box, size):
            return _cut(small, box, self.sizes[i])
        return _cut(self.records[2 * i][0], box, self.sizes[i])


@dataclass(frozen=True)
class Arrays:
    images: np.ndarray  # count x height x width x 3, uint8
    labels: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.broadcast_to(self.images.shape[1:3], (len(self.labels), 2))

    def crop(self, i: int | np.ndarray, box: list[int], size: int | None) -> np.ndarray:
        top, left, height, width = box
        return self.images[i, top : top + height, left : left + width]


Source = Files | Arrays


def cached(files: Files, mode: str, transform: Transform, training: bool) -> Cached:
    index, size = files.index, transform.size
    boxes = transform.centre_boxes(index.sizes)
    shrinks = np.array([_shrink(transform.smallest_crop(*hw) / size) for hw in index.sizes.tolist()])

    def whole(record: int) -> Record:
        i, halved = divmod(record, 2)
        shrink = min(8, int(shrinks[i]) << halved)
        pixels = decode(index.path(i), index.kinds[i], shrink)
        left = shrink // _factor(pixels, index.sizes[i])  # only JPEG shrinks while it is decoded
        return (np.asarray(Image.fromarray(pixels).reduce(left)) if left > 1 else pixels), ""

    def finished(record: int) -> Record:
        return resize(files.crop(record, boxes[record].tolist(), None)[None], size)[0].permute(1, 2, 0).numpy(), ""

    if training:
        count, load = 2 * len(index), whole
        pixels = 1.25 * (index.sizes.prod(1, dtype=np.int64) // shrinks**2).sum()
    else:
        count, load, pixels = len(index), finished, len(index) * size**2
    name = [index.root, training, size, transform.min_area if training else transform.val_crop]
    records = open_cache(mode, name, index.fingerprint, count, load, int(3 * pixels))
    return Cached(index, records, finished=not training)


def aligned(boxes: np.ndarray, size: int) -> np.ndarray:
    """Boxes on the grid of the smallest image they may be cut from, so that shrinking it does not move them."""
    grid = np.array([[_shrink(side / size)] for side in boxes[:, 2:].min(1).tolist()], np.int32)
    return boxes // grid * grid


def _factor(pixels: np.ndarray, full: np.ndarray) -> int:
    height, width = int(full[0]), int(full[1])
    return next((k for k in (1, 2, 4, 8) if (-(-height // k), -(-width // k)) == pixels.shape[:2]), 1)


def _allowed(box: list[int], size: int) -> int:
    return _shrink(min(box[2:]) / (size * _OVERSAMPLING))


def _shrink(allowed: float) -> int:
    return next((factor for factor in (8, 4, 2) if factor <= allowed), 1)


def _cut(pixels: np.ndarray, box: list[int], full: np.ndarray) -> np.ndarray:
    """The part of `pixels` inside a box that was drawn on the full-sized image."""
    factor = _factor(pixels, full)
    top, left, height, width = (edge // factor for edge in box)
    return pixels[top : top + max(1, height), left : left + max(1, width)]
