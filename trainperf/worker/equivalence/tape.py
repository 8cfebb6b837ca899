"""A few samples of each loader, read once and served to every side as short epochs.

The project's loader is changed in place, so that its class, its collate function and the hooks that hold it all work.
"""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from trainperf._utils.rng import global_random_state
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.image_folder.sources import Arrays, Files
from trainperf.data.loader import rebuild
from trainperf.records.rules import Split
from trainperf.worker.equivalence.scope import Scope


@dataclass
class Recording:
    samples: list[Any]
    # Where a custom sampler makes the batches: the positions of each one's samples.
    batches: list[list[int]] | None = None
    # `samples` holds only keys, since the data set makes whole batches from them.
    is_live: bool = False


@dataclass
class Tape:
    """The first side to ask for a loader's samples records them."""

    recordings: dict[Any, Recording] = field(default_factory=dict)

    def shortened(self, undo: ExitStack, trainer: Any, loader: Any, name: Any, training: bool, scope: Scope) -> Any:
        """`name` tells this loader from the project's others, in the same way on each side."""
        cut = _Cut(trainer, scope, training)
        if isinstance(loader, ImageLoader):
            return self._images(loader, name, cut)
        if not isinstance(loader, DataLoader):
            if name not in self.recordings:
                self.recordings[name] = Recording(_copied(list(itertools.islice(loader, cut.batches))))
            return _Replay(loader, self.recordings[name])
        if isinstance(loader.dataset, _Recorded):  # it was reloaded
            return loader
        if name not in self.recordings:
            restore_random = global_random_state(torch.device("cpu"))
            self.recordings[name] = _record(loader, cut)
            restore_random()
        rebuild.change(undo, loader, _playing(loader, self.recordings[name], cut))
        return loader

    def _images(self, loader: ImageLoader, name: Any, cut: "_Cut") -> ImageLoader:
        """Its plan decides every crop from a seed, so choosing the images is enough."""
        plan, source, size = loader.plan, loader.plan.source, cut.size(loader.batch_size)
        if name not in self.recordings:
            count = cut.count(size, len(source.labels) // cut.own_ranks, plan.drop_last) * cut.own_ranks
            self.recordings[name] = Recording(np.linspace(0, len(source.labels) - 1, count, dtype=int).tolist())
        chosen = np.array(self.recordings[name].samples)
        if isinstance(source, Arrays):
            plan = replace(plan, source=Arrays(source.images[chosen], source.labels[chosen]))
        else:
            plan = replace(plan, source=Files(source.index.select(chosen)))
        if not cut.is_attached:
            plan = replace(plan, split=Split(size * plan.split.ranks, size, plan.split.ranks))
        return replace(loader, plan=plan, loader="torch", workers=0, cache="none")


@dataclass
class _Cut:
    """The size of one side's short epoch."""

    trainer: Any
    scope: Scope
    training: bool

    @property
    def is_attached(self) -> bool:
        return hasattr(self.trainer, "trainperf")

    @property
    def own_ranks(self) -> int:
        """The ranks that each have a recording of their own."""
        return 1 if self.scope.adds_ranks else self.scope.data_ranks

    @property
    def batches(self) -> int:
        """With the short one at the end."""
        wanted = self.scope.steps * self.scope.accumulate + 1
        return int(min(wanted, self.scope.real_batches)) if self.training else 1

    def size(self, own: int) -> int:
        scope = self.scope
        if not scope.batch:
            return own * scope.own_placement.ranks if scope.adds_ranks else own
        size = scope.batch // scope.accumulate // self.own_ranks
        return size if self.training else min(size, own)

    def count(self, size: int, available: float, drop_last: bool) -> int:
        """The last batch is short if that of a real epoch is: a project that never meets one may fail on it."""
        last = size
        if self.training and not drop_last:
            last = int(available % size if math.isfinite(available) else size // 2 + 1) or size
        count = int(min(available, (self.batches - 1) * size + last))
        ranks = self.scope.data_ranks if self.scope.adds_ranks and self.scope.equal_shares else 1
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
    """Stands in for a data set, whose attributes can still be read and set through it."""

    def __init__(self, dataset: Any, recording: Recording) -> None:
        vars(self).update(_dataset=dataset, _recording=recording)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class _Indexed(_Recorded):
    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, position: int) -> Any:
        return _copied(self._recording.samples[position])

    def __getitems__(self, positions: list[int]) -> Any:
        samples = [self._recording.samples[position] for position in positions]
        return self._dataset.__getitems__(samples) if self._recording.is_live else _copied(samples)


class _Stream(_Recorded, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(_copied, self._recording.samples)


class _Replay(_Recorded):
    """In place of an iterable that is no DataLoader."""

    def __len__(self) -> int:
        return len(self._recording.samples)

    def __iter__(self) -> Iterator[Any]:
        return map(_copied, self._recording.samples)


def _record(loader: DataLoader[Any], cut: _Cut) -> Recording:
    dataset: Any = loader.dataset
    own, batches = rebuild.batch_size_of(loader), None
    # Lightning would have dealt the samples out to the project's own ranks.
    ranks = 1 if rebuild.shards_itself(loader) else cut.own_ranks
    rank = cut.trainer.global_rank % ranks

    def first(source: Iterable[Any], count: int) -> list[Any]:
        return list(itertools.islice(source, rank, count * ranks, ranks))

    if isinstance(dataset, IterableDataset):
        count = cut.count(cut.size(own), _length(dataset), loader.drop_last) if own else cut.batches
        return Recording([_copied(sample) for sample in itertools.islice(dataset, count)])
    batch_sampler: Any = loader.batch_sampler
    if own:
        available = _length(batch_sampler.sampler)
        available = available // ranks if math.isfinite(available) else available
        keys = first(batch_sampler.sampler, cut.count(cut.size(own), available, batch_sampler.drop_last))
    elif batch_sampler is None:
        return Recording([_copied(dataset[key]) for key in first(loader.sampler, cut.batches)])
    else:
        chosen = [list(batch) for batch in first(map(list, batch_sampler), cut.batches)]
        keys, positions = [key for batch in chosen for key in batch], itertools.count()
        batches = [[next(positions) for _ in batch] for batch in chosen]
    if not getattr(dataset, "__getitems__", None):
        return Recording([_copied(dataset[key]) for key in keys], batches)
    # A data set that collates may return a list of fields, whose length does not follow the number of keys.
    if all(type(read := dataset.__getitems__(keys[:n])) is list and len(read) == len(keys[:n]) for n in (1, 2)):
        return Recording(_copied(dataset.__getitems__(keys)), batches)
    return Recording(keys, batches, is_live=True)


def _playing(loader: DataLoader[Any], recording: Recording, cut: _Cut) -> rebuild.LoaderChanges:
    # With a generator of its own, starting an epoch leaves the global one alone.
    changes = rebuild.NO_WORKERS | {"generator": torch.Generator(), "pin_memory": False}
    ranks, rank = 1, 0
    if cut.scope.adds_ranks and rebuild.shards_itself(loader):
        ranks, rank = cut.trainer.world_size, cut.trainer.global_rank
    order: Any = _Order(len(recording.samples), ranks, rank)
    if cut.scope.adds_ranks and ranks == 1:  # the settings share each batch out
        order = range(len(recording.samples))
    if isinstance(loader.dataset, IterableDataset):
        changes["dataset"], order = _Stream(loader.dataset, recording), loader.sampler
    else:
        changes |= {"dataset": _Indexed(loader.dataset, recording), "sampler": order}
    if recording.batches is not None:
        batches = changes["batch_sampler"] = _Batches(recording.batches[rank::ranks] or recording.batches)
        batches.num_replicas = ranks
    elif own := rebuild.batch_size_of(loader):
        size = cut.size(own) if cut.training and not cut.is_attached else own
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
