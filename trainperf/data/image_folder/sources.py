"""The sets of images that an ImageLoader reads: files, a cache of files, or an array."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from trainperf._utils import machine
from trainperf._utils.optional import PIL, Image, np
from trainperf.data.cache.log import Records, current_version, is_settled, open_log
from trainperf.data.image_folder.augmentation import CropAugmentation
from trainperf.data.image_folder.decode import ImageKind, decode
from trainperf.data.image_folder.index import ImageIndex
from trainperf.data.prefetch import prefetch
from trainperf.data.transforms.jpeg import ImageSource, downscale_up_to
from trainperf.data.transforms.operations import Box, Size
from trainperf.data.transforms.torch_backend import TransformJob, run_job

# A training crop is decoded at no less than this many times the output size, so that it stays as sharp.
_OVERSAMPLING = 1.5
_SIZE = struct.Struct("<II")  # a record is the height and width, and then the RGB pixels
_FINAL_CROP = 0  # in place of a downscale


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

    records: Records
    transform: CropAugmentation
    training: bool

    def crop(self, i: int, box: Sequence[int], size: int | None) -> np.ndarray:
        downscales = self._downscales(i)
        if not self.training:
            return self._pixels(i, _FINAL_CROP, downscales)
        is_small_enough = size and downscales[-1] <= _max_downscale(box, size)
        return _crop(self._pixels(i, downscales[-1 if is_small_enough else 0], downscales), box, self.sizes[i])

    def fill(self, first: int) -> None:
        """Store every image now, beginning with this one."""

        def store(i: int) -> None:
            path, downscales = self.index.path(i), self._downscales(i)
            version = current_version(path), int(self.index.kinds[i])
            if not self.records.is_full and not self.records.has((path, downscales[0]), version):
                self._pixels(i, downscales[0], downscales)

        order = np.roll(np.arange(len(self.index)), -first).tolist()
        for _ in prefetch(store, order, 4 * machine.cores(), machine.cores()):  # decoders release the GIL
            pass

    def _downscales(self, i: int) -> list[int]:
        if not self.training:
            return [_FINAL_CROP]
        least = downscale_up_to(self.transform.smallest_crop(*self.sizes[i].tolist()) / self.transform.size)
        return sorted({least, min(8, 2 * least)})

    def _pixels(self, i: int, wanted: int, downscales: list[int]) -> np.ndarray:
        """The file is looked up at each read. If it is new, all its sizes are stored, so one epoch fills the cache."""
        path = self.index.path(i)
        file_version = current_version(path)
        version = file_version, int(self.index.kinds[i])
        if (record := self.records.view((path, wanted), version)) is not None:
            return record[_SIZE.size :].reshape(*_SIZE.unpack_from(record.data), 3)
        if self.records.is_full or file_version is None or not is_settled(file_version):
            return self._decode(i, wanted)
        decoded = {downscale: self._decode(i, downscale) for downscale in downscales}
        for downscale, pixels in decoded.items() if current_version(path) == file_version else ():
            self.records.put((path, downscale), version, _SIZE.pack(*pixels.shape[:2]), pixels.tobytes())
        return decoded[wanted]

    def _decode(self, i: int, downscale: int) -> np.ndarray:
        if downscale == _FINAL_CROP:
            size, (box,) = (self.transform.size,) * 2, self.transform.centre_boxes(self.sizes[i : i + 1]).tolist()
            image, parameters = _ImageFile(ImageFiles(self.index), i, False), ((tuple(box), size), False, None)
            job = TransformJob(self.transform.pipeline, [image], [parameters], size)
            return np.ascontiguousarray(run_job(job).images[0].permute(1, 2, 0).numpy())
        pixels = decode(self.index.path(i), self.index.kinds[i], downscale)
        rest = downscale // _downscale_of(pixels, self.sizes[i])  # only a JPEG can be decoded at a reduced size
        return np.array(Image.fromarray(pixels).reduce(rest)) if rest > 1 else pixels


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
    """Images are stored by their paths, so the cache serves whichever of them a seed sets aside for validation."""
    index, size = files.index, transform.size
    if training:
        downscales = np.array([downscale_up_to(transform.smallest_crop(*hw) / size) for hw in index.sizes.tolist()])
        pixels = 1.25 * (index.sizes.prod(1, dtype=np.int64) // downscales**2).sum()
    else:
        pixels = len(index) * size**2
    name = [index.root, training, size, transform.min_area if training else transform.val_crop]
    return CachedFiles(index, open_log(mode, name, PIL.__version__, int(3 * pixels)), transform, training)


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
