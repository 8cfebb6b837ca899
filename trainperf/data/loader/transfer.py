"""Finish each batch in the training process: run DALI, convert uint8 images to floats, and copy to the GPU."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from trainperf._utils.schedule import CheckSchedule
from trainperf._utils.tree import tree_map
from trainperf.data.compare import difference
from trainperf.data.loader.sample_guard import CHECK_FAILED, SAMPLES
from trainperf.data.transforms.dali_backend import DaliBackend, dali_inputs
from trainperf.data.transforms.torch_backend import RawBatch, TransformJob, run_job
from trainperf.errors import describe_error

_DALI_TOLERANCE = 2.0  # the mean error, in 255ths


@dataclass
class DaliGuard:
    """The sample guard compares torch's pixels with the dataset's, in a worker. This compares DALI's with torch's."""

    give_up: Callable[[dict[str, str]], None]
    schedule: CheckSchedule | None

    def run(self, dali: DaliBackend, job: TransformJob) -> RawBatch:
        """By torch, if DALI fails or differs."""
        try:
            images = dali.run(dali_inputs(job))
            if not (self.schedule and self.schedule.is_due()):
                return images
            first = replace(job, sources=job.sources[:SAMPLES], parameters=job.parameters[:SAMPLES])
            mismatch = difference(run_job(first).finish(), images.finish(dali.device)[:SAMPLES], _DALI_TOLERANCE)
            if not mismatch:
                return images
            reason = f"{CHECK_FAILED} found {mismatch}"
        except Exception as error:
            reason = describe_error(error)
        self.give_up({"transforms": reason})
        return run_job(job)


@dataclass(frozen=True)
class DeviceTransfer:
    device: torch.device  # the CPU, if moving the batch is left to the training loop
    channels_last: bool = False
    dali: DaliBackend | None = None
    depth: int = 1  # the batches that are finished ahead, where any are
    dali_guard: DaliGuard | None = None

    def __call__(self, batch: Any) -> Any:
        # Other objects are left alone: a loop would not move the tensors in them.
        batch = tree_map(batch, (TransformJob, RawBatch), self._finish_images, enter_objects=False)
        if self.device.type != "cuda":
            return batch
        movable = torch.Tensor, PackedSequence  # whose `batch_sizes` must stay on the CPU
        return tree_map(batch, movable, lambda value: value.to(self.device, non_blocking=True), enter_objects=False)

    def _finish_images(self, images: TransformJob | RawBatch) -> torch.Tensor:
        if isinstance(images, TransformJob):
            assert self.dali and self.dali_guard
            images = self.dali_guard.run(self.dali, images)
        return images.finish(self.device, self.channels_last)


@dataclass
class PinningCollate:
    """For `pin_memory=true`. torch's own pinning turns tuples into lists, and raises for what cannot be pinned."""

    collate: Callable[[Any], Any]

    def __call__(self, samples: Any) -> "_Pinnable":
        return _Pinnable(self.collate(samples))

    @staticmethod
    def unwrap(wrapped: "_Pinnable") -> Any:
        return wrapped.batch


@dataclass
class _Pinnable:
    batch: Any

    def pin_memory(self) -> "_Pinnable":
        """Called by DataLoader."""
        kinds = torch.Tensor, RawBatch, PackedSequence
        try:
            return _Pinnable(tree_map(self.batch, kinds, lambda value: value.pin_memory(), enter_objects=False))
        except Exception:  # a sparse tensor, or no pinned memory left
            return self
