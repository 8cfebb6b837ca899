"""Batches of images, from either loader, with or without a cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from trainperf._utils import machine, pauses
from trainperf.data.image_folder.plan import Plan
from trainperf.data.image_folder.sources import Arrays, Files, cached
from trainperf.data.image_folder.with_dali import DaliBatches
from trainperf.data.image_folder.with_torch import Batch, TorchBatches
from trainperf.data.transforms.with_dali import default_threads, require_dali
from trainperf.errors import Unsupported


@dataclass(eq=False)
class ImageLoader:
    """Yields normalised `(images, labels)` on `device`. Each pass is a new epoch, unless `set_epoch` names one."""

    plan: Plan
    device: torch.device
    loader: str = "torch"
    workers: int | None = None
    prefetch: int | None = None
    cache: str = "none"
    channels_last: bool = False
    local_ranks: int = 1
    fill_seconds: float = field(default=0.0, init=False)
    _batches: Iterable[Batch] | None = field(default=None, init=False, repr=False)
    _epoch: int = field(default=0, init=False)

    @property
    def batch_size(self) -> int:
        return self.plan.split.micro

    @property
    def sampler(self) -> "ImageLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    batch_sampler = None  # Lightning reads it wherever there is a `sampler`

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning calls iter() before it sets the epoch.
        batches = self.prepare()
        self.plan.epoch = self._epoch
        self._epoch += 1
        yield from batches

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_batches": None}

    def prepare(self) -> Iterable[Batch]:
        """Fill the cache, choose what was left open and build the pipeline, once."""
        if self._batches is not None:
            return self._batches
        plan = self.plan
        if len(plan.source.labels) < plan.split.ranks:
            raise Unsupported(f"{len(plan.source.labels)} images do not split over {plan.split.ranks} devices.")
        if self.loader == "dali":
            require_dali()
        if self.cache != "none" and type(plan.source) is Files:
            start = pauses.clock()
            self.plan = plan = replace(plan, source=cached(plan.source, self.cache, plan.transform, plan.training))
            self.fill_seconds = pauses.clock() - start
        self.workers = self._default_workers() if self.workers is None else self.workers
        self.workers = max(1, self.workers) if self.loader == "dali" else self.workers
        self.prefetch = self.prefetch or 2
        kind = DaliBatches if self.loader == "dali" else TorchBatches
        # `prefetch` counts whole batches, however they are split.
        ahead = self.prefetch * plan.split.accumulate
        self._batches = kind(plan, self.device, self.channels_last, self.workers, ahead)
        return self._batches

    def _default_workers(self) -> int:
        if self.loader == "dali":
            is_light = self.device.type == "cpu" and isinstance(self.plan.source, Arrays)
            return 1 if is_light else default_threads(self.device, self.local_ranks)
        if self.device.type != "cpu":
            return min(12, max(1, machine.cores() // self.local_ranks - 1))
        # On a CPU, workers would fight the model for its cores. Taking turns on them is faster.
        return 0
