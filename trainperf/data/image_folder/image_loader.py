"""The loader that trainperf's image DataModules return."""

import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainperf._utils import machine, pauses
from trainperf._utils.optional import np
from trainperf.data.image_folder.backends import Batch, DaliBatches, TorchBatches
from trainperf.data.image_folder.plan import EpochPlan
from trainperf.data.image_folder.sources import CachedFiles, ImageFiles, open_cached
from trainperf.data.transforms.dali_backend import default_threads, require_dali
from trainperf.errors import Unsupported
from trainperf.records.rules import Split


@dataclass(eq=False)
class ImageLoader:
    """Yields normalised `(images, labels)` on `device`. Each pass is a new epoch, unless `set_epoch` names one.

    It has the attributes by which code inspects a DataLoader. It is not a subclass, because frameworks would then
    rebuild it to add their own distributed sampler.
    """

    plan: EpochPlan
    device: torch.device
    loader: str = "torch"
    workers: int | None = None
    prefetch: int | None = None
    cache: str = "none"
    channels_last: bool = False
    local_ranks: int = 1
    # If set, an error in loading goes to it, and the epoch continues with the options that it returns.
    on_failure: Callable[[Exception], dict[str, Any]] | None = field(default=None, repr=False)
    cache_fill_seconds: float = field(default=0.0, init=False)
    _batches: Iterable[Batch] | None = field(default=None, init=False, repr=False)
    _epoch: int = field(default=0, init=False)

    @property
    def batch_size(self) -> int:
        return self.plan.split.micro

    @property
    def num_workers(self) -> int:
        return self.workers or 0

    @property
    def prefetch_factor(self) -> int | None:
        return self.prefetch if self.workers else None

    @property
    def pin_memory(self) -> bool:
        return self.device.type == "cuda"

    @property
    def sampler(self) -> "ImageLoader":
        """Where Lightning looks for `set_epoch`."""
        return self

    @property
    def batch_sampler(self) -> "_BatchIndices":
        return _BatchIndices(self.plan)

    @property
    def decodes_files(self) -> bool:
        """False if the images are an array in memory."""
        return isinstance(self.plan.source, ImageFiles)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = self.plan.epoch = epoch

    def subset(self, indices: np.ndarray, batch_size: int | None = None) -> "ImageLoader":
        """A loader of only these images, optionally with another batch size for each rank."""
        ranks = self.plan.split.ranks
        split = Split(batch_size * ranks, batch_size, ranks) if batch_size else self.plan.split
        return replace(self, plan=replace(self.plan, source=self.plan.source.select(indices), split=split))

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, since Lightning calls iter() before it sets the epoch.
        batches = self.prepare()
        self.plan.epoch = self._epoch
        self._epoch += 1
        count = 0
        try:
            for batch in batches:
                yield batch
                count += 1
        except Exception as error:
            if self.on_failure is None:
                raise
            traceback.clear_frames(error.__traceback__)  # so that its workers end now
            del batches
            vars(self).update(self.on_failure(error), on_failure=None, _batches=None)
            yield from itertools.islice(self.prepare(), count, None)  # the plan gives the same batches again

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_batches": None, "on_failure": None}

    def prepare(self) -> Iterable[Batch]:
        """Open the cache, choose the defaults and build the pipeline, once."""
        if self._batches is not None:
            return self._batches
        plan = self.plan
        if len(plan.source.labels) < plan.split.ranks:
            raise Unsupported(f"{len(plan.source.labels)} images do not split over {plan.split.ranks} devices.")
        if self.loader == "dali":
            require_dali()
        if self.cache != "none" and type(plan.source) is ImageFiles:
            start = pauses.clock()
            self.plan = plan = replace(plan, source=open_cached(plan.source, self.cache, plan.transform, plan.training))
            self.cache_fill_seconds = pauses.clock() - start
        self.workers = self._default_workers() if self.workers is None else self.workers
        self.workers = max(1, self.workers) if self.loader == "dali" else self.workers
        self.prefetch = self.prefetch or 2
        backend = DaliBatches if self.loader == "dali" else TorchBatches
        # `prefetch` counts whole batches, however they are split.
        depth = self.prefetch * plan.split.accumulate
        self._batches = backend(plan, self.device, self.channels_last, self.workers, depth)
        return self._batches

    def fill_cache(self) -> None:
        """Now, and not during the first epoch. Each rank begins with another part."""
        self.prepare()
        if isinstance(source := self.plan.source, CachedFiles):
            start = pauses.clock()
            source.fill(len(source.labels) * self.plan.rank // self.plan.split.ranks)
            self.cache_fill_seconds += pauses.clock() - start

    def _default_workers(self) -> int:
        if self.loader == "dali":
            is_light = self.device.type == "cpu" and not self.decodes_files
            return 1 if is_light else default_threads(self.device, self.local_ranks)
        if self.device.type != "cpu":
            return min(12, max(1, machine.cores() // self.local_ranks - 1))
        return 0  # on a CPU, workers would compete with the model for its cores


@dataclass
class _BatchIndices:
    """The plan, seen as a distributed batch sampler."""

    plan: EpochPlan

    @property
    def num_replicas(self) -> int:
        return self.plan.split.ranks

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.indices.tolist() for batch in self.plan)
