"""Rebuild a user's DataLoader with other options, keeping its data set, order, collate function and class."""

import copy
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from trainperf.data.loaders.samplers import SplitBatches
from trainperf.errors import Unsupported
from trainperf.rules import Split


def changed(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A copy with other attributes. Subclasses have constructors of their own, so none is called."""
    rebuilt = copy.copy(loader)
    vars(rebuilt).update(changes, _iterator=None)
    return rebuilt


def batch_size_of(loader: DataLoader[Any]) -> int | None:
    """None where batches are not made by counting samples: by the data set itself, or by a custom sampler."""
    return loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else None


def shards_itself(loader: DataLoader[Any]) -> bool:
    samplers = (loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None))
    return any(isinstance(s, DistributedSampler) or getattr(s, "num_replicas", 1) > 1 for s in samplers)


def with_batch_size(loader: DataLoader[Any], size: int) -> DataLoader[Any]:
    batches: Any = loader.batch_sampler
    return changed(loader, batch_size=size, batch_sampler=BatchSampler(batches.sampler, size, batches.drop_last))


def with_split(loader: DataLoader[Any], split: Split, rank: int, world_size: int) -> DataLoader[Any]:
    """A loader of one rank's micro-batches, such that each step sees the samples that one device would."""
    if isinstance(loader.dataset, IterableDataset):
        if world_size > 1:
            raise Unsupported(
                "An IterableDataset cannot be split over devices from outside. Use devices=1; or, if it shards "
                "itself, give Lightning's own devices= argument to trainperf.Trainer."
            )
        if split.accumulate > 1 and (loader.num_workers > 1 or loader.drop_last):
            cause = "drop_last" if loader.drop_last else f"{loader.num_workers} workers"
            raise Unsupported(f"micro_batch_size would regroup the samples of an IterableDataset with {cause}.")
        return with_batch_size(loader, split.micro)
    own_shard = shards_itself(loader)
    if own_shard and world_size != split.ranks:
        raise Unsupported("tensor_parallel needs the same data on each rank of a group. Remove DistributedSampler.")
    if own_shard:
        split, rank = Split(split.batch // split.ranks, split.micro), 0
    whole = with_batch_size(loader, split.batch) if batch_size_of(loader) else loader
    if split.accumulate == 1 and (own_shard or world_size == 1):
        return whole
    assert whole.batch_sampler is not None
    pieces = SplitBatches(whole.batch_sampler, split, rank, shared=world_size > 1 and not own_shard)
    return changed(whole, batch_size=whole.batch_size and split.micro, batch_sampler=pieces)


def with_workers(
    loader: DataLoader[Any], workers: int | None, prefetch: int | None, accumulate: int
) -> DataLoader[Any]:
    count = loader.num_workers if workers is None else workers
    if isinstance(loader.dataset, IterableDataset) and max(count, 1) != max(loader.num_workers, 1):
        raise Unsupported(
            f"workers={count} would repeat or reorder the samples of an IterableDataset, since each worker runs "
            "a copy of it. Leave workers unset."
        )
    if not count:
        idle = {"prefetch_factor": None, "persistent_workers": False, "timeout": 0}
        return changed(loader, num_workers=0, _DataLoader__multiprocessing_context=None, **idle)
    # persistent_workers stays as it is: it changes how many random numbers an epoch draws, and so the order.
    return changed(loader, num_workers=count, prefetch_factor=(prefetch or loader.prefetch_factor or 2) * accumulate)
