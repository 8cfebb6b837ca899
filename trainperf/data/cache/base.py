"""What the two caches of a user's dataset have in common."""

import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, SubsetRandomSampler

from trainperf.data.dataset_state import DatasetState
from trainperf.data.probing import run_in_workers, sampled_indices

PROBE_SAMPLES = 8
_CHUNK_SAMPLES = 32
# `FusedBatch.fuse`: given a transform's steps and a function that applies them, it returns a faster one.
Fuse = Callable[[Sequence[Any], Callable[..., Any]], Callable[..., Any]]


class DatasetCache:
    def read(self, keys: Sequence[Any], fuse: Fuse | None = None) -> Any:
        """The samples, from the cache where it has them."""
        raise NotImplementedError

    def start_watching(self) -> None:
        """From now on, `check` notices changes to the dataset."""

    def check(self, thorough: bool) -> str | None:
        """If the cache has just become stale, stop using it and name what changed.

        Only a `thorough` check looks at files and inside arrays.
        """
        return None


def read_in_chunks(loader: DataLoader[Any], read: Callable[[list[int]], Any]) -> Iterator[Any]:
    """Call `read` in the loader's workers on every index in use, in order and a few at a time."""
    indices = sampled_indices(loader).tolist()
    chunks = [indices[start : start + _CHUNK_SAMPLES] for start in range(0, len(indices), _CHUNK_SAMPLES)]
    return run_in_workers(loader, read, chunks)


def cache_name(loader: DataLoader[Any], state: DatasetState, purpose: Any) -> list[Any]:
    """It stays the same when files are added or code is edited, so that the new cache replaces the old one."""
    dataset: Any = loader.dataset
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    try:
        source = os.path.realpath(inspect.getfile(type(dataset)))
    except (OSError, TypeError):
        source = ""
    paths = (value for value in state.possible_paths if isinstance(value, str | os.PathLike) and str(value))
    folder = next((os.path.realpath(path) for path in paths if os.path.isdir(path)), os.getcwd())
    return [f"{type(dataset).__name__} in {folder}", source, type(loader.sampler) is SubsetRandomSampler, purpose]
