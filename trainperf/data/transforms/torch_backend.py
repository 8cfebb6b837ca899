"""Run a pipeline with torch: the uint8 part where the batch is loaded, and the float part on the training device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import get_worker_info

from trainperf._utils.optional import np
from trainperf._utils.torch_internals import shared_storage
from trainperf.data.transforms.jpeg import ImageSource, as_batch
from trainperf.data.transforms.operations import Crop, Pipeline, Resampling, Size
from trainperf.data.transforms.threads import parallel_for

# For images of up to this many pixels Python's overhead dominates, so they are stacked and run on one thread.
_SMALL_PIXELS = 96 * 96
_CPU = torch.device("cpu")
# Height x width, with or without channels after them; or an image that is not decoded yet.
ImageInput = np.ndarray | ImageSource


@dataclass
class TransformJob:
    """The images of a batch, each with the parameters that `pipeline` drew for it. `size` is that of the output."""

    pipeline: Pipeline
    sources: Sequence[ImageInput]
    parameters: Sequence[Sequence[Any]]
    size: Size

    def parameters_of(self, position: int) -> list[Any]:
        """Of one operation, for every image."""
        return [drawn[position] for drawn in self.parameters]


@dataclass
class RawBatch:
    """A batch before its `float_operations`. In uint8 it is a quarter of the size to send and to copy to the GPU."""

    images: torch.Tensor
    pipeline: Pipeline
    parameters: list[list[Any]]  # for each float operation

    @classmethod
    def of(cls, images: torch.Tensor, job: TransformJob) -> "RawBatch":
        first, count = len(job.pipeline.operations), len(job.pipeline.float_operations)
        return cls(images, job.pipeline, [job.parameters_of(first + i) for i in range(count)])

    def pin_memory(self) -> "RawBatch":
        """Called by DataLoader."""
        return replace(self, images=self.images.pin_memory())

    def finish(self, device: torch.device = _CPU, channels_last: bool = False) -> torch.Tensor:
        images = self.images.to(device, non_blocking=device.type == "cuda")
        dtype = torch.float32 if self.pipeline.float_operations else images.dtype
        batch = torch.empty(images.shape, dtype=dtype, device=device, memory_format=_layout(channels_last))

        def finish_part(part: slice) -> None:
            floats = batch[part].copy_(_to_layout(images[part], channels_last))
            for operation, parameters in zip(self.pipeline.float_operations, self.parameters, strict=True):
                operation.apply_in_place(floats, parameters[part])

        if batch.is_cpu and batch.shape[2] * batch.shape[3] > _SMALL_PIXELS:
            # An image stays in the core's cache from one pass to the next. torch's own threads would go on spinning
            # afterwards, on the cores that decode the next batch.
            parallel_for(finish_part, [slice(i, i + 1) for i in range(len(batch))], torch.get_num_threads())
        else:
            finish_part(slice(None))
        return batch


def run_job(job: TransformJob, channels_last: bool = False, shared: bool = False) -> RawBatch:
    """With `shared`, a worker writes straight into shared memory, as torch's own collate does, to save a copy."""
    sources: Any = job.sources
    shapes = {getattr(source, "shape", None) for source in sources}
    is_small = all(shape and shape[0] * shape[1] <= _SMALL_PIXELS for shape in shapes)
    if is_small and len(shapes) == 1:
        stacked = np.array(sources).reshape(len(sources), *sources[0].shape[:2], -1)
        return RawBatch.of(apply_from(0, torch.from_numpy(stacked).permute(0, 3, 1, 2), job), job)
    batches: list[torch.Tensor] = []  # the output, allocated once an image has shown its channels and dtype

    def run_one(i: int) -> None:
        image = _transform_image(job.pipeline, sources[i], job.parameters[i])
        if not batches:
            batches.append(_empty((len(sources), *image.shape[1:]), image.dtype, channels_last, shared))
        if image.shape[1:] != batches[0].shape[1:] or image.dtype != batches[0].dtype:
            raise ValueError("The images of a batch differ in their channels.")
        batches[0][i : i + 1] = _to_layout(image, channels_last)

    parallel_for(run_one, range(len(sources)), 1 if is_small else torch.get_num_threads())
    return RawBatch.of(batches[0], job)


def apply_from(first: int, images: torch.Tensor, job: TransformJob) -> torch.Tensor:
    """Apply the job's operations from position `first` on to a whole batch."""
    for position, operation in list(enumerate(job.pipeline.operations))[first:]:
        images = operation.apply(images, job.parameters_of(position))
    return images


def _transform_image(pipeline: Pipeline, source: ImageInput, parameters: Sequence[Any]) -> torch.Tensor:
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
        image = as_batch(source.read_region((0, 0, rows, source.size[1])))
    for operation, drawn in steps:
        image = operation.apply(image, [drawn])
    return image


def _layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def _to_layout(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """On a CPU, NumPy reorders bytes faster than torch, and much faster than torch does while it converts them."""
    if not images.is_cpu or images.is_contiguous(memory_format=_layout(channels_last)):
        return images
    reordered = torch.empty_like(images, memory_format=_layout(channels_last))
    # Channel by channel, or towards channels-last the innermost loop would be three long.
    for target, channel in zip(reordered.numpy().swapaxes(0, 1), images.numpy().swapaxes(0, 1), strict=True):
        np.copyto(target, channel)
    return reordered


def _empty(shape: tuple[int, ...], dtype: torch.dtype, channels_last: bool, shared: bool) -> torch.Tensor:
    like = torch.empty(shape, dtype=dtype, device="meta", memory_format=_layout(channels_last))
    storage = shared_storage if shared and get_worker_info() else torch.UntypedStorage
    return torch.empty(0, dtype=dtype).set_(storage(like.nbytes), 0, like.shape, like.stride())
