"""The sets of images that an ImageLoader reads: files, a cache of files, or an array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from trainperf._utils import machine
from trainperf.data.cache.store import RecordFile, open_store
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.image_folder.decode import ImageKind, decode
from trainperf.data.image_folder.index import ImageIndex
from trainperf.data.prefetch import prefetch
from trainperf.data.transforms.jpeg import ImageSource, downscale_up_to
from trainperf.data.transforms.operations import Box, Size
from trainperf.data.transforms.torch_backend import TransformJob, run_job

# A training crop is decoded at no less than this many times the output size, so that it stays as sharp.
_OVERSAMPLING = 1.5


@dataclass(frozen=True)
class ImageFiles:
    index: ImageIndex

    @property
    def labels(self) -> np.ndarray:
        return self.index.labels

    @property
    def sizes(self) -> np.ndarray:
        return self.index.sizes

    def select(self, indices: np.ndarray) -> "ImageFiles":
        return ImageFiles(self.index.select(indices))

    def images_at(self, indices: np.ndarray, may_downscale: bool) -> list[ImageSource]:
        return [_ImageFile(self, i, may_downscale) for i in indices.tolist()]

    def crop(self, i: int, box: Sequence[int], size: int | None) -> np.ndarray:
        """With `size`, the crop may be downscaled as far as an output of that size allows."""
        downscale = _max_downscale(box, size) if size else 1
        pixels = decode(self.index.path(i), self.index.kinds[i], downscale, rows=box[0] + box[2])
        return _crop(pixels, box, self.sizes[i])


@dataclass(frozen=True)
class CachedFiles(ImageFiles):
    """For validation it holds the final crops. For training, each whole image in two sizes, so crops stay random."""

    records: RecordFile
    holds_crops: bool

    def crop(self, i: int, box: Sequence[int], size: int | None) -> np.ndarray:
        stored = i if self.index.positions is None else int(self.index.positions[i])
        if self.holds_crops:
            return self.records[stored]
        small = self.records[2 * stored + 1]
        if size and _downscale_of(small, self.sizes[i]) <= _max_downscale(box, size):
            return _crop(small, box, self.sizes[i])
        return _crop(self.records[2 * stored], box, self.sizes[i])


class _ImageFile(ImageSource):
    def __init__(self, files: ImageFiles, i: int, may_downscale: bool) -> None:
        self.files, self.i, self.may_downscale = files, i, may_downscale
        self.size = tuple(files.sizes[i].tolist())

    def read_region(self, box: Box, output_size: Size | None = None) -> np.ndarray:
        return self.files.crop(self.i, box, output_size[0] if output_size and self.may_downscale else None)

    def encoded(self) -> np.ndarray | None:
        # On the other kinds DALI would fail, or give other colours.
        if isinstance(self.files, CachedFiles) or self.files.index.kinds[self.i] >= ImageKind.OTHER:
            return None
        return np.fromfile(self.files.index.path(self.i), np.uint8)


@dataclass(frozen=True)
class ImageArrays:
    images: np.ndarray  # count x height x width x 3, uint8
    labels: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.broadcast_to(self.images.shape[1:3], (len(self.labels), 2))

    def select(self, indices: np.ndarray) -> "ImageArrays":
        return ImageArrays(self.images[indices], self.labels[indices])

    def images_at(self, indices: np.ndarray, may_downscale: bool) -> list[np.ndarray]:
        return list(self.images[indices])


ImageSet = ImageFiles | ImageArrays


def open_cached(files: ImageFiles, mode: str, transform: CropAugmentation, training: bool) -> CachedFiles:
    """The cache covers the whole folder, so that it serves whichever images a seed sets aside for validation."""
    index, size = files.index.parent or files.index, transform.size
    boxes = transform.centre_boxes(index.sizes)
    downscales = np.array([downscale_up_to(transform.smallest_crop(*hw) / size) for hw in index.sizes.tolist()])

    def whole_image(record: int) -> np.ndarray:
        i, halved = divmod(record, 2)
        downscale = min(8, int(downscales[i]) << halved)
        pixels = decode(index.path(i), index.kinds[i], downscale)
        rest = downscale // _downscale_of(pixels, index.sizes[i])  # only a JPEG can be decoded at a reduced size
        return np.asarray(Image.fromarray(pixels).reduce(rest)) if rest > 1 else pixels

    def final_crop(record: int) -> np.ndarray:
        parameters = (tuple(boxes[record].tolist()), (size, size)), False, None
        job = TransformJob(
            transform.pipeline, [_ImageFile(ImageFiles(index), record, False)], [parameters], (size, size)
        )
        return run_job(job).images[0].permute(1, 2, 0).numpy()

    if training:
        count, load = 2 * len(index), whole_image
        pixels = 1.25 * (index.sizes.prod(1, dtype=np.int64) // downscales**2).sum()
    else:
        count, load, pixels = len(index), final_crop, len(index) * size**2

    def fill() -> Iterator[np.ndarray]:
        return prefetch(load, range(count), 4 * machine.cores(), machine.cores())  # decoders release the GIL

    name = [index.root, training, size, transform.min_area if training else transform.val_crop]
    records = open_store(mode, name, index.fingerprint, fill, int(3 * pixels))
    return CachedFiles(files.index, records, holds_crops=not training)


def align_boxes(boxes: np.ndarray, size: int) -> np.ndarray:
    """Round boxes to the pixel grid of the most downscaled image that they may be cut from, so that all sizes agree."""
    grid = np.array([[downscale_up_to(side / size)] for side in boxes[:, 2:].min(1).tolist()], np.int32)
    return boxes // grid * grid


def _downscale_of(pixels: np.ndarray, full: np.ndarray) -> int:
    """By how much the pixels were downscaled. If the rows below a crop were not decoded, only the width tells."""
    height, width = int(full[0]), int(full[1])
    factors = [k for k in (1, 2, 4, 8) if -(-width // k) == pixels.shape[1]] or [1]
    return next((k for k in factors if -(-height // k) == len(pixels)), factors[0])


def _max_downscale(box: Sequence[int], size: int) -> int:
    return downscale_up_to(min(box[2:]) / (size * _OVERSAMPLING))


def _crop(pixels: np.ndarray, box: Sequence[int], full: np.ndarray) -> np.ndarray:
    """The part of `pixels` inside a box that was drawn on the full-sized image."""
    factor = _downscale_of(pixels, full)
    top, left, height, width = (edge // factor for edge in box)
    return pixels[top : top + max(1, height), left : left + max(1, width)]
