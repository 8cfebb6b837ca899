"""Carry out a plan with torch: uint8 until the batch is on its device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset

from trainperf.data.ahead import delivered
from trainperf.data.image_folder.plan import Plan, PlannedBatch
from trainperf.data.transforms.render import Unfinished, render

Batch = tuple[torch.Tensor, torch.Tensor]


@dataclass
class _Renderer(Dataset[tuple[Unfinished, torch.Tensor]]):
    plan: Plan
    channels_last: bool

    def __getitem__(self, job: PlannedBatch) -> tuple[Unfinished, torch.Tensor]:
        return render(self.plan.work(job), self.channels_last, to_send=True), self.plan.labels(job)


class TorchBatches:
    def __init__(self, plan: Plan, device: torch.device, channels_last: bool, workers: int, prefetch: int) -> None:
        self.device, self.channels_last = device, channels_last
        self.loader = DataLoader(
            _Renderer(plan, channels_last),
            sampler=plan,
            batch_size=None,
            num_workers=workers,
            prefetch_factor=prefetch if workers else None,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the model's random numbers
        )

    def __iter__(self) -> Iterator[Batch]:
        if self.device.type == "cuda":
            return delivered(self.loader, self._finished, self.device, depth=1)
        return map(self._finished, self.loader)

    def _finished(self, batch: tuple[Unfinished, torch.Tensor]) -> Batch:
        images, labels = batch
        return images.finish(self.device, self.channels_last), labels.to(self.device, non_blocking=labels.is_pinned())
