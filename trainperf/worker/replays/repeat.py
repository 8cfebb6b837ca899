"""Reach a second epoch at once, for a setting that gains only on samples that it has seen."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from trainperf._utils.optional import np
from trainperf._utils.patch import wrap
from trainperf.core.monitor import Monitor
from trainperf.core.run import Run
from trainperf.data.compare import difference
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.rebuild import batch_size_of, copy_with
from trainperf.data.probing import why_not_indexed


def repeat_first_batches(monitor: Monitor) -> None:
    """Each loader reads the samples of its first batch again and again. Call it before the run begins."""

    @wrap(None, monitor, "watch")
    def watch(original: Any, run: Run) -> None:
        original(run)

        @wrap(run.undo, run.loaders, "prepare")
        def prepare(original: Any, loader: Any, stage: str = "train", add_sampler: Any = None) -> Any:
            return original(_repeating(loader), stage, add_sampler)


def repeats_itself(loader: Any) -> bool:
    """Whether the same samples give the same batch, which augmentation would not."""
    if (repeating := _repeating(loader)) is loader:  # there is no asking it for a sample twice
        return False
    first, *later = itertools.islice(repeating, 3)
    return not any(difference(first, batch) for batch in later)


def _repeating(loader: Any) -> Any:
    size = batch_size_of(loader)
    if isinstance(loader, ImageLoader):
        return loader.subset(np.arange(len(loader.plan.source.labels)) % loader.batch_size)
    if not isinstance(loader, DataLoader) or why_not_indexed(loader):
        return loader
    batches: Any = loader.batch_sampler
    if size:
        return copy_with(loader, batch_sampler=BatchSampler(_Cycle(batches.sampler, size), size, batches.drop_last))
    return copy_with(loader, batch_sampler=_Cycle(batches, 1))


@dataclass
class _Cycle:
    """As long as its source, and made of the first `count` items of that."""

    source: Any
    count: int
    items: list[Any] | None = None

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        self.items = self.items or list(itertools.islice(self.source, self.count))
        return itertools.islice(itertools.cycle(self.items), len(self))
