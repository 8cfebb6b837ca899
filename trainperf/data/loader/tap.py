"""Learn what each batch of a user's DataLoader holds, below any `__iter__` that a subclass adds."""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainperf._utils import torch_internals
from trainperf._utils.rng import global_random_state
from trainperf.data.loader.fetching import collate_the_rest
from trainperf.data.loader.samplers import RankShares
from trainperf.data.loader.supply import Arrival, Supply
from trainperf.data.shares import Share
from trainperf.data.spans import Span

# Given a batch's size and whether it is a worker's first, the spans of it to collate as batches of their own.
WantedSpans = Callable[[int, bool], list[Span]]


class _Collated(NamedTuple):
    batch: Any
    samples: int
    parts: dict[Span, Any]


@dataclass
class _Collate:
    """Only a custom collate function knows how to make a smaller batch of graphs or of packed sequences."""

    collate: Callable[[Any], Any]
    wanted: WantedSpans
    is_first: bool = True

    def __call__(self, samples: Any) -> _Collated:
        if not isinstance(samples, list):  # the data set has made the batch itself
            return _Collated(self.collate(samples), 0, {})
        spans = [] if self.collate in (default_collate, collate_the_rest) else self.wanted(len(samples), self.is_first)
        self.is_first, parts = False, {}
        restore_random = global_random_state(torch.device("cpu")) if spans else None
        for start, stop in spans:
            assert restore_random
            try:
                parts[start, stop] = self.collate([copy.copy(sample) for sample in samples[start:stop]])
            except Exception:  # it may insist on a size; the whole batch is then sliced
                parts = {}
                break
            finally:
                restore_random()
        return _Collated(self.collate(samples), len(samples), parts)


class Tap:
    """`arrivals` holds the latest batches.

    With `starts_late`, workers start when the first batch is asked for. `rank` sets this rank's workers apart from
    the others', which would draw the same seed. `supply` makes the batches, and brings them to the device.
    """

    def __init__(
        self,
        undo: ExitStack,
        loader: DataLoader[Any],
        original: DataLoader[Any],
        wanted: WantedSpans | None,
        starts_late: bool,
        rank: int,
        supply: Supply,
    ) -> None:
        self.supply = supply
        self.loader, self.wanted, self.starts_late, self.rank = loader, wanted, starts_late, rank
        self._original, self._followed = original, dict(vars(original))
        # Lightning reads one batch ahead where a loader has no length.
        self.arrivals: deque[Arrival] = deque(maxlen=2)
        undo.callback(torch_internals.replace_loader_iterator(loader, lambda: _Iterator(self)))

    def follow_original(self) -> None:
        """If `loader` is a copy, give it what a hook has set on the original since, such as another `collate_fn`."""
        if self._original is not self.loader:
            attributes = vars(self._original)
            vars(self.loader).update({k: v for k, v in attributes.items() if v is not self._followed.get(k)})
            self._followed = dict(attributes)

    def take(self, batch: Any) -> Arrival | None:
        """What is known of a batch that the loader gave. None if it did not come through here."""
        while len(self.arrivals) > 1 and self.arrivals[0].batch is not batch:
            self.arrivals.popleft()
        return self.arrivals.popleft() if self.arrivals else None


class _CountedBatches:
    def __init__(self, batches: Any, shares: deque[Share]) -> None:
        self.batches, self.shares = batches, shares

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        self.shares.clear()
        if isinstance(self.batches, RankShares):
            return self._noted(self.batches.with_shares())
        return self._noted((indices, Share(len(indices), len(indices))) for indices in self.batches)

    def _noted(self, batches: Iterator[tuple[Any, Share]]) -> Iterator[Any]:
        for indices, share in batches:
            self.shares.append(share)
            yield indices


class _Iterator(torch_internals.RestartableIterator):
    def __init__(self, tap: Tap) -> None:
        self.tap, loader = tap, tap.loader
        self.shares: deque[Share] = deque()
        self.changes: dict[str, Any] = {}
        self.stream: Iterator[Arrival] | None = None
        if tap.starts_late or tap.rank:
            # The workers' seed is drawn when DataLoader would draw it, so that later random numbers do not move.
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
            self.changes["generator"] = torch.Generator().manual_seed(seed + tap.rank)
        # Without workers, a hook that changes the data set as training starts is in time for the first batch.
        self.inner: Any = None if tap.starts_late else self._start()

    def _start(self) -> Any:
        self.tap.follow_original()
        loader, attributes, supply = self.tap.loader, vars(self.tap.loader), self.tap.supply
        if supply.workers and (kept := supply.workers.for_reuse(loader)):
            inner, self.shares = kept
            if "generator" not in self.changes:  # as for new workers, so that the order stays
                torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
            supply.begin_epoch(loader)
            torch_internals.restart_workers(inner, loader)
            return inner
        self.changes |= supply.changes(loader)
        if self.tap.wanted and loader.batch_sampler is not None:
            self.changes["collate_fn"] = _Collate(self.changes.get("collate_fn", loader.collate_fn), self.tap.wanted)
            # A loader that saves its place asks its own batch sampler for it.
            is_stateful = hasattr(loader.batch_sampler, "state_dict")
            if not isinstance(loader.dataset, IterableDataset) and not is_stateful:
                self.changes["batch_sampler"] = _CountedBatches(loader.batch_sampler, self.shares)
        before = {name: attributes[name] for name in self.changes}
        attributes.update(self.changes)
        try:
            inner = torch_internals.new_loader_iterator(loader)
        finally:
            attributes.update(before)
        if supply.workers:
            supply.workers.keep(inner, self.shares)
        return inner

    def restart(self, loader: Any) -> "_Iterator":
        if self.tap.supply.workers or self.inner is None:
            return _Iterator(self.tap)
        self.stream = None  # the project's own persistent workers
        self.tap.supply.begin_epoch(loader)
        torch_internals.restart_workers(self.inner, loader)
        return self

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return len(self.tap.loader)

    def __next__(self) -> Any:
        if self.inner is None:
            self.inner = self._start()
        if self.stream is None:
            # It holds no reference to this object, so that workers end as soon as their epoch is dropped.
            arrivals = map(functools.partial(_arrival, self.shares), self.inner)
            self.stream = self.tap.supply.deliver(self.tap.loader, arrivals)
        arrival = next(self.stream)
        self.tap.arrivals.append(arrival)
        return arrival.batch

    def __getattr__(self, name: str) -> Any:
        """Loaders that save their place reach into their iterator."""
        if name == "inner" or name.startswith("__"):
            raise AttributeError(name)
        if self.inner is None:
            self.inner = self._start()
        return getattr(self.inner, name)


def _arrival(shares: deque[Share], batch: Any) -> Arrival:
    if not isinstance(batch, _Collated):
        return Arrival(batch)
    counted = Share(batch.samples, batch.samples) if batch.samples else None
    share = shares.popleft() if shares else counted
    return Arrival(batch.batch, share, batch.parts if share and max(1, share.samples) == batch.samples else {})
