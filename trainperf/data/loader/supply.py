"""How one of the user's loaders gets its batches under the settings, from the data set to the training device."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from trainperf.data.ahead import delivered
from trainperf.data.loader.choosing import SAMPLES, choose_way, with_dali_checked
from trainperf.data.loader.fetching import Fetcher, Fetching, Way, collate_the_rest
from trainperf.data.loader.persistence import KeptWorkers
from trainperf.data.loader.run_in_workers import apart, keys_in_use, spread
from trainperf.data.shares import Share
from trainperf.data.spans import Span
from trainperf.data.structures import mapped
from trainperf.data.transforms.render import Unfinished, Work
from trainperf.data.transforms.with_dali import Dali, feed

CPU = torch.device("cpu")


@dataclass
class Arrival:
    """A batch as it left the DataLoader. `parts` are spans of it, each collated by itself."""

    batch: Any
    share: Share | None = None
    parts: dict[Span, Any] = field(default_factory=dict)


def check_way(loader: DataLoader[Any], fetcher: Fetcher, dali: Dali | None) -> Way:
    try:
        keys = spread(loader.dataset, keys_in_use(loader), SAMPLES)
    except (TypeError, NotImplementedError):
        return Way(reason="the data set has no length, so no samples can be chosen to check it on")
    (way,) = apart(loader, functools.partial(choose_way, fetcher), [keys])
    return with_dali_checked(way, dali) if dali else way


@dataclass(eq=False)
class Supply:
    """`device` is where batches are handed over: the CPU, if the project's own code sees them before they move."""

    fetcher: Fetcher | None = None
    device: torch.device = CPU
    dali: Dali | None = None
    workers: KeptWorkers | None = None
    depth: int = 1  # the batches that are made ready ahead, where any are

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """The loader's attributes while it starts an epoch."""
        fetcher = self.fetcher
        if fetcher is None or loader.dataset is not fetcher.dataset:
            return {}
        fetcher.collates = loader.collate_fn is default_collate
        self.begin_epoch(loader)
        return {"dataset": Fetching(fetcher)} | ({"collate_fn": collate_the_rest} if fetcher.collates else {})

    def begin_epoch(self, loader: DataLoader[Any]) -> None:
        """Before workers take their copies. Without any, `deliver` does this, after the hooks of the epoch's start."""
        if loader.num_workers:
            self._notice_changes(loader)

    def _notice_changes(self, loader: DataLoader[Any]) -> None:
        if (fetcher := self.fetcher) is None:
            return
        fetcher.look_for_transforms()
        if fetcher.cache and (change := fetcher.cache.change(thorough=True)):
            fetcher.tell(change)
        if not fetcher.is_checked():
            fetcher.adopt(check_way(loader, fetcher, self.dali))

    def deliver(self, loader: DataLoader[Any], arrivals: Iterator[Arrival]) -> Iterator[Arrival]:
        if not loader.num_workers:
            self._notice_changes(loader)
        # Without workers, to read ahead is to run the data set's code before the step, and not beside it.
        if self.dali or (self.device.type == "cuda" and loader.num_workers):
            return delivered(arrivals, self._finished, self.device, self.depth)
        return map(self._finished, arrivals) if self.fetcher else arrivals

    def _finished(self, arrival: Arrival) -> Arrival:
        batch, channels_last = arrival.batch, bool(self.fetcher and self.fetcher.channels_last)
        if dali := self.dali:
            batch = mapped(batch, Work, lambda work: dali.render(feed(work)))
        batch = mapped(batch, Unfinished, lambda images: images.finish(self.device, channels_last))
        if self.device.type == "cuda":
            batch = mapped(batch, torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=True))
        return replace(arrival, batch=batch)
