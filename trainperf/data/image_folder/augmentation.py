"""The augmentation of trainperf's image DataModules. Crops are drawn for a whole batch, from their own generator."""

import functools
import math
from dataclasses import dataclass

from trainperf._utils.optional import np
from trainperf.data.transforms.operations import TO_UNIT_RANGE, Flip, Normalize, Pipeline, RandomResizedCrop

_RATIOS = (3 / 4, 4 / 3)
_TRIES = 10


@dataclass(frozen=True)
class CropAugmentation:
    """Training: a random crop of at least `min_area` of the image, and a flip. Validation: the central `val_crop`.

    With a `val_crop` of None, validation sees the whole image, stretched to a square.
    """

    size: int
    min_area: float = 0.08
    flip: bool = True
    val_crop: float | None = 0.875
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def random_boxes(self, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Top, left, height and width for each image, distributed as torchvision's RandomResizedCrop draws them."""
        if self.min_area >= 1:
            return _centred(sizes, sizes)
        area = sizes.prod(1, dtype=np.float64)[:, None] * rng.uniform(self.min_area, 1, (len(sizes), _TRIES))
        low, high = np.log(_RATIOS)
        ratio = np.exp(rng.uniform(low, high, area.shape))
        tries = np.rint(np.sqrt(np.stack([area / ratio, area * ratio], axis=2)))
        fits = ((tries >= 1) & (tries <= sizes[:, None])).all(2)
        fallback = np.minimum(sizes, np.rint(sizes[:, ::-1] * _RATIOS[1]))
        any_fits = fits.any(1, keepdims=True)
        shape = np.where(any_fits, tries[np.arange(len(sizes)), fits.argmax(1)], fallback).astype(np.int32)
        corner = np.where(any_fits, rng.integers(0, sizes - shape + 1), (sizes - shape) // 2)
        return np.concatenate([corner, shape], axis=1).astype(np.int32)

    def centre_boxes(self, sizes: np.ndarray) -> np.ndarray:
        if self.val_crop is None:
            return _centred(sizes, sizes)
        side = np.maximum(1, np.rint(sizes.min(1) * self.val_crop))
        return _centred(sizes, np.stack([side, side], axis=1))

    def smallest_crop(self, height: int, width: int) -> float:
        return min(height, width, math.sqrt(self.min_area * height * width * _RATIOS[0]))

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """Its parameters are a box with the output's size, and a flip."""
        crop = RandomResizedCrop("bilinear", True, (self.size, self.size), (self.min_area, 1), _RATIOS)
        flip = Flip(vertical=False, probability=0.5 if self.flip else 0)
        return Pipeline((crop, flip), (TO_UNIT_RANGE.then(Normalize.from_stats(tuple(self.mean), tuple(self.std))),))


def _centred(sizes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    return np.concatenate([(sizes - shapes) // 2, shapes], axis=1).astype(np.int32)
