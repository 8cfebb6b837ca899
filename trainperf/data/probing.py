"""Read chosen samples of a DataLoader's dataset, outside the training."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, SubsetRandomSampler

from trainperf.data.proxy import Proxy
from trainperf.data.read_effects import preserve_dataset


def read_samples(dataset: Any, keys: Sequence[Any]) -> Any:
    """As a DataLoader reads them, before it collates."""
    return dataset.__getitems__(keys) if getattr(dataset, "__getitems__", None) else [dataset[key] for key in keys]


def why_not_indexed(loader: DataLoader[Any]) -> str | None:
    """None if the loader reads samples by index and batches them. Otherwise what it does instead."""
    if isinstance(loader.dataset, IterableDataset):
        return "the dataset is an IterableDataset"
    return "the dataset makes its own batches (batch_size=None)" if loader.batch_sampler is None else None


def sampled_indices(loader: DataLoader[Any]) -> torch.Tensor:
    """All that the sampler may ask for, sorted. Raises for a dataset without a length."""
    if type(loader.sampler) is SubsetRandomSampler:
        return torch.tensor(sorted(set(map(int, loader.sampler.indices))), dtype=torch.int64, device="cpu")
    return torch.arange(len(loader.dataset), device="cpu")  # type: ignore[arg-type]


def probe_indices(loader: DataLoader[Any], count: int) -> list[int]:
    """About `count` indices, evenly spaced, plus one in each of the first parts of a ConcatDataset."""
    indices = sampled_indices(loader)
    spaced = min(count, len(indices))
    chosen = {int(indices[step * (len(indices) - 1) // max(1, spaced - 1)]) for step in range(spaced)}
    if isinstance(loader.dataset, ConcatDataset):
        chosen.update(start for start in loader.dataset.cumulative_sizes[:count] if start in indices)
    return sorted(chosen)


def run_in_workers(loader: DataLoader[Any], function: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    """As `map`, in worker processes like the loader's own if it has any.

    A dataset that opens a file on its first read must not do so in the process from which its workers will fork.
    Without workers, what the reads change in the dataset is taken back after the last task.
    """
    if not loader.num_workers:
        return _run_here(loader.dataset, function, tasks)
    task_loader: Any = DataLoader(
        _TaskDataset(loader.dataset, function),  # type: ignore[arg-type]
        sampler=tasks,
        batch_size=None,
        collate_fn=unchanged,
        num_workers=min(loader.num_workers, len(tasks)),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),  # or it would draw from the training's random numbers
    )
    return iter(task_loader)


def _run_here(dataset: Any, function: Callable[[Any], Any], tasks: Sequence[Any]) -> Iterator[Any]:
    with preserve_dataset(dataset, tasks):
        yield from map(function, tasks)


def unchanged(value: Any) -> Any:
    return value


class _TaskDataset(Proxy):
    """A `worker_init_fn` reaches the user's dataset through it."""

    def __getitem__(self, task: Any) -> Any:
        return self._function(task)
