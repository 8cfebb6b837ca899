"""Run a dataset's torchvision pipelines for a whole batch at once, while its own `__getitem__` reads the samples.

A call to a pipeline only draws the random parameters, at the moment when torchvision would have, and returns a
placeholder. The pixels of all the placeholders are computed together when the batch is collated.

They are torchvision's to the bit, with one exception: a JPEG that is the only picture in its sample cannot be a mask,
so it may be decoded at a reduced size, resized by a faster kernel, or left to DALI.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import default_collate

from trainperf._utils.optional import Image, np, tv_tensors
from trainperf._utils.torch_internals import collate_with
from trainperf._utils.tree import tree_map
from trainperf.data.transforms.draws import Draws
from trainperf.data.transforms.intercept import Placeholder
from trainperf.data.transforms.jpeg import Jpeg
from trainperf.data.transforms.lazy_image import LazyImage, is_image_array, real_image, undecoded_jpeg
from trainperf.data.transforms.operations import Crop, Flip, Pad, Resampling, Size
from trainperf.data.transforms.parse import ImageType, ParsedSteps, parse_steps
from trainperf.data.transforms.torch_backend import ImageInput, TransformJob, run_job

_TENSOR_TYPES = {torch.uint8: ImageType.UINT8, torch.float32: ImageType.FLOAT32}
_NO_PICTURES = (str, int, float, type(None), np.generic)


@dataclass(frozen=True)
class FusionOptions:
    """What may be done to a JPEG that is the only picture in its sample."""

    approximates: bool = True
    downscale_jpegs: bool = True  # they are smooth enough to be decoded at a reduced size


class PendingImage(Placeholder):
    __slots__ = ("parameters", "parsed", "photo", "size", "source", "value")

    def __init__(self, parsed: ParsedSteps, source: ImageInput, photo: Any, parameters: list[Any], size: Size) -> None:
        self.parsed, self.source, self.photo, self.parameters, self.size = parsed, source, photo, parameters, size
        self.value: Any = None


class FusedBatch:
    """The fused transforms of one batch. Each batch parses them anew, so a change counts from the next batch."""

    def __init__(self, options: FusionOptions) -> None:
        self.options, self.draws = options, Draws()
        self.pending: list[PendingImage] = []
        self.fused_steps: dict[int, Any] = {}  # by id
        self.is_approximate = False

    def fuse(self, steps: Sequence[Any]) -> Callable[[Any, int], Any]:
        """A function that applies the steps, from a given one on, to an image. The last known steps are postponed."""

        @functools.cache
        def parse_to_end(first: int, image_type: ImageType, is_tv_image: bool) -> ParsedSteps | None:
            parsed = parse_steps(steps[first:], image_type, is_tv_image)
            if first + parsed.count < len(steps) or parsed.image_type not in _TENSOR_TYPES.values():
                return None
            self.fused_steps |= {id(step): step for step in steps[first:]}
            return parsed

        def transform(value: Any, first: int) -> Any:
            for position in range(first, len(steps)):
                image_type = _image_type(value)
                if parsed := image_type and parse_to_end(position, image_type, type(value) is tv_tensors.Image):
                    return self._postpone(parsed, value)
                value = steps[position](real_image(value))
            return real_image(value)

        return transform

    def allow_approximation(self, samples: Any, uses_dali: bool) -> None:
        """Call it once the samples are read, since only they show whether an image may be a mask."""
        if not self.options.approximates or not self.pending or self.pending[0].photo is None:
            return
        operations = self.pending[0].parsed.pipeline.operations
        gains = uses_dali or any(isinstance(operation, Resampling) for operation in operations)
        self.is_approximate = gains and type(samples) is list and all(map(_is_one_photo, samples))

    def collate(self, samples: list[Any], run: Callable[[TransformJob], Any], uses_dali: bool) -> Any:
        """As `default_collate`. A column of placeholders becomes what `run` returns for their job, or DALI's job."""

        def collate_images(column: list[Any]) -> Any:
            if all(type(item) is PendingImage for item in column) and len(groups := _group(column)) == 1:
                job = self._job(groups[0])
                return job if uses_dali and (self.is_approximate or _only_moves_pixels(job)) else run(job)
            self._compute([item for item in column if type(item) is PendingImage])
            return default_collate([item.value if type(item) is PendingImage else item for item in column])

        return collate_with(samples, {PendingImage: collate_images, torch.Tensor: collate_images})

    def materialize(self, samples: Any) -> Any:
        """The samples with real images in place of the placeholders, for a custom collate function."""
        self._compute(self.pending)
        return tree_map(samples, PendingImage, lambda image: image.value, enter_objects=False)

    def _postpone(self, parsed: ParsedSteps, image: Any) -> PendingImage:
        if type(image) is not LazyImage and (jpeg := undecoded_jpeg(image)) is not None:
            image = jpeg
        source: Any
        # Never the user's own memory, which may be overwritten before the batch is computed.
        if type(image) is LazyImage:
            source, photo = np.array(image.source) if image.is_shared else image.source, image.photo
        elif isinstance(image, torch.Tensor):
            source, photo = image.numpy().copy().transpose(1, 2, 0), None
        else:
            source, photo = np.array(image), None
        size = source.size if type(source) is Jpeg else source.shape[:2]
        pending = PendingImage(parsed, source, photo, *parsed.pipeline.make_params(size, self.draws))
        self.pending.append(pending)
        return pending

    def _job(self, group: list[PendingImage]) -> TransformJob:
        pipeline, sources = group[0].parsed.pipeline, [image.source for image in group]
        if self.is_approximate:
            pipeline = pipeline.approximate()
            if not self.options.downscale_jpegs:
                sources = [replace(one, may_downscale=False) if isinstance(one, Jpeg) else one for one in sources]
        return TransformJob(pipeline, sources, [image.parameters for image in group], group[0].size)

    def _compute(self, images: list[PendingImage]) -> None:
        for group in _group([image for image in images if image.value is None], by_channels=True):
            for image, tensor in zip(group, run_job(self._job(group)).finish(), strict=True):
                image.value = tv_tensors.Image(tensor) if image.parsed.is_tv_image else tensor


def _image_type(value: Any) -> ImageType | None:
    kind = type(value)
    if kind is LazyImage:
        return ImageType.PILLOW
    if issubclass(kind, Image.Image):
        return ImageType.PILLOW if value.mode in ("RGB", "L") else None
    if kind is torch.Tensor or kind is tv_tensors.Image:
        is_image = value.dim() == 3 and value.is_cpu and value.layout == torch.strided and not value.requires_grad
        return _TENSOR_TYPES.get(value.dtype) if is_image else None
    return ImageType.ARRAY if is_image_array(value) else None


def _is_one_photo(sample: Any) -> bool:
    """Whether all that may be a picture in the sample is a view of one JPEG."""
    photo, parts = None, [sample]
    for part in parts:
        kind = type(part)
        if kind in (tuple, list, dict):
            parts += part.values() if kind is dict else part
        elif kind is PendingImage:
            if part.photo is None or (photo is not None and part.photo != photo):
                return False
            photo = part.photo
        elif not issubclass(kind, _NO_PICTURES) and not (kind in (torch.Tensor, np.ndarray) and part.ndim < 2):
            return False
    return True


def _only_moves_pixels(job: TransformJob) -> bool:
    is_decoded = all(type(source) is np.ndarray for source in job.sources)
    return is_decoded and all(isinstance(operation, Crop | Pad | Flip) for operation in job.pipeline.operations)


def _group(images: list[PendingImage], by_channels: bool = False) -> list[list[PendingImage]]:
    """By pipeline and output size, so that each group is one job."""
    if not by_channels and len({(id(image.parsed), image.size) for image in images}) == 1:
        return [images]
    groups: dict[Any, list[PendingImage]] = {}
    number_by_id: dict[int, int] = {}  # hashing a pipeline is slow, so it is done once for each object
    numbers: dict[Any, int] = {}
    for image in images:
        if id(image.parsed) not in number_by_id:
            number_by_id[id(image.parsed)] = numbers.setdefault(image.parsed.pipeline, len(numbers))
        source = image.source
        kind = (source.shape[2:], source.dtype) if isinstance(source, np.ndarray) else ((3,), np.dtype(np.uint8))
        groups.setdefault((number_by_id[id(image.parsed)], image.size, kind), []).append(image)
    return list(groups.values())
