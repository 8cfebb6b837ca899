"""Replace a DataLoader's iterator, below any `__iter__` that a subclass adds, to control and observe its batches."""

import copy
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainperf._utils import torch_internals
from trainperf._utils.patch import override, undo_all
from trainperf._utils.rng import preserve_rng
from trainperf.data.batching import Share, Span
from trainperf.data.loader import rebuild
from trainperf.data.loader.changed_workers import ChangedWorkers
from trainperf.data.loader.context import CPU
from trainperf.data.loader.fetcher import Fetcher, collate_if_needed
from trainperf.data.loader.samplers import ShardedBatchSampler
from trainperf.data.loader.transfer import DeviceTransfer, PinningCollate
from trainperf.data.prefetch import prefetch_to_device

# Given a batch's size and whether it is a worker's first, the spans to collate as batches of their own.
SpansToCollate = Callable[[int, bool], list[Span]]
_KEYS_AHEAD = 128  # in batches: more than workers prefetch


class BatchInfo(NamedTuple):  # a tuple, so that DataLoader pins the memory of what it holds
    """A batch as it left the DataLoader. `parts` are its micro-batches, if a custom collate function made any."""

    batch: Any
    share: Share | None = None
    parts: Mapping[Span, Any] = {}


@dataclass(eq=False)
class LoaderInterceptor:
    loader: DataLoader[Any]
    original: DataLoader[Any]  # the user's loader, of which `loader` may be a copy
    fetcher: Fetcher | None
    transfer: DeviceTransfer
    workers: ChangedWorkers | None
    adds_pinning: bool = False
    spans: SpansToCollate | None = None  # if set, the samples of each batch are counted too
    seed_offset: int = 0  # added to the workers' seed, which is otherwise the same on each rank

    def install(self, undo: ExitStack) -> None:
        self._original_attributes = dict(vars(self.original))
        self.recent: deque[BatchInfo] = deque(maxlen=2)  # Lightning reads one batch ahead if a loader has no length
        undo.callback(torch_internals.replace_loader_iterator(self.loader, lambda: _Iterator(self)))

    def follow_original(self) -> None:
        """Give a copy what a hook has since assigned to the original, such as another `collate_fn`."""
        if self.original is not self.loader:
            before, now = self._original_attributes, dict(vars(self.original))
            vars(self.loader).update({name: value for name, value in now.items() if value is not before.get(name)})
            self._original_attributes = now

    def take(self, batch: Any) -> BatchInfo | None:
        """What is known of a batch that the loader has yielded. None if it did not come from our iterator."""
        while len(self.recent) > 1 and self.recent[0].batch is not batch:
            self.recent.popleft()
        return self.recent.popleft() if self.recent else None


class _Iterator(torch_internals.RestartableIterator):
    """Wraps the iterator that the DataLoader itself makes, or that of `ChangedWorkers`."""

    def __init__(self, interceptor: LoaderInterceptor) -> None:
        self._interceptor, self._loader = interceptor, interceptor.loader
        self._shares: deque[Share] = deque()  # of the batches that have been sampled and not yet yielded
        self._batches: Iterator[BatchInfo] | None = None
        self._sampler: _CountingBatchSampler | None = None
        self._inner: Any = self._start()

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._deliver()
        if self._sampler and self._interceptor.workers:
            self._sampler.keep_ranks_in_step()
        info = next(self._batches)
        if self._interceptor.fetcher:
            self._interceptor.fetcher.report()
        self._interceptor.recent.append(info)
        return info.batch

    def __getattr__(self, name: str) -> Any:
        """Loaders that save their position reach into their iterator."""
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._inner, name)

    def restart(self, loader: Any) -> "_Iterator":
        if self._interceptor.workers:
            return _Iterator(self._interceptor)
        self._batches = None  # the script's own persistent workers go on
        self._check_dataset()
        torch_internals.restart_workers(self._inner, loader)
        return self

    def _check_dataset(self) -> None:
        if self._interceptor.fetcher:
            self._interceptor.fetcher.start_epoch(self._loader)

    @property
    def _reads_ahead(self) -> bool:
        """Whether the script's own loader does. If not, hooks that run after `iter()` reach its first batch."""
        workers = self._interceptor.workers
        return (workers.own_count if workers else self._loader.num_workers) > 0

    def _start(self) -> Any:
        interceptor, loader, fetcher = self._interceptor, self._loader, self._interceptor.fetcher
        interceptor.follow_original()
        changes = fetcher.loader_changes(loader) if fetcher else {}
        if changes and self._reads_ahead:  # before the workers copy the dataset
            self._check_dataset()
        if interceptor.seed_offset:
            seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))  # as DataLoader draws
            changes["generator"] = torch.Generator().manual_seed(seed + interceptor.seed_offset)
        collate = changes.get("collate_fn", loader.collate_fn)
        if interceptor.spans and loader.batch_sampler is not None:
            collate = _CollateWithParts(collate, interceptor.spans)
            # A loader that saves its position asks its own batch sampler for it.
            if not isinstance(loader.dataset, IterableDataset) and not hasattr(loader.batch_sampler, "state_dict"):
                changes["batch_sampler"] = self._sampler = _CountingBatchSampler(loader.batch_sampler, self._shares)
        changes["collate_fn"] = PinningCollate(collate) if interceptor.adds_pinning else collate
        if interceptor.workers:
            return interceptor.workers.iterate(rebuild.copy_with(loader, **changes))
        restore = undo_all([override(loader, name, value) for name, value in changes.items()])
        try:
            return torch_internals.new_loader_iterator(loader)
        finally:
            restore()

    def _deliver(self) -> Iterator[BatchInfo]:
        """The result holds no reference to this object, so that workers end as soon as their epoch is dropped."""
        transfer, fetcher = self._interceptor.transfer, self._interceptor.fetcher
        batches = map(PinningCollate.unwrap, self._inner) if self._interceptor.adds_pinning else self._inner
        batches = map(functools.partial(_batch_info, self._shares), batches)
        if not self._reads_ahead:  # only now have the hooks of the epoch's start run
            self._check_dataset()

        def finish(info: BatchInfo) -> BatchInfo:
            return info._replace(batch=transfer(info.batch))

        # If the script reads each batch after the previous step, a batch that is taken early could be out of date.
        if self._reads_ahead and self._loader.num_workers and (transfer.dali or transfer.device.type == "cuda"):
            return prefetch_to_device(finish, batches, transfer.device, transfer.depth)
        return map(finish, batches) if fetcher or transfer.device != CPU else batches


@dataclass
class _CollateWithParts:
    """Collates the micro-batches too. Only a custom collate function can make smaller batches of graphs, say."""

    collate: Callable[[Any], Any]
    spans: SpansToCollate
    is_first_batch: bool = True

    def __call__(self, samples: Any) -> BatchInfo:
        if not isinstance(samples, list):  # the dataset has made the batch itself
            return BatchInfo(self.collate(samples))
        is_custom = self.collate not in (default_collate, collate_if_needed)
        spans = self.spans(len(samples), self.is_first_batch) if is_custom else []
        self.is_first_batch = False
        parts = self._parts(samples, spans) if spans else {}
        return BatchInfo(self.collate(samples), Share(len(samples), len(samples)) if samples else None, parts)

    def _parts(self, samples: list[Any], spans: list[Span]) -> dict[Span, Any]:
        parts = {}
        with preserve_rng(CPU) as rng:
            for start, stop in spans:
                rng.restore()
                try:
                    parts[start, stop] = self.collate([copy.copy(sample) for sample in samples[start:stop]])
                except Exception:  # it may insist on one batch size, and then the whole batch is sliced
                    return {}
        return parts


@dataclass
class _CountingBatchSampler:
    """Appends the `Share` of each batch that it yields to `shares`."""

    batch_sampler: Any
    shares: deque[Share]

    def __post_init__(self) -> None:
        self._source: Iterator[tuple[Any, Share]] = iter(())
        self._ahead: deque[tuple[Any, Share]] = deque()

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        self.shares.clear()
        self._ahead = deque()
        if isinstance(self.batch_sampler, ShardedBatchSampler):
            self._source = self.batch_sampler.with_shares()
        else:
            self._source = ((indices, Share(len(indices), len(indices))) for indices in self.batch_sampler)
        return self._counted(self._source, self._ahead)

    def keep_ranks_in_step(self) -> None:
        """Sharding broadcasts now and then, which must be at the same step on a rank that has given up its workers."""
        if isinstance(self.batch_sampler, ShardedBatchSampler):
            self._ahead += itertools.islice(self._source, max(0, _KEYS_AHEAD - len(self.shares) - len(self._ahead)))

    def _counted(self, source: Iterator[tuple[Any, Share]], ahead: deque[tuple[Any, Share]]) -> Iterator[Any]:
        while batch := ahead.popleft() if ahead else next(source, None):
            self.shares.append(batch[1])
            yield batch[0]


def _batch_info(shares: deque[Share], batch: Any) -> BatchInfo:
    if not isinstance(batch, BatchInfo):
        return BatchInfo(batch)
    share = shares.popleft() if shares else batch.share
    has_all_samples = share and batch.share and max(1, share.samples) == batch.share.samples
    return BatchInfo(batch.batch, share, batch.parts if has_all_samples else {})
