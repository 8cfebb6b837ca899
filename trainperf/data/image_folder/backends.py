"""Turn an epoch's plan into batches on the device, with torch or with DALI."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset

from trainperf._utils.torch_internals import ignore_dead_workers
from trainperf.data.image_folder.decode import decode
from trainperf.data.image_folder.plan import EpochPlan, PlannedBatch
from trainperf.data.image_folder.sources import ImageFiles
from trainperf.data.prefetch import prefetch, prefetch_to_device
from trainperf.data.transforms.dali_backend import DaliBackend, DaliInputs, dali_inputs
from trainperf.data.transforms.torch_backend import RawBatch, run_job
from trainperf.errors import TrainperfError

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _PlannedBatches(Dataset[tuple[RawBatch, torch.Tensor]]):
    plan: EpochPlan
    channels_last: bool

    def __getitem__(self, batch: PlannedBatch) -> tuple[RawBatch, torch.Tensor]:
        return run_job(self.plan.job(batch), self.channels_last, shared=True), self.plan.labels(batch)


class TorchBatches:
    """Images stay in uint8 until they are on the device."""

    def __init__(self, plan: EpochPlan, device: torch.device, channels_last: bool, workers: int, depth: int) -> None:
        self.device, self.channels_last = device, channels_last
        self.loader = DataLoader(
            _PlannedBatches(plan, channels_last),
            sampler=plan,
            batch_size=None,
            num_workers=workers,
            prefetch_factor=depth if workers else None,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the model's random numbers
        )

    def __iter__(self) -> Iterator[Batch]:
        batches = iter(self.loader)
        if self.loader.num_workers:
            ignore_dead_workers(batches)
        if self.device.type == "cuda":
            return prefetch_to_device(self._finish, batches, self.device, depth=1)
        return map(self._finish, batches)

    def _finish(self, batch: tuple[RawBatch, torch.Tensor]) -> Batch:
        images, labels = batch
        return images.finish(self.device, self.channels_last), labels.to(self.device, non_blocking=labels.is_pinned())


class DaliBatches:
    """Threads read the files ahead of DALI, which runs ahead of the training."""

    def __init__(self, plan: EpochPlan, device: torch.device, channels_last: bool, workers: int, depth: int) -> None:
        self.plan, self.device, self.channels_last, self.depth = plan, device, channels_last, depth
        self.dali = DaliBackend(device, workers, exif_transpose=True)

    def __iter__(self) -> Iterator[Batch]:
        readers = max(self.depth, self.dali.threads)  # each reads one batch
        read = prefetch(self._read, self.plan, readers, readers)
        return prefetch_to_device(self._finish, read, self.device, self.depth)

    def _read(self, batch: PlannedBatch) -> tuple[PlannedBatch, DaliInputs, torch.Tensor]:
        # Masks are read here too, since DALI's decoder would turn a palette's indices into colours.
        return batch, dali_inputs(self.plan.job(batch)), self.plan.labels(batch)

    def _finish(self, read: tuple[PlannedBatch, DaliInputs, torch.Tensor]) -> Batch:
        batch, inputs, labels = read
        try:
            images = self.dali.run(inputs)
        except TrainperfError:
            if (
                type(source := self.plan.source) is ImageFiles
            ):  # our decoder's error names the file, and DALI's does not
                for i in batch.indices.tolist():
                    decode(source.index.path(i), source.index.kinds[i])
            raise
        return images.finish(self.device, self.channels_last), labels.to(self.device)
