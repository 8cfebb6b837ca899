"""A few samples of each loader, read once and served to every short fit as short epochs.

The project's loader is changed in place, so that its class, its collate function and the hooks that hold it all work.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from trainperf._utils.optional import np
from trainperf._utils.rng import preserve_rng
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader import rebuild
from trainperf.worker.equivalence.plan import CheckPlan


@dataclass
class Recording:
    samples: list[Any]
    # Where a custom sampler makes the batches: the positions of each one's samples.
    batches: list[list[int]] | None = None
    # `samples` holds only keys, since the dataset makes whole batches from them.
    holds_keys: bool = False


@dataclass
class RecordedData:
    """The first fit to ask for a loader's samples records them."""

    recordings: dict[Any, Recording] = field(default_factory=dict)

    def shortened(self, undo: ExitStack, trainer: Any, loader: Any, name: Any, training: bool, plan: CheckPlan) -> Any:
        """`name` tells this loader from the project's others, in the same way in each fit."""
        epoch = _ShortEpoch(trainer, plan, training)
        if isinstance(loader, ImageLoader):
            return self._images(loader, name, epoch)
        if not isinstance(loader, DataLoader):
            if name not in self.recordings:
                self.recordings[name] = Recording(_copied(list(itertools.islice(loader, epoch.batches))))
            return _RecordedIterable(loader, self.recordings[name])
        if isinstance(loader.dataset, _Recorded):  # it was reloaded
            return loader
        if name not in self.recordings:
            with preserve_rng(torch.device("cpu")):
                self.recordings[name] = _record(loader, epoch)
        rebuild.modify(undo, loader, _playback_changes(loader, self.recordings[name], epoch))
        return loader

    def _images(self, loader: ImageLoader, name: Any, epoch: "_ShortEpoch") -> ImageLoader:
        """Its plan decides every crop from a seed, so choosing the images is enough."""
        images, source, size = loader.plan, loader.plan.source, epoch.size(loader.batch_size)
        if name not in self.recordings:
            count = epoch.count(size, len(source.labels) // epoch.own_ranks, images.drop_last) * epoch.own_ranks
            self.recordings[name] = Recording(np.linspace(0, len(source.labels) - 1, count, dtype=int).tolist())
        chosen = np.array(self.recordings[name].samples)
        return rebuild.without_workers(loader.subset(chosen, None if epoch.is_attached else size))


@dataclass
class _ShortEpoch:
    """The size of one fit's short epoch."""

    trainer: Any
    plan: CheckPlan
    training: bool

    @property
    def is_attached(self) -> bool:
        return hasattr(self.trainer, "trainperf")

    @property
    def own_ranks(self) -> int:
        """The ranks that each have a recording of their own."""
        return 1 if self.plan.adds_ranks else self.plan.data_ranks

    @property
    def batches(self) -> int:
        """With the short one at the end."""
        wanted = self.plan.steps * self.plan.accumulate + 1
        return int(min(wanted, self.plan.real_batches)) if self.training else 1

    def size(self, own: int) -> int:
        plan = self.plan
        if not plan.batch:
            return own * plan.own_placement.ranks if plan.adds_ranks else own
        size = plan.batch // plan.accumulate // self.own_ranks
        return size if self.training else min(size, own)

    def count(self, size: int, available: float, drop_last: bool) -> int:
        """The last batch is short if that of a real epoch is: a project that never meets one may fail on it."""
        last = size
        if self.training and not drop_last:
            last = int(available % size if math.isfinite(available) else size // 2 + 1) or size
        count = int(min(available, (self.batches - 1) * size + last))
        ranks = self.plan.data_ranks if self.plan.adds_ranks and self.plan.equal_shares else 1
        return count - count % ranks or count


class _Order(DistributedSampler[int]):
    """Positions in a recording. As a DistributedSampler, it keeps Lightning from replacing the loader."""

    def __init__(self, count: int, ranks: int = 1, rank: int = 0) -> None:
        super().__init__(range(count), ranks, rank, shuffle=False)  # type: ignore[arg-type]


class _Batches(list[list[int]]):
    num_replicas = 1

    @property
    def sampler(self) -> "_Batches":
        return self


class _Recorded:
    """Stands in for a dataset, whose attributes can still be read and set through it."""

    def __init__(self, dataset: Any, recording: Recording) -> None:
        vars(self).update(_dataset=dataset, _recording=recording)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _RecordedMap(_Recorded):
    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, position: int) -> Any:
        return _copied(self._recording.samples[position])

    def __getitems__(self, positions: list[int]) -> Any:
        samples = [self._recording.samples[position] for position in positions]
        return self._dataset.__getitems__(samples) if self._recording.holds_keys else _copied(samples)


class _RecordedStream(_Recorded, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(_copied, self._recording.samples)


class _RecordedIterable(_Recorded):
    """In place of an iterable that is no DataLoader."""

    def __len__(self) -> int:
        return len(self._recording.samples)

    def __iter__(self) -> Iterator[Any]:
        return map(_copied, self._recording.samples)


def _record(loader: DataLoader[Any], epoch: _ShortEpoch) -> Recording:
    dataset: Any = loader.dataset
    own, batches = rebuild.batch_size_of(loader), None
    # Lightning would have dealt the samples out to the project's own ranks.
    ranks = 1 if rebuild.shards_itself(loader) else epoch.own_ranks
    rank = epoch.trainer.global_rank % ranks

    def first(source: Iterable[Any], count: int) -> list[Any]:
        return list(itertools.islice(source, rank, count * ranks, ranks))

    if isinstance(dataset, IterableDataset):
        count = epoch.count(epoch.size(own), _length(dataset), loader.drop_last) if own else epoch.batches
        return Recording([_copied(sample) for sample in itertools.islice(dataset, count)])
    batch_sampler: Any = loader.batch_sampler
    if own:
        available = _length(batch_sampler.sampler)
        available = available // ranks if math.isfinite(available) else available
        keys = first(batch_sampler.sampler, epoch.count(epoch.size(own), available, batch_sampler.drop_last))
    elif batch_sampler is None:
        return Recording([_copied(dataset[key]) for key in first(loader.sampler, epoch.batches)])
    else:
        chosen = [list(batch) for batch in first(map(list, batch_sampler), epoch.batches)]
        keys, positions = [key for batch in chosen for key in batch], itertools.count()
        batches = [[next(positions) for _ in batch] for batch in chosen]
    if not getattr(dataset, "__getitems__", None):
        return Recording([_copied(dataset[key]) for key in keys], batches)
    # A dataset that collates may return a list of fields, whose length does not follow the number of keys.
    if all(type(read := dataset.__getitems__(keys[:n])) is list and len(read) == len(keys[:n]) for n in (1, 2)):
        return Recording(_copied(dataset.__getitems__(keys)), batches)
    return Recording(keys, batches, holds_keys=True)


def _playback_changes(loader: DataLoader[Any], recording: Recording, epoch: _ShortEpoch) -> rebuild.LoaderChanges:
    # With a generator of its own, starting an epoch leaves the global one alone.
    changes = rebuild.NO_WORKERS | {"generator": torch.Generator(), "pin_memory": False}
    ranks, rank = 1, 0
    if epoch.plan.adds_ranks and rebuild.shards_itself(loader):
        ranks, rank = epoch.trainer.world_size, epoch.trainer.global_rank
    order: Any = _Order(len(recording.samples), ranks, rank)
    if epoch.plan.adds_ranks and ranks == 1:  # the settings share each batch out
        order = range(len(recording.samples))
    if isinstance(loader.dataset, IterableDataset):
        changes["dataset"], order = _RecordedStream(loader.dataset, recording), loader.sampler
    else:
        changes |= {"dataset": _RecordedMap(loader.dataset, recording), "sampler": order}
    if recording.batches is not None:
        batches = changes["batch_sampler"] = _Batches(recording.batches[rank::ranks] or recording.batches)
        batches.num_replicas = ranks
    elif own := rebuild.batch_size_of(loader):
        size = epoch.size(own) if epoch.training and not epoch.is_attached else own
        changes |= {"batch_size": size, "batch_sampler": BatchSampler(order, size, False)}
    return changes


def _length(source: Any) -> float:
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return math.inf


class _CloningTensors(TorchFunctionMode):
    """A deep copy of one row of a tensor would copy all of its storage."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **kwargs or {})


def _copied(samples: Any) -> Any:
    with _CloningTensors():
        return copy.deepcopy(samples)
