"""Carry out a pipeline with torch: in uint8 where the batch is loaded, and the floats on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from trainperf._utils.torch_internals import shared_storage
from trainperf.data.transforms.operations import Crop, Pipeline, Resampling, Size
from trainperf.data.transforms.pictures import Picture, as_batch
from trainperf.data.transforms.threads import for_each

# For images of up to this many pixels the cost is mostly Python's. They go by the batch, and on one thread.
_SMALL = 96 * 96
_CPU = torch.device("cpu")
# Height x width, with or without channels after them; or an image that is yet to be read.
Source = np.ndarray | Picture


@dataclass
class Work:
    """The images of a batch, each with the parameters that `pipeline` drew for it. They all come out in `size`."""

    pipeline: Pipeline
    sources: Sequence[Source]
    parameters: Sequence[Sequence[Any]]
    size: Size

    def parameters_of(self, position: int) -> list[Any]:
        """Of one operation, for every image."""
        return [drawn[position] for drawn in self.parameters]


@dataclass
class Unfinished:
    """A batch that lacks only its pipeline's `finishing`. As bytes it takes a quarter of the room on its way."""

    images: torch.Tensor
    pipeline: Pipeline
    parameters: list[list[Any]]  # for each finishing operation

    @classmethod
    def of(cls, images: torch.Tensor, work: Work) -> "Unfinished":
        first, count = len(work.pipeline.operations), len(work.pipeline.finishing)
        return cls(images, work.pipeline, [work.parameters_of(first + i) for i in range(count)])

    def pin_memory(self) -> "Unfinished":
        """Called by DataLoader."""
        return replace(self, images=self.images.pin_memory())

    def finish(self, device: torch.device = _CPU, channels_last: bool = False) -> torch.Tensor:
        images = self.images.to(device, non_blocking=device.type == "cuda")
        dtype = torch.float32 if self.pipeline.finishing else images.dtype
        batch = torch.empty(images.shape, dtype=dtype, device=device, memory_format=_layout(channels_last))

        def finish_part(part: slice) -> None:
            floats = batch[part].copy_(_laid_out(images[part], channels_last))
            for operation, parameters in zip(self.pipeline.finishing, self.parameters, strict=True):
                operation.apply_in_place(floats, parameters[part])

        if batch.is_cpu and batch.shape[2] * batch.shape[3] > _SMALL:
            # An image stays in the core's cache from one pass to the next. torch's own threads would go on spinning
            # afterwards, on the cores that decode the next batch.
            for_each(finish_part, [slice(i, i + 1) for i in range(len(batch))], torch.get_num_threads())
        else:
            finish_part(slice(None))
        return batch


def render(work: Work, channels_last: bool = False, to_send: bool = False) -> Unfinished:
    """With `to_send`, a worker writes straight into shared memory, as torch's own collate does, to save a copy."""
    sources: Any = work.sources
    shapes = {getattr(source, "shape", None) for source in sources}
    is_small = all(shape and shape[0] * shape[1] <= _SMALL for shape in shapes)
    if is_small and len(shapes) == 1:
        stacked = np.array(sources).reshape(len(sources), *sources[0].shape[:2], -1)
        return Unfinished.of(apply_from(0, torch.from_numpy(stacked).permute(0, 3, 1, 2), work), work)
    batches: list[torch.Tensor] = []  # the one batch, made when an image has shown its channels and type

    def render_one(i: int) -> None:
        image = _one(work.pipeline, sources[i], work.parameters[i])
        if not batches:
            batches.append(_empty((len(sources), *image.shape[1:]), image.dtype, channels_last, to_send))
        if image.shape[1:] != batches[0].shape[1:] or image.dtype != batches[0].dtype:
            raise ValueError("The images of a batch differ in their channels.")
        batches[0][i : i + 1] = _laid_out(image, channels_last)

    for_each(render_one, range(len(sources)), 1 if is_small else torch.get_num_threads())
    return Unfinished.of(batches[0], work)


def apply_from(first: int, images: torch.Tensor, work: Work) -> torch.Tensor:
    """The operations from position `first` on, by the batch."""
    for position, operation in list(enumerate(work.pipeline.operations))[first:]:
        images = operation.apply(images, work.parameters_of(position))
    return images


def _one(pipeline: Pipeline, source: Source, parameters: Sequence[Any]) -> torch.Tensor:
    steps = list(zip(pipeline.operations, parameters, strict=False))
    drawn: Any
    operation, drawn = steps[0] if steps else (None, None)
    if isinstance(source, np.ndarray):
        image = as_batch(source)
    elif isinstance(operation, Resampling):
        image, steps = source.resized(operation, *drawn), steps[1:]
    else:
        rows = source.size[0]
        if isinstance(operation, Crop):
            rows = max(1, min(rows, drawn[0] + operation.size[0]))
        image = as_batch(source.region((0, 0, rows, source.size[1])))
    for operation, drawn in steps:
        image = operation.apply(image, [drawn])
    return image


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _laid_out(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """On a CPU, NumPy reorders bytes faster than torch, and much faster than torch does while it converts them."""
    if not images.is_cpu or images.is_contiguous(memory_format=_layout(channels_last)):
        return images
    reordered = torch.empty_like(images, memory_format=_layout(channels_last))
    # Channel by channel, or towards channels-last the innermost loop would be three long.
    for target, channel in zip(reordered.numpy().swapaxes(0, 1), images.numpy().swapaxes(0, 1), strict=True):
        np.copyto(target, channel)
    return reordered


def _empty(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, to_send: bool) -> torch.Tensor:
    form = torch.empty(shape, dtype=dtype, device="meta", memory_format=_layout(channels_last))
    storage = shared_storage if to_send and get_worker_info() else torch.UntypedStorage
    return torch.empty(0, dtype=dtype).set_(storage(form.nbytes), 0, form.shape, form.stride())
