"""The operations of an image pipeline. Each draws parameters for one sample, and is applied to a whole batch.

A batch is N x C x H x W, in any layout and on any device. `apply` never changes the batch that it is given.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import functional

from trainperf._utils.optional import Image, np, vision
from trainperf.data.transforms.draws import Draws, to_float32

Size = tuple[int, int]  # height and width
Box = tuple[int, int, int, int]  # top, left, height and width
Range = tuple[float, float]
_TRIES = 10


@dataclass(frozen=True)
class Operation:
    def make_params(self, size: Size, draws: Draws) -> tuple[Any, Size]:
        """Draw the parameters for one image of this size. Also returns its size after the operation."""
        return None, size

    def apply(self, images: torch.Tensor, parameters: Sequence[Any]) -> torch.Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Resampling(Operation):
    """Parameters: a box, and the size to which it is resized."""

    mode: str
    antialias: bool
    with_pillow: bool = field(default=False, kw_only=True)  # Pillow's own pixels. torch's kernel is faster.

    def apply(self, images: torch.Tensor, parameters: Sequence[tuple[Box, Size]]) -> torch.Tensor:
        if len(set(parameters)) == 1:
            return self.resize(_crop(images, parameters[0][0]), parameters[0][1])
        pairs = zip(images.split(1), parameters, strict=True)
        return torch.cat([self.resize(_crop(image, box), size) for image, (box, size) in pairs])

    def resize(self, images: torch.Tensor, size: Size) -> torch.Tensor:
        if images.shape[2:] == size:
            return images
        if self.with_pillow:
            return torch.cat([self._resize_with_pillow(image, size) for image in images])
        if images.is_cpu or images.is_floating_point():  # torch has a vector kernel for uint8, on a CPU only
            return functional.interpolate(images, size, mode=self.mode, antialias=self.antialias)
        return self.resize(images.float(), size).round_().clamp_(0, 255).to(images.dtype)

    def _resize_with_pillow(self, image: torch.Tensor, size: Size) -> torch.Tensor:
        mode, pixels = "RGB" if len(image) == 3 else "L", image.numpy().transpose(1, 2, 0).tobytes()
        whole = Image.frombytes(mode, (image.shape[2], image.shape[1]), pixels)
        resized = np.array(whole.resize((size[1], size[0]), Image.Resampling[self.mode.upper()]))
        return torch.from_numpy(np.atleast_3d(resized)).unsqueeze(0).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class Resize(Resampling):
    size: Size | int  # one number is the shorter side
    max_size: int | None = None

    def make_params(self, size: Size, draws: Draws) -> tuple[tuple[Box, Size], Size]:
        resized = self.size
        if isinstance(resized, int):
            short, long = resized, int(resized * max(size) / min(size))
            if self.max_size and long > self.max_size:
                short, long = int(self.max_size * short / long), self.max_size
            resized = (long, short) if size[1] <= size[0] else (short, long)
        return ((0, 0, *size), resized), resized


@dataclass(frozen=True)
class RandomResizedCrop(Resampling):
    size: Size
    area: Range
    ratio: Range

    def make_params(self, size: Size, draws: Draws) -> tuple[tuple[Box, Size], Size]:
        return (self._box(*size, draws), self.size), self.size

    def _box(self, height: int, width: int, draws: Draws) -> Box:
        for _ in range(_TRIES):
            columns, rows = _random_rectangle(height * width, self.area, self.ratio, draws)
            if 0 < columns <= width and 0 < rows <= height:
                return *draws.randint_pair(height - rows + 1, width - columns + 1), rows, columns
        rows, columns = height, width
        if width / height < min(self.ratio):
            rows = round(width / min(self.ratio))
        elif width / height > max(self.ratio):
            columns = round(height * max(self.ratio))
        return (height - rows) // 2, (width - columns) // 2, rows, columns


@dataclass(frozen=True)
class Crop(Operation):
    """Parameters: the top and left of the crop. Pixels outside the image get the value `fill`."""

    size: Size
    fill: float

    def apply(self, images: torch.Tensor, parameters: Sequence[Size]) -> torch.Tensor:
        (height, width), (tops, lefts) = self.size, zip(*parameters, strict=True)
        beyond = max(0, -min(tops), -min(lefts), max(tops) + height - images.shape[2])
        beyond = max(beyond, max(lefts) + width - images.shape[3])
        if beyond:
            images = _padded(images, (beyond,) * 4, self.fill)
        if len(images) == 1 or not images.is_cpu:
            corners = zip(images.split(1), tops, lefts, strict=True)
            crops = [_crop(image, (top + beyond, left + beyond, height, width)) for image, top, left in corners]
            return torch.cat(crops) if len(crops) > 1 else crops[0]
        # NumPy copies whole rows of each window, where torch would index every value.
        windows = images.unfold(2, height, 1).unfold(3, width, 1).numpy()
        return torch.from_numpy(windows[np.arange(len(images)), :, np.add(tops, beyond), np.add(lefts, beyond)])


@dataclass(frozen=True)
class CenterCrop(Crop):
    def make_params(self, size: Size, draws: Draws) -> tuple[Size, Size]:
        spare = size[0] - self.size[0], size[1] - self.size[1]
        top, left = (round(room / 2) if room >= 0 else -(-room // 2) for room in spare)
        return (top, left), self.size


@dataclass(frozen=True)
class RandomCrop(Crop):
    pad_if_needed: bool
    # If the crop can move along only one axis, torchvision v1 still draws a number for the other.
    draws_both: bool

    def make_params(self, size: Size, draws: Draws) -> tuple[Size, Size]:
        down, across = size[0] - self.size[0], size[1] - self.size[1]
        if down > 0 and across > 0:
            return draws.randint_pair(down + 1, across + 1), self.size
        if min(down, across) < 0 and not self.pad_if_needed:
            raise ValueError(f"A crop of {self.size} does not fit in an image of {size}.")
        both = self.draws_both and (down or across)
        top, left = (draws.randint(abs(room) + 1) + min(0, room) if room or both else 0 for room in (down, across))
        return (top, left), self.size


@dataclass(frozen=True)
class Pad(Operation):
    sides: tuple[int, int, int, int]  # left, top, right and bottom
    fill: float
    mode: str

    def make_params(self, size: Size, draws: Draws) -> tuple[None, Size]:
        left, top, right, bottom = self.sides
        return None, (size[0] + top + bottom, size[1] + left + right)

    def apply(self, images: torch.Tensor, parameters: Sequence[None]) -> torch.Tensor:
        if self.mode == "constant":
            return _padded(images, self.sides, self.fill)
        return vision.pad(images, list(self.sides), padding_mode=self.mode)


@dataclass(frozen=True)
class Flip(Operation):
    vertical: bool
    probability: float

    def make_params(self, size: Size, draws: Draws) -> tuple[bool, Size]:
        return draws.rand() < self.probability, size

    def apply(self, images: torch.Tensor, parameters: Sequence[bool]) -> torch.Tensor:
        if not any(parameters):
            return images
        return where(parameters, images.flip(2 if self.vertical else 3), images)


@dataclass(frozen=True)
class RandomErasing(Operation):
    probability: float
    area: Range
    ratio: Range
    value: tuple[float, ...]

    def make_params(self, size: Size, draws: Draws) -> tuple[Box | None, Size]:
        height, width = size
        for _ in range(_TRIES if draws.rand() < self.probability else 0):
            rows, columns = _random_rectangle(height * width, self.area, self.ratio, draws)
            if rows < height and columns < width:
                return (*draws.randint_pair(height - rows + 1, width - columns + 1), rows, columns), size
        return None, size

    def apply(self, images: torch.Tensor, parameters: Sequence[Box | None]) -> torch.Tensor:
        images = images.clone()
        self.apply_in_place(images, parameters)
        return images

    def apply_in_place(self, images: torch.Tensor, parameters: Sequence[Box | None]) -> None:
        value = _channel_values(self.value, images.device)
        for image, box in zip(images, parameters, strict=True):
            if box:
                _crop(image, box).copy_(value)


@dataclass(frozen=True)
class Normalize(Operation):
    """Each channel times its `scale`, plus its `shift`. This also covers the conversion from 0-255 to 0-1."""

    scale: tuple[float, ...]
    shift: tuple[float, ...]

    @classmethod
    def from_stats(cls, mean: tuple[float, ...], std: tuple[float, ...]) -> "Normalize":
        means, deviations = np.broadcast_arrays(np.array(mean, float), np.array(std, float))
        return cls(tuple((1 / deviations).tolist()), tuple((-means / deviations).tolist()))

    def then(self, later: "Normalize") -> "Normalize":
        scale, shift = np.multiply(self.scale, later.scale), np.multiply(self.shift, later.scale) + later.shift
        return Normalize(tuple(scale.tolist()), tuple(shift.tolist()))

    def apply_in_place(self, images: torch.Tensor, parameters: Sequence[None]) -> None:
        flat, scale, shift = _by_rows(images, self.scale, self.shift)
        torch.addcmul(shift, flat, scale, out=flat)


TO_UNIT_RANGE = Normalize((1 / 255,), (0.0,))


@dataclass(frozen=True)
class Elementwise(Operation):
    """One pass of torchvision's own, which rounds as it does. `(mask * 255).long()` depends on the last bit."""

    method: str  # "sub_", "mul_" or "div_"
    values: tuple[float, ...]  # one, or one for each channel

    def apply_in_place(self, images: torch.Tensor, parameters: Sequence[None]) -> None:
        flat, values = _by_rows(images, self.values)
        getattr(flat, self.method)(values)


@dataclass(frozen=True)
class Pipeline:
    """`operations` keep the dtype, which is usually uint8. `float_operations` follow, on the training device."""

    operations: tuple[Operation, ...]
    float_operations: tuple[Normalize | Elementwise | RandomErasing, ...] = ()

    def make_params(self, size: Size, draws: Draws) -> tuple[list[Any], Size]:
        """One sample's parameters for every operation in order, and its final size."""
        parameters = [None] * (len(self.operations) + len(self.float_operations))
        for position, make_params in self._makers:
            parameters[position], size = make_params(size, draws)
        return parameters, size

    @functools.cached_property
    def _makers(self) -> list[tuple[int, Any]]:
        """Most operations on floats have no parameters, and this runs for every sample."""
        numbered = enumerate(self.operations + self.float_operations)
        return [(i, one.make_params) for i, one in numbered if type(one).make_params is not Operation.make_params]

    def approximate(self) -> "Pipeline":
        """The same, with the faster resize that a photograph allows."""
        faster = (replace(one, with_pillow=False) if isinstance(one, Resampling) else one for one in self.operations)
        return replace(self, operations=tuple(faster))


def _crop(images: torch.Tensor, box: Box) -> torch.Tensor:
    top, left, height, width = box
    return images[..., top : top + height, left : left + width]


def _padded(images: torch.Tensor, sides: tuple[int, ...], fill: float) -> torch.Tensor:
    left, top, right, bottom = sides
    if not images.is_cpu:
        return functional.pad(images, [left, right, top, bottom], value=fill)
    # On small images NumPy is faster than torch.
    count, channels, height, width = images.shape
    padded = np.full_like(images.numpy(), fill, shape=(count, channels, top + height + bottom, left + width + right))
    padded[:, :, top : top + height, left : left + width] = images.numpy()
    return torch.from_numpy(padded)


def where(chosen: Sequence[bool], changed: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
    """As `torch.where` over the samples. It writes into `changed`."""
    if others := [position for position, is_chosen in enumerate(chosen) if not is_chosen]:
        if images.is_cpu:
            changed.numpy()[others] = images.numpy()[others]
        else:
            changed[others] = images[others]
    return changed


def _random_rectangle(whole: int, area: Range, ratio: Range, draws: Draws) -> Size:
    """The sides of a random rectangle. The first divided by the second is the aspect ratio that was drawn."""
    pixels = whole * draws.uniform(*area)
    aspect = to_float32(math.exp(draws.uniform(*_logarithms(ratio))))
    return round(math.sqrt(pixels * aspect)), round(math.sqrt(pixels / aspect))


@functools.lru_cache(16)
def _logarithms(ratio: Range) -> list[float]:
    return torch.tensor(ratio, dtype=torch.float32).log().tolist()


@functools.lru_cache(16)
def _channel_values(values: tuple[float, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device).view(-1, 1, 1)


def _by_rows(images: torch.Tensor, *per_channel: tuple[float, ...]) -> list[torch.Tensor]:
    """A view of the images, and each set of values in a shape that broadcasts to it."""
    channels, width, is_nhwc = images.shape[1], images.shape[3], not images.is_contiguous()
    flat = images.permute(0, 2, 3, 1).view(len(images), -1, width * channels) if is_nhwc else images
    return [flat, *(_row_values(values, channels, width, is_nhwc, images.device) for values in per_channel)]


@functools.lru_cache(32)
def _row_values(
    values: tuple[float, ...], channels: int, width: int, is_nhwc: bool, device: torch.device
) -> torch.Tensor:
    """Per-channel values repeated along a row, because broadcasting along the innermost dimension is not vectorised."""
    row = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1).expand(channels, 1, width)
    return (row.permute(1, 2, 0).flatten() if is_nhwc else row).contiguous().to(device)
