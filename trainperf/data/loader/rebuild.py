"""Change the options of a user's DataLoader, keeping its dataset, order, collate function and class.

No constructor is called, because a subclass has its own. Most functions here return the attributes to set.
"""

import copy
import multiprocessing
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from trainperf._utils.torch_internals import NO_LOADER_ITERATOR, WORKER_CONTEXT
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader.samplers import ShardedBatchSampler
from trainperf.errors import Unsupported

LoaderChanges = dict[str, Any]
NO_WORKERS: LoaderChanges = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "timeout": 0}
NO_WORKERS[WORKER_CONTEXT] = None


def copy_with(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    copied = copy.copy(loader)
    vars(copied).update(changes | NO_LOADER_ITERATOR)
    return copied


def modify(undo: ExitStack, loader: DataLoader[Any], changes: LoaderChanges) -> None:
    """Change the loader in place until `undo` closes. Persistent workers are restarted both times."""
    if changes:
        attributes = vars(loader)
        undo.callback(attributes.update, {name: attributes[name] for name in changes} | NO_LOADER_ITERATOR)
        attributes.update(changes | NO_LOADER_ITERATOR)


def without_workers(loader: Any) -> Any:
    """A copy of any loader that reads in this process and fills no cache. A plain iterable is returned as it is."""
    if isinstance(loader, ImageLoader):
        return replace(loader, loader="torch", workers=0, cache="none")
    return copy_with(loader, **NO_WORKERS) if isinstance(loader, DataLoader) else loader


def batch_size_of(loader: Any) -> int | None:
    """Of any loader. None if its batches are made by the dataset or by a custom batch sampler."""
    if isinstance(loader, DataLoader):
        return loader.batch_sampler.batch_size if type(loader.batch_sampler) is BatchSampler else None
    return loader.batch_size if isinstance(loader, ImageLoader) else None


def shards_itself(loader: Any) -> bool:
    """Whether any loader's own sampler gives each rank different samples."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (batch_sampler, getattr(batch_sampler, "sampler", None))
    return any(isinstance(s, DistributedSampler) or getattr(s, "num_replicas", 1) > 1 for s in samplers)


def resized(loader: DataLoader[Any], size: int) -> LoaderChanges:
    batches: Any = loader.batch_sampler
    if size == batches.batch_size:
        return {}
    return {"batch_size": size, "batch_sampler": BatchSampler(batches.sampler, size, batches.drop_last)}


def in_distributed_order(loader: DataLoader[Any]) -> LoaderChanges:
    """Sample in the order of the DistributedSampler that Lightning would have added, for all ranks together."""
    if not isinstance(loader.sampler, RandomSampler | SequentialSampler):
        return {}
    sampler: Any = DistributedSampler(loader.dataset, 1, 0, seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
    return {"sampler": sampler, "batch_sampler": BatchSampler(sampler, loader.batch_size or 1, loader.drop_last)}


def sharded(loader: DataLoader[Any], rank: int, ranks: int) -> LoaderChanges:
    """Load only one rank's share of each batch."""
    if isinstance(loader.dataset, IterableDataset):
        raise Unsupported(
            "An IterableDataset cannot be split over devices from outside. Use devices=1; or, if it shards "
            "itself, give Lightning's own devices= argument to the Trainer."
        )
    assert loader.batch_sampler is not None
    size = loader.batch_size and loader.batch_size // ranks
    return {"batch_size": size, "batch_sampler": ShardedBatchSampler(loader.batch_sampler, rank, ranks)}


def worker_options(loader: DataLoader[Any]) -> LoaderChanges:
    return {name: vars(loader)[name] for name in NO_WORKERS}


def with_workers(loader: DataLoader[Any], workers: int | None, prefetch: int | None) -> LoaderChanges:
    count = loader.num_workers if workers is None else workers
    if not count:
        return NO_WORKERS
    changes: LoaderChanges = {"num_workers": count, "prefetch_factor": prefetch or loader.prefetch_factor or 2}
    if not loader.num_workers and sys.platform == "linux":  # a spawned worker would run the script's top level again
        changes[WORKER_CONTEXT] = multiprocessing.get_context("fork")
    return changes
