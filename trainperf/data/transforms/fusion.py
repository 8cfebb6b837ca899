"""Run a dataset's torchvision pipelines for a whole batch at once, while its own `__getitem__` reads the samples.

A call to a pipeline only draws the random parameters, at the moment when torchvision would have, and returns a
placeholder. The pixels of all the placeholders are computed together when the batch is collated. Where the dataset
needs the result sooner, each image is computed in its call.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors
from torchvision.transforms.functional import to_pil_image

from trainperf._utils.torch_internals import collate_with
from trainperf._utils.tree import tree_map
from trainperf.data.transforms.draws import BulkDraws, Draws
from trainperf.data.transforms.intercept import Placeholder, PlaceholderUsed
from trainperf.data.transforms.jpeg import Jpeg
from trainperf.data.transforms.lazy_image import LazyImage, is_image_array, undecoded_jpeg
from trainperf.data.transforms.operations import Resampling, Size
from trainperf.data.transforms.parse import ImageType, ParsedSteps, parse_steps
from trainperf.data.transforms.torch_backend import ImageInput, TransformJob, run_job

_TENSOR_TYPES = {torch.uint8: ImageType.UINT8, torch.float32: ImageType.FLOAT32}


@dataclass(frozen=True)
class FusionOptions:
    """The shortcuts that a dataset allows."""

    placeholders: bool = True  # it returns a transform's result without looking at it
    bulk_draws: bool = True  # nothing else in it draws from torch's generator
    downscale_jpegs: bool = True  # its JPEGs are smooth enough to be decoded at a reduced size


class PendingImage(Placeholder):
    __slots__ = ("parameters", "parsed", "size", "source", "value")

    def __init__(
        self, uses: list[bool], parsed: ParsedSteps, source: ImageInput, parameters: list[Any], size: Size
    ) -> None:
        self.uses, self.parsed, self.source, self.parameters, self.size = uses, parsed, source, parameters, size
        self.value: Any = None


class FusedBatch:
    """The fused transforms of one batch. Each batch parses them anew, so a change counts from the next batch."""

    def __init__(self, options: FusionOptions) -> None:
        self.options = options
        self.draws = BulkDraws() if options.bulk_draws else Draws()
        self.pending: list[PendingImage] = []
        self.placeholder_uses: list[bool] = []
        self.fused_steps: dict[int, Any] = {}  # by id

    def fuse(self, steps: Sequence[Any], original: Callable[..., Any]) -> Callable[..., Any]:
        """The function to call instead of `original`, which applies these steps. Unknown steps run as written."""

        @functools.cache
        def parse_from(first: int, image_type: ImageType, is_tv_image: bool) -> tuple[ParsedSteps, Sequence[Any], bool]:
            """Also returns the steps that were parsed, and whether a placeholder may stand for their result."""
            parsed = parse_steps(steps[first:], image_type, is_tv_image)
            ends_in_tensor = first + parsed.count == len(steps) and parsed.image_type in _TENSOR_TYPES.values()
            return parsed, steps[first : first + parsed.count], ends_in_tensor and self.options.placeholders

        def transform(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:  # such as an image with its boxes
                return original(*args, **kwargs)
            value, position = args[0], 0
            if type(value) is PendingImage:
                value = _compute([value])[0]
            while position < len(steps):
                image_type = _image_type(value)
                found = image_type and parse_from(position, image_type, type(value) is tv_tensors.Image)
                if found and found[0].count:
                    value, position = self._apply(*found, value), position + found[0].count
                else:
                    value, position = steps[position](value), position + 1
            return value

        return transform

    def collate(self, samples: list[Any], run: Callable[[TransformJob], Any]) -> Any:
        """As `default_collate`. A column of placeholders becomes what `run` returns for their job."""

        def collate_images(column: list[Any]) -> Any:
            if all(type(item) is PendingImage for item in column) and len(groups := _group(column)) == 1:
                return run(_job(groups[0]))
            _compute([item for item in column if type(item) is PendingImage])
            return default_collate([item.value if type(item) is PendingImage else item for item in column])

        return collate_with(samples, {PendingImage: collate_images, torch.Tensor: collate_images})

    def materialize(self, samples: Any) -> Any:
        """The samples with real images in place of the placeholders, for a custom collate function."""
        unreplaced = {id(image) for image in self.pending if image.value is None}
        _compute(self.pending)

        def replace(image: PendingImage) -> Any:
            unreplaced.discard(id(image))
            return image.value

        # The user's own objects are not copied: one may have derived something from what it was given.
        samples = tree_map(samples, PendingImage, replace, enter_objects=False)
        if unreplaced:
            self.placeholder_uses.append(True)
            raise PlaceholderUsed
        return samples

    def _apply(self, parsed: ParsedSteps, steps: Sequence[Any], defers: bool, image: Any) -> Any:
        if not defers and not _is_faster_alone(parsed, image):
            for step in steps:
                image = step(image)
            return image
        source = _as_input(image)
        if type(source) is Jpeg:
            source = Jpeg(source.data, source.size, self.options.downscale_jpegs)
        size: Any = source.shape[:2] if type(source) is np.ndarray else source.size
        pending = PendingImage(self.placeholder_uses, parsed, source, *parsed.pipeline.make_params(size, self.draws))
        if id(steps[0]) not in self.fused_steps:
            self.fused_steps |= {id(step): step for step in steps}
        if defers:
            self.pending.append(pending)
            return pending
        (value,) = _compute([pending])
        if parsed.image_type is ImageType.PILLOW:
            value = to_pil_image(value)
            value.info = dict(getattr(image, "info", {}))
        return value


def _image_type(value: Any) -> ImageType | None:
    kind = type(value)
    if issubclass(kind, Image.Image):
        return ImageType.PILLOW if value.mode in ("RGB", "L") else None
    if kind is torch.Tensor or kind is tv_tensors.Image:
        is_image = value.dim() == 3 and value.is_cpu and value.layout == torch.strided and not value.requires_grad
        return _TENSOR_TYPES.get(value.dtype) if is_image else None
    return ImageType.ARRAY if is_image_array(value) else None


def _as_input(image: Any) -> ImageInput:
    """Never the user's own memory, which may be overwritten before the batch is computed."""
    if type(image) is LazyImage and image.source is not None:
        return image.source
    if isinstance(image, torch.Tensor):
        return image.numpy().copy().transpose(1, 2, 0)
    return undecoded_jpeg(image) or np.array(image)


def _is_faster_alone(parsed: ParsedSteps, image: Any) -> bool:
    """Without batching, fusion gains only by decoding less, or by converting and normalising in one pass."""
    operations = parsed.pipeline.operations
    if operations and isinstance(operations[0], Resampling) and isinstance(image, Image.Image):
        return True
    return bool(parsed.pipeline.float_operations) and _image_type(image) is not ImageType.FLOAT32


def _group(images: list[PendingImage]) -> list[list[PendingImage]]:
    """By pipeline and output size, so that each group is one job."""
    if len({(id(image.parsed), image.size) for image in images}) == 1:
        return [images]
    groups: dict[Any, list[PendingImage]] = {}
    number_by_id: dict[int, int] = {}  # hashing a pipeline is slow, so it is done once for each object
    numbers: dict[Any, int] = {}
    for image in images:
        if id(image.parsed) not in number_by_id:
            number_by_id[id(image.parsed)] = numbers.setdefault(image.parsed.pipeline, len(numbers))
        groups.setdefault((number_by_id[id(image.parsed)], image.size), []).append(image)
    return list(groups.values())


def _job(group: list[PendingImage]) -> TransformJob:
    sources, parameters = [image.source for image in group], [image.parameters for image in group]
    return TransformJob(group[0].parsed.pipeline, sources, parameters, group[0].size)


def _compute(images: list[PendingImage]) -> list[Any]:
    for group in _group([image for image in images if image.value is None]):
        for image, tensor in zip(group, run_job(_job(group)).finish(), strict=True):
            image.value = tv_tensors.Image(tensor) if image.parsed.is_tv_image else tensor
    return [image.value for image in images]
