"""Replace a DataLoader's iterator, below any `__iter__` that a subclass adds, to control and observe its batches."""

import copy
import functools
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
from trainperf.data.loader.context import CPU
from trainperf.data.loader.fetcher import Fetcher, collate_if_needed
from trainperf.data.loader.persistent_workers import PersistentWorkers
from trainperf.data.loader.samplers import ShardedBatchSampler
from trainperf.data.loader.transfer import DeviceTransfer
from trainperf.data.prefetch import prefetch_to_device

# Given a batch's size and whether it is a worker's first, the spans to collate as batches of their own.
SpansToCollate = Callable[[int, bool], list[Span]]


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
    persistent_workers: PersistentWorkers | None
    spans: SpansToCollate | None = None  # if set, the samples of each batch are counted too
    # Start the workers only for the first batch. In a loader that had none, hooks that run after `iter()` took effect.
    starts_lazily: bool = False
    seed_offset: int = 0  # added to the workers' seed, which is otherwise the same on each rank

    def install(self, undo: ExitStack) -> None:
        self._original_attributes = dict(vars(self.original))
        self.recent: deque[BatchInfo] = deque(maxlen=2)  # Lightning reads one batch ahead if a loader has no length
        self.shares: deque[Share] = deque()  # those of the iterator that `persistent_workers` keeps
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
    """Wraps the iterator that the DataLoader itself makes."""

    def __init__(self, interceptor: LoaderInterceptor) -> None:
        self._interceptor, self._loader = interceptor, interceptor.loader
        self._shares: deque[Share] = deque()  # of the batches that have been sampled and not yet yielded
        self._batches: Iterator[BatchInfo] | None = None
        self._generator = None
        if interceptor.starts_lazily or interceptor.seed_offset:
            self._generator = torch.Generator().manual_seed(self._draw_worker_seed() + interceptor.seed_offset)
        self._inner: Any = None if interceptor.starts_lazily else self._start()

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._deliver()
        info = next(self._batches)
        self._interceptor.recent.append(info)
        return info.batch

    def __getattr__(self, name: str) -> Any:
        """Loaders that save their position reach into their iterator."""
        if name == "_inner" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._started(), name)

    def restart(self, loader: Any) -> "_Iterator":
        if self._interceptor.persistent_workers or self._inner is None:
            return _Iterator(self._interceptor)
        self._batches = None  # the script's own persistent workers go on
        self._check_dataset()
        torch_internals.restart_workers(self._inner, loader)
        return self

    def _draw_worker_seed(self) -> int:
        """As a new DataLoader iterator does, so that the later random numbers stay the same."""
        return int(torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator))

    def _check_dataset(self) -> None:
        if self._interceptor.fetcher:
            self._interceptor.fetcher.start_epoch(self._loader)

    def _started(self) -> Any:
        if self._inner is None:
            self._inner = self._start()
        return self._inner

    def _start(self) -> Any:
        interceptor, loader, workers = self._interceptor, self._loader, self._interceptor.persistent_workers
        interceptor.follow_original()
        if workers and (inner := workers.reuse(loader)) is not None:
            self._shares = interceptor.shares
            if self._generator is None:
                self._draw_worker_seed()
            self._check_dataset()
            torch_internals.restart_workers(inner, loader)
            return inner
        changes = interceptor.fetcher.loader_changes(loader) if interceptor.fetcher else {}
        if changes and loader.num_workers:  # before the workers copy the dataset
            self._check_dataset()
        if self._generator is not None:
            changes["generator"] = self._generator
        if interceptor.spans and loader.batch_sampler is not None:
            changes["collate_fn"] = _CollateWithParts(changes.get("collate_fn", loader.collate_fn), interceptor.spans)
            # A loader that saves its position asks its own batch sampler for it.
            if not isinstance(loader.dataset, IterableDataset) and not hasattr(loader.batch_sampler, "state_dict"):
                changes["batch_sampler"] = _CountingBatchSampler(loader.batch_sampler, self._shares)
        restore = undo_all([override(loader, name, value) for name, value in changes.items()])
        try:
            inner = torch_internals.new_loader_iterator(loader)
        finally:
            restore()
        if workers:
            workers.keep(inner)
            interceptor.shares = self._shares
        return inner

    def _deliver(self) -> Iterator[BatchInfo]:
        """The result holds no reference to this object, so that workers end as soon as their epoch is dropped."""
        transfer, has_workers = self._interceptor.transfer, self._loader.num_workers > 0
        batches = map(functools.partial(_batch_info, self._shares), self._started())
        if not has_workers:  # only now have the hooks of the epoch's start run
            self._check_dataset()

        def finish(info: BatchInfo) -> BatchInfo:
            return info._replace(batch=transfer(info.batch))

        # Without workers, prefetching would run the dataset's code before the step and not beside it.
        if transfer.dali or (transfer.device.type == "cuda" and has_workers):
            return prefetch_to_device(finish, batches, transfer.device, transfer.depth)
        return map(finish, batches) if self._interceptor.fetcher else batches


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

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        self.shares.clear()
        if isinstance(self.batch_sampler, ShardedBatchSampler):
            return self._counted(self.batch_sampler.with_shares())
        return self._counted((indices, Share(len(indices), len(indices))) for indices in self.batch_sampler)

    def _counted(self, batches: Iterator[tuple[Any, Share]]) -> Iterator[Any]:
        for indices, share in batches:
            self.shares.append(share)
            yield indices


def _batch_info(shares: deque[Share], batch: Any) -> BatchInfo:
    if not isinstance(batch, BatchInfo):
        return BatchInfo(batch)
    share = shares.popleft() if shares else batch.share
    has_all_samples = share and batch.share and max(1, share.samples) == batch.share.samples
    return BatchInfo(batch.batch, share, batch.parts if has_all_samples else {})
