"""Read a batch from the user's dataset or its cache, with the original transforms or with fused ones."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainperf._utils.crawl import Slot
from trainperf.data.cache.base import DatasetCache
from trainperf.data.probing import read_samples, unchanged
from trainperf.data.transforms.fusion import FusedBatch
from trainperf.data.transforms.intercept import TransformSlots, intercept_calls, is_torchvision_pipeline
from trainperf.data.transforms.lazy_image import lazy_decoding
from trainperf.data.transforms.parse import steps_of
from trainperf.data.transforms.torch_backend import run_job


class Collated(NamedTuple):
    """A batch that needs no collate function. Its images may still be a `TransformJob` or a `RawBatch`."""

    batch: Any


@dataclass(eq=False)
class BatchReader:
    dataset: Any
    collates: bool  # the loader uses `default_collate`, so the batch may be assembled here
    channels_last: bool = False
    uses_dali: bool = False  # the images are left to DALI, which runs in the training process
    cache: DatasetCache | None = None

    def __post_init__(self) -> None:
        self.transforms = TransformSlots(self.dataset)

    def pipelines(self) -> list[Slot]:
        """Where the dataset keeps its torchvision transforms."""
        return [slot for slot in self.transforms.slots if is_torchvision_pipeline(slot.get())]

    def steps(self) -> list[Any]:
        return [step for slot in self.pipelines() for step in steps_of(slot.get())]

    def read(self, keys: Sequence[Any], fused: FusedBatch | None = None) -> Any:
        if self.cache:
            return self.cache.read(keys, fused.fuse if fused else None)
        return read_samples(self.dataset, keys)

    def read_fused(self, keys: Sequence[Any], fused: FusedBatch) -> Any:
        """A `Collated` batch, or the samples if the loader's own collate function needs them."""
        calls = [(slot, fused.fuse(steps_of(slot.get()), slot.get())) for slot in self.pipelines()]
        with intercept_calls(calls), lazy_decoding():
            samples = self.read(keys, fused)
        if not self.collates or type(samples) is not list:
            return fused.materialize(samples)
        run = unchanged if self.uses_dali else functools.partial(run_job, channels_last=self.channels_last, shared=True)
        return Collated(fused.collate(samples, run))
