"""Cache what a user's torchvision ImageFolder or DatasetFolder loads, ahead of their transform."""

import contextlib
import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset
from torchvision.datasets import DatasetFolder

from trainperf.data.cache import Record, Records, open_cache
from trainperf.errors import Unsupported
from trainperf.files import digest

_SIZE_SAMPLE = 32


class _CachedLoader:
    """Takes the place of a folder's `loader`, and passes on reads and writes of its attributes."""

    def __init__(self, records: Records, positions: dict[str, int], original: Callable[[str], Any]) -> None:
        settings = _plain_settings(original)
        vars(self).update(records=records, positions=positions, original=original, settings_when_filled=settings)

    def __call__(self, path: str) -> Any:
        # A callback may have changed the loader, such as its size of image. What is cached is then out of date.
        if path not in self.positions or _plain_settings(self.original) != self.settings_when_filled:
            return self.original(path)
        array, tag = self.records[self.positions[path]]
        # Always a copy, since a transform may work in place.
        if tag.startswith("image"):
            return Image.frombytes(tag.split()[1], (array.shape[1], array.shape[0]), array.data)
        return torch.from_numpy(array.copy()) if tag == "tensor" else array.copy()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        current = _plain_settings(self.original) == self.settings_when_filled
        return _reopen, (self.records.path, self.records.key, self.positions if current else {}, self.original)


def _reopen(path: str, key: str, positions: dict[str, int], original: Callable[[str], Any]) -> Callable[[str], Any]:
    """A data set can be pickled into a checkpoint's hyperparameters, and so outlive its cache."""
    try:
        return _CachedLoader(Records(path, key), positions, original)
    except (OSError, ValueError):
        return original


def _plain_settings(loader: Callable[[str], Any]) -> list[str]:
    """The numbers and words among the attributes of a loader object, of a method's object, or of a partial."""
    holder = loader.__self__ if inspect.ismethod(loader) else loader
    settings = {**getattr(holder, "__dict__", {}), **(holder.keywords if isinstance(holder, partial) else {})}
    return [f"{name}={value}" for name, value in settings.items() if _is_plain(value)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return len(value) <= 4 and all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)


def use_cache(dataset: Dataset[Any], mode: str) -> Callable[[], object] | None:
    """Make the user's own data set read from a cache. Returns the way back, or None if it is of another kind."""
    folders = _folders_in(dataset)
    if folders is None:
        return None
    with contextlib.ExitStack() as undo:
        for folder in folders:
            if folder.samples and not isinstance(folder.loader, _CachedLoader):
                folder.loader = _cached_loader(folder, mode)
                undo.callback(_stop_caching, folder)
        return undo.pop_all().close


def _stop_caching(folder: DatasetFolder) -> None:
    if isinstance(folder.loader, _CachedLoader):  # unless the user has set another loader since
        folder.loader = folder.loader.original


def _folders_in(dataset: Dataset[Any]) -> list[DatasetFolder] | None:
    if isinstance(dataset, DatasetFolder):
        return [dataset]
    if isinstance(dataset, Subset):
        return _folders_in(dataset.dataset)
    if not isinstance(dataset, ConcatDataset):
        return None
    parts = [_folders_in(part) for part in dataset.datasets]
    return None if None in parts else [folder for part in parts for folder in part or ()]


def _cached_loader(folder: DatasetFolder, mode: str) -> _CachedLoader:
    paths = [path for path, _ in folder.samples]

    def load(i: int) -> Record:
        return _record(folder.loader(paths[i]))

    sample = [load(i) for i in range(0, len(paths), -(-len(paths) // _SIZE_SAMPLE))]
    size = int(np.mean([array.nbytes for array, _ in sample]) * len(paths))
    if not np.array_equal(load(0)[0], sample[0][0], equal_nan=sample[0][0].dtype.kind == "f"):
        raise Unsupported(f"cache={mode} would freeze the randomness in the data set's loader. Move it to transform.")
    stats = digest([(path, (stat := os.stat(path)).st_size, stat.st_mtime_ns) for path in paths])
    # The loader's settings can live anywhere, so what it returns is part of the key too.
    output = digest([(array.shape, tag, array.ravel()[::97].tolist()) for array, tag in sample])
    name = [os.path.realpath(folder.root), len(paths), _source(folder.loader)]
    records = open_cache(mode, name, [stats, output], len(paths), load, size)
    return _CachedLoader(records, {path: i for i, path in enumerate(paths)}, folder.loader)


def _source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except (OSError, TypeError):
        return getattr(function, "__qualname__", type(function).__qualname__)


def _record(sample: Any) -> Record:
    if isinstance(sample, Image.Image) and sample.mode not in ("P", "PA", "1"):
        return np.asarray(sample), f"image {sample.mode}"
    if type(sample) is torch.Tensor and sample.dtype != torch.bfloat16:
        return sample.numpy(), "tensor"
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "biufc":
        return sample, "array"
    raise Unsupported(
        f"cache holds images, arrays and tensors, and the data set's loader returns {type(sample).__name__}. "
        "Use cache=none, or return one of those."
    )
