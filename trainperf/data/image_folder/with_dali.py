"""Carry out a plan with DALI. Threads read the files ahead of it, and it runs ahead of the training."""

from collections.abc import Iterator

import torch

from trainperf.data.ahead import delivered, on_threads
from trainperf.data.image_folder.decode import decode
from trainperf.data.image_folder.plan import Plan, PlannedBatch
from trainperf.data.image_folder.sources import Files
from trainperf.data.image_folder.with_torch import Batch
from trainperf.data.transforms.with_dali import Dali, Fed, feed
from trainperf.errors import TrainperfError


class DaliBatches:
    def __init__(self, plan: Plan, device: torch.device, channels_last: bool, workers: int, prefetch: int) -> None:
        self.plan, self.device, self.channels_last, self.prefetch = plan, device, channels_last, prefetch
        self.dali = Dali(device, workers, upright=True)

    def __iter__(self) -> Iterator[Batch]:
        readers = max(self.prefetch, self.dali.threads)  # each reads one batch
        read = on_threads(self.plan, self._read, readers, readers)
        return delivered(read, self._finished, self.device, self.prefetch)

    def _read(self, job: PlannedBatch) -> tuple[PlannedBatch, Fed]:
        return job, feed(self.plan.work(job))

    def _finished(self, read: tuple[PlannedBatch, Fed]) -> Batch:
        job, fed = read
        try:
            images = self.dali.render(fed)
        except TrainperfError:
            if type(source := self.plan.source) is Files:  # DALI does not know the file's name
                for i in job.indices.tolist():
                    decode(source.index.path(i), source.index.kinds[i])
            raise
        return images.finish(self.device, self.channels_last), self.plan.labels(job).to(self.device)
