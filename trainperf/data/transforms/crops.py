"""The one definition of the transforms. Crops and flips are drawn here, and both loaders only carry them out."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

_RATIOS = (3 / 4, 4 / 3)
_TRIES = 10


@dataclass(frozen=True)
class Transform:
    """Training: a random crop of at least `min_area` of the image, and a flip. Validation: the central `val_crop`."""

    size: int
    min_area: float = 0.08
    flip: bool = True
    val_crop: float = 0.875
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
        side = np.maximum(1, np.rint(sizes.min(1) * self.val_crop))
        return _centred(sizes, np.stack([side, side], axis=1))

    def smallest_crop(self, height: int, width: int) -> float:
        return min(height, width, math.sqrt(self.min_area * height * width * _RATIOS[0]))

    def normalise(self, images: torch.Tensor, batch: torch.Tensor) -> None:
        """Write uint8 `images` into the float `batch`, which has the same layout."""
        batch.copy_(images)
        packed = not batch.is_contiguous()
        scale, shift = _factors(self.mean, self.std, self.size, packed, batch.device)
        # The factors span whole rows: broadcasting along the innermost dimension would not vectorise.
        flat = batch.permute(0, 2, 3, 1).flatten(2) if packed else batch
        torch.addcmul(shift, flat, scale, out=flat)


@functools.lru_cache(16)
def _factors(
    mean: tuple[float, ...], std: tuple[float, ...], row: int, packed: bool, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    scale, shift = 1 / (255 * torch.tensor(std)), -torch.tensor(mean) / torch.tensor(std)
    if packed:
        return scale.repeat(row).to(device), shift.repeat(row).to(device)
    return scale.view(3, 1, 1).repeat(1, 1, row).to(device), shift.view(3, 1, 1).repeat(1, 1, row).to(device)


def _centred(sizes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    return np.concatenate([(sizes - shapes) // 2, shapes], axis=1).astype(np.int32)


def resize(pixels: np.ndarray, size: int) -> torch.Tensor:
    """NHWC pixels as an NCHW view of size x size. torch has a vector kernel for just this: uint8, channels last."""
    batch = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    if batch.shape[2:] == (size, size):
        return batch
    return functional.interpolate(batch, (size, size), mode="bilinear", antialias=True)
