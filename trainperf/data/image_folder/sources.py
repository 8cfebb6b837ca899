"""Where images come from: files, a cache of them, or an array. Each hands out the pixels inside a box."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from trainperf.data.cache import Record, Records, open_cache
from trainperf.data.image_folder.decode import Kind, decode
from trainperf.data.image_folder.index import Index
from trainperf.data.transforms.crops import Transform
from trainperf.data.transforms.operations import Box, Size
from trainperf.data.transforms.pictures import Picture
from trainperf.data.transforms.render import Work, render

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

    def images_at(self, indices: np.ndarray, may_shrink: bool) -> list[Picture]:
        return [_Image(self, i, may_shrink) for i in indices.tolist()]

    def crop(self, i: int, box: Sequence[int], size: int | None) -> np.ndarray:
        """With `size`, the pixels may be fewer, while still enough for an output of that size."""
        shrink = _allowed(box, size) if size else 1
        pixels = decode(self.index.path(i), self.index.kinds[i], shrink, rows=box[0] + box[2])
        return _cut(pixels, box, self.sizes[i])


@dataclass(frozen=True)
class Cached(Files):
    """Finished crops for validation. For training whole images, so that crops stay random, each in two sizes."""

    records: Records
    finished: bool

    def crop(self, i: int, box: Sequence[int], size: int | None) -> np.ndarray:
        stored = i if self.index.positions is None else int(self.index.positions[i])
        if self.finished:
            return self.records[stored][0]
        small, _ = self.records[2 * stored + 1]
        if size and _factor(small, self.sizes[i]) <= _allowed(box, size):
            return _cut(small, box, self.sizes[i])
        return _cut(self.records[2 * stored][0], box, self.sizes[i])


class _Image(Picture):
    def __init__(self, files: Files, i: int, may_shrink: bool) -> None:
        self.files, self.i, self.may_shrink = files, i, may_shrink
        self.size = tuple(files.sizes[i].tolist())

    def region(self, box: Box, wanted: Size | None = None) -> np.ndarray:
        return self.files.crop(self.i, box, wanted[0] if wanted and self.may_shrink else None)

    def encoded(self) -> np.ndarray | None:
        # On the other kinds DALI would fail, or give other colours.
        if isinstance(self.files, Cached) or self.files.index.kinds[self.i] >= Kind.OTHER:
            return None
        return np.fromfile(self.files.index.path(self.i), np.uint8)


@dataclass(frozen=True)
class Arrays:
    images: np.ndarray  # count x height x width x 3, uint8
    labels: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.broadcast_to(self.images.shape[1:3], (len(self.labels), 2))

    def images_at(self, indices: np.ndarray, may_shrink: bool) -> list[np.ndarray]:
        return list(self.images[indices])


Source = Files | Arrays


def cached(files: Files, mode: str, transform: Transform, training: bool) -> Cached:
    """Of the whole folder, so that it serves whichever images a seed sets aside for validation."""
    index, size = files.index.whole or files.index, transform.size
    boxes = transform.centre_boxes(index.sizes)
    shrinks = np.array([_shrink(transform.smallest_crop(*hw) / size) for hw in index.sizes.tolist()])

    def whole(record: int) -> Record:
        i, halved = divmod(record, 2)
        shrink = min(8, int(shrinks[i]) << halved)
        pixels = decode(index.path(i), index.kinds[i], shrink)
        left = shrink // _factor(pixels, index.sizes[i])  # only JPEG shrinks while it is decoded
        return (np.asarray(Image.fromarray(pixels).reduce(left)) if left > 1 else pixels), ""

    def finished(record: int) -> Record:
        parameters = (tuple(boxes[record].tolist()), (size, size)), False, None
        work = Work(transform.pipeline, [_Image(Files(index), record, False)], [parameters], (size, size))
        return render(work).images[0].permute(1, 2, 0).numpy(), ""

    if training:
        count, load = 2 * len(index), whole
        pixels = 1.25 * (index.sizes.prod(1, dtype=np.int64) // shrinks**2).sum()
    else:
        count, load, pixels = len(index), finished, len(index) * size**2
    name = [index.root, training, size, transform.min_area if training else transform.val_crop]
    records = open_cache(mode, name, index.fingerprint, count, load, int(3 * pixels))
    return Cached(files.index, records, finished=not training)


def aligned(boxes: np.ndarray, size: int) -> np.ndarray:
    """Boxes on the grid of the smallest image they may be cut from, so that shrinking it does not move them."""
    grid = np.array([[_shrink(side / size)] for side in boxes[:, 2:].min(1).tolist()], np.int32)
    return boxes // grid * grid


def _factor(pixels: np.ndarray, full: np.ndarray) -> int:
    """The rows below a crop may not have been decoded, and then the width alone tells."""
    height, width = int(full[0]), int(full[1])
    factors = [k for k in (1, 2, 4, 8) if -(-width // k) == pixels.shape[1]] or [1]
    return next((k for k in factors if -(-height // k) == len(pixels)), factors[0])


def _allowed(box: Sequence[int], size: int) -> int:
    return _shrink(min(box[2:]) / (size * _OVERSAMPLING))


def _shrink(allowed: float) -> int:
    return next((factor for factor in (8, 4, 2) if factor <= allowed), 1)


def _cut(pixels: np.ndarray, box: Sequence[int], full: np.ndarray) -> np.ndarray:
    """The part of `pixels` inside a box that was drawn on the full-sized image."""
    factor = _factor(pixels, full)
    top, left, height, width = (edge // factor for edge in box)
    return pixels[top : top + max(1, height), left : left + max(1, width)]
