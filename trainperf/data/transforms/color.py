"""The operations that change the colours of what were Pillow images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trainperf._utils.optional import vision
from trainperf.data.transforms.draws import Draws
from trainperf.data.transforms.operations import Operation, Range, Size, where


@dataclass(frozen=True)
class Grayscale(Operation):
    channels: int | None  # None keeps the input's
    probability: float | None = None  # None always applies it, and draws no number

    def make_params(self, size: Size, draws: Draws) -> tuple[bool, Size]:
        return self.probability is None or draws.rand() < self.probability, size

    def apply(self, images: torch.Tensor, parameters: Sequence[bool]) -> torch.Tensor:
        if not any(parameters):
            return images
        grey = images
        if images.shape[1] > 1:
            red, green, blue = images.int().split(1, dim=1)
            grey = ((19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16).to(images.dtype)  # as Pillow rounds
        return where(parameters, grey.repeat(1, self.channels or images.shape[1], 1, 1), images)


@dataclass(frozen=True)
class ColorJitter(Operation):
    """Parameters: the adjustments in order, each as a position in `ranges` and a factor."""

    ranges: tuple[Range | None, ...]  # brightness, contrast, saturation and hue
    probability: float | None = None

    def make_params(self, size: Size, draws: Draws) -> tuple[list[tuple[int, float]], Size]:
        if self.probability is not None and draws.rand() >= self.probability:
            return [], size
        order = draws.randperm(len(self.ranges))
        factors = {kind: draws.uniform(*limits) for kind, limits in enumerate(self.ranges) if limits}
        return [(kind, factors[kind]) for kind in order if kind in factors], size

    def apply(self, images: torch.Tensor, parameters: Sequence[list[tuple[int, float]]]) -> torch.Tensor:
        return torch.stack([self._adjusted(*pair) for pair in zip(images, parameters, strict=True)])

    def _adjusted(self, image: Any, adjustments: list[tuple[int, float]]) -> torch.Tensor:
        adjust = vision.adjust_brightness, vision.adjust_contrast, vision.adjust_saturation, vision.adjust_hue
        as_pillow = image.is_cpu and adjustments  # only DALI gives images on a GPU
        image = vision.to_pil_image(image) if as_pillow else image
        for kind, factor in adjustments:
            image = adjust[kind](image, factor)
        return vision.pil_to_tensor(image) if as_pillow else image
