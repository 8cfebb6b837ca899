"""A DataLoader's attributes, iterators and workers."""

from collections.abc import Callable
from typing import Any

import torch

NO_LOADER_ITERATOR = {"_iterator": None}  # the one that persistent workers keep
WORKER_CONTEXT = "_DataLoader__multiprocessing_context"
MAP_STYLE_LOADER = {"_dataset_kind": torch.utils.data._DatasetKind.Map}


def new_loader_iterator(loader: Any) -> Any:
    return type(loader)._get_iterator(loader)


def replace_loader_iterator(loader: Any, make: Callable[[], Any]) -> Callable[[], None]:
    """`DataLoader.__iter__` then calls `make`. Returns the way back."""
    attributes = vars(loader)
    attributes.update(_get_iterator=make, **NO_LOADER_ITERATOR)

    def undo() -> None:
        del attributes["_get_iterator"]
        attributes.update(NO_LOADER_ITERATOR)

    return undo


def collate_with(samples: list[Any], columns: dict[type, Callable[[list[Any]], Any]]) -> Any:
    """`default_collate`, but for the values of these types, which are given to their functions."""
    module = torch.utils.data._utils.collate
    own = {kind: lambda column, collate_fn_map, join=join: join(column) for kind, join in columns.items()}
    return module.collate(samples, collate_fn_map=module.default_collate_fn_map | own)


class RestartableIterator:
    """With persistent workers, a DataLoader keeps its iterator, and asks it to start each later epoch."""

    def restart(self, loader: Any) -> Any:
        """Returns the iterator for the new epoch, which may be another."""
        raise NotImplementedError

    def _reset(self, loader: Any) -> None:
        loader._iterator = self.restart(loader)


def restart_workers(iterator: Any, loader: Any) -> None:
    """Begin a new epoch on the iterator of a loader with persistent workers."""
    iterator._reset(loader)


def makes_own_iterator(loader: Any) -> bool:
    """Whether a subclass replaces torch's iterator, as one that saves its position does."""
    return type(loader)._get_iterator is not torch.utils.data.DataLoader._get_iterator


def worker_processes(iterator: Any) -> list[Any]:
    return iterator._workers


def ignore_dead_workers(iterator: Any) -> None:
    """Then only `next` raises. Otherwise a signal handler does, wherever the training happens to be."""
    if iterator._worker_pids_set:
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False


def set_timeout(iterator: Any, seconds: float) -> None:
    iterator._timeout = seconds


def stop_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def numpy_worker_seed(base_seed: int, worker_id: int) -> Any:
    return torch.utils.data._utils.worker._generate_state(base_seed, worker_id)


def set_worker_info(**fields: Any) -> None:
    """What `get_worker_info` returns from now on."""
    module = torch.utils.data._utils.worker
    module._worker_info = module.WorkerInfo(**fields)


def fetch_and_collate(dataset: Any, collate: Callable[[Any], Any], is_batched: bool, keys: Any) -> Any:
    """One batch, as a DataLoader makes it of a map-style dataset."""
    return torch.utils.data._utils.fetch._MapDatasetFetcher(dataset, is_batched, collate, False).fetch(keys)
