"""Change the options of a user's DataLoader, keeping its data set, order, collate function and class."""

import copy
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from trainperf._utils import torch_internals
from trainperf.data.loader.samplers import RankShares
from trainperf.errors import Unsupported

# Attributes of a DataLoader, with their new values. A subclass has a constructor of its own, so none is called.
LoaderChanges = dict[str, Any]
NO_WORKERS: LoaderChanges = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "timeout": 0}
NO_WORKERS |= torch_internals.NO_WORKER_CONTEXT


def changed(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with other attributes."""
    rebuilt = copy.copy(loader)
    vars(rebuilt).update(changes | torch_internals.NO_LOADER_ITERATOR)
    return rebuilt


def change(undo: ExitStack, loader: DataLoader[Any], changes: LoaderChanges) -> None:
    """Change the loader itself until `undo` closes. Persistent workers start anew, both times."""
    if changes:
        attributes = vars(loader)
        undo.callback(
            attributes.update, {name: attributes[name] for name in changes} | torch_internals.NO_LOADER_ITERATOR
        )
        attributes.update(changes | torch_internals.NO_LOADER_ITERATOR)


@dataclass(eq=False)
class _Loan:
    loader: DataLoader[Any]
    training: bool
    epoch: int
    original: DataLoader[Any]
    undo: ExitStack = field(default_factory=ExitStack)


class Loans:
    """The user's loaders that are changed in place, each with the way back."""

    def __init__(self) -> None:
        self._loans: list[_Loan] = []

    def as_it_was(self, loader: DataLoader[Any], training: bool, epoch: int) -> DataLoader[Any]:
        """The loader without our changes: itself, or a copy if they are still in use. Reloaded ones are given back."""
        for loan in [loan for loan in self._loans if loan.training == training and loan.epoch != epoch]:
            self._loans.remove(loan)
            loan.undo.close()
        return next((changed(loan.original) for loan in self._loans if loan.loader is loader), loader)

    def borrow(self, loader: DataLoader[Any], training: bool, epoch: int) -> ExitStack:
        self._loans.append(_Loan(loader, training, epoch, changed(loader)))
        return self._loans[-1].undo

    def close(self) -> None:
        while self._loans:
            self._loans.pop().undo.close()


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    """None where batches are not made by counting samples: by the data set itself, or by a custom sampler."""
    return loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else None


def shards_itself(loader: DataLoader[Any]) -> bool:
    samplers = (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return any(isinstance(s, DistributedSampler) or getattr(s, "num_replicas", 1) > 1 for s in samplers)


def resized(loader: DataLoader[Any], size: int) -> LoaderChanges:
    batches: Any = loader.batch_sampler
    if size == batches.batch_size:
        return {}
    return {"batch_size": size, "batch_sampler": BatchSampler(batches.sampler, size, batches.drop_last)}


def in_distributed_order(loader: DataLoader[Any]) -> LoaderChanges:
    """The order in which Lightning's own distributed sampler would deal the samples out."""
    if batch_size_of(loader) is None or not isinstance(loader.sampler, RandomSampler | SequentialSampler):
        return {}
    sampler: Any = DistributedSampler(loader.dataset, 1, 0, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
    return {"sampler": sampler, "batch_sampler": BatchSampler(sampler, loader.batch_size or 1, loader.drop_last)}


def shared_out(loader: DataLoader[Any], rank: int, ranks: int) -> LoaderChanges:
    """One rank's share of each of the loader's batches."""
    if isinstance(loader.dataset, IterableDataset):
        raise Unsupported(
            "An IterableDataset cannot be split over devices from outside. Use devices=1; or, if it shards "
            "itself, give Lightning's own devices= argument to the Trainer."
        )
    assert loader.batch_sampler is not None
    size = loader.batch_size and loader.batch_size // ranks
    return {"batch_size": size, "batch_sampler": RankShares(loader.batch_sampler, rank, ranks)}


def with_workers(loader: DataLoader[Any], workers: int | None, prefetch: int | None) -> LoaderChanges:
    count = loader.num_workers if workers is None else workers
    if isinstance(loader.dataset, IterableDataset) and max(count, 1) != max(loader.num_workers, 1):
        raise Unsupported(
            f"workers={count} would repeat or reorder the samples of an IterableDataset, since each worker runs "
            "a copy of it. Leave workers unset."
        )
    if not count:
        return NO_WORKERS
    # persistent_workers stays as it is: it changes how many random numbers an epoch draws, and so the order.
    return {"num_workers": count, "prefetch_factor": prefetch or loader.prefetch_factor or 2}
