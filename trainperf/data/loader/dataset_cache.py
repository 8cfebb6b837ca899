"""What the caches of users' data sets have in common."""

import inspect
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainperf.data.loader.state import State

CHUNK = 32  # samples that are read for a cache in one go
# Given a transform's steps and a function that calls them in turn, a faster one.
Runner = Callable[[Sequence[Any], Callable[..., Any]], Callable[..., Any]]


class DatasetCache:
    def read(self, keys: Sequence[Any], runner: Runner | None = None) -> Any:
        """The samples, from the cache where it has them."""
        raise NotImplementedError

    def start_watching(self) -> None:
        """From now on, a change to the data set counts."""

    def change(self, thorough: bool) -> str | None:
        """If the cache has just gone out of date, a note that says so. Only `thorough` looks at files and arrays."""
        return None


def read_as_written(dataset: Any, keys: Sequence[Any]) -> Any:
    return dataset.__getitems__(keys) if getattr(dataset, "__getitems__", None) else [dataset[key] for key in keys]


def shared_flag(loader: DataLoader[Any]) -> torch.Tensor:
    """One that the loader's workers see change."""
    flag = torch.zeros((), dtype=torch.bool)
    return flag.share_memory_() if loader.num_workers else flag


def cache_name(loader: DataLoader[Any], state: State, purpose: Any) -> list[Any]:
    """It stays as files are added and code is edited, so that the new cache takes the old one's place."""
    dataset: Any = loader.dataset
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    try:
        source = os.path.realpath(inspect.getfile(type(dataset)))
    except (OSError, TypeError):
        source = ""
    texts = (value for value in state.named if isinstance(value, str | os.PathLike) and str(value))
    folders = [os.path.realpath(text) for text in texts if os.path.isdir(text)]
    place = folders[0] if folders else os.getcwd()
    return [
        f"{type(dataset).__name__} in {place}",
        source,
        type(loader.sampler).__name__ == "SubsetRandomSampler",
        purpose,
    ]
