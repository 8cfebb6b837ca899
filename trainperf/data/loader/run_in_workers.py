"""Read a data set outside its loader, in the processes where the loader itself would read it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, SubsetRandomSampler


@dataclass
class _Tasks:
    """A worker's `dataset`. A `worker_init_fn` reaches the user's through it."""

    _dataset: Any
    _work: Callable[[Any], Any]

    def __getitem__(self, task: Any) -> Any:
        return self._work(task)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_dataset", "_work"):
            vars(self)[name] = value
        else:
            setattr(self._dataset, name, value)


def _as_it_is(result: Any) -> Any:
    return result


def apart(loader: DataLoader[Any], work: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    """`work` on each task. A data set that opens a file at its first read must not do so before its workers fork."""
    if not loader.num_workers:
        return map(work, tasks)
    side: Any = DataLoader(
        _Tasks(loader.dataset, work),  # type: ignore[arg-type]
        sampler=tasks,
        batch_size=None,
        collate_fn=_as_it_is,
        num_workers=min(loader.num_workers, len(tasks)),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # or it would draw from the training's random numbers
    )
    return iter(side)


def keys_in_use(loader: DataLoader[Any]) -> np.ndarray:
    """In rising order. It raises for a data set without a length."""
    if type(loader.sampler) is SubsetRandomSampler:
        return np.unique(np.asarray(loader.sampler.indices, np.int64))
    return np.arange(len(loader.dataset))  # type: ignore[arg-type]


def spread(dataset: Any, keys: np.ndarray, count: int) -> list[int]:
    """About `count` keys from all over the data set, and from each of the first parts of a concatenation."""
    chosen = keys[np.linspace(0, len(keys) - 1, min(count, len(keys)), dtype=int)]
    if isinstance(dataset, ConcatDataset):
        chosen = np.union1d(chosen, np.intersect1d(dataset.cumulative_sizes[:count], keys))
    return chosen.tolist()
