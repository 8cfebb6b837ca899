"""Choose how to cache a user's dataset: its samples if they are fixed, and else the images that it decodes.

A few samples are read to see which would help. Neither cache relies on that to be right.
"""

import contextlib
import functools
import inspect
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from trainperf._utils.optional import PIL, np
from trainperf._utils.rng import preserve_rng
from trainperf.data.cache.dependencies import LIBRARIES
from trainperf.data.cache.images import ImageCache, describe_steps, fixed_steps
from trainperf.data.cache.log import Records, open_log
from trainperf.data.cache.samples import NotCacheable, SampleCache
from trainperf.data.cache.state import DatasetState
from trainperf.data.fallback import watch_fallback
from trainperf.data.loader.reader import BatchReader, DatasetCache
from trainperf.data.probing import probe_indices, run_in_workers, sampled_indices
from trainperf.data.transforms.fusion import FusedBatch, FusionOptions
from trainperf.data.transforms.parse import steps_of
from trainperf.errors import NoEffect

_PROBE_SAMPLES = 8
_CHUNK_SAMPLES = 64
_CHEAP_FINGERPRINT_SECONDS = 0.05
_fills_at_once = False


def fill_caches_before_training() -> None:
    """For a trial: it is too short to reach the later epochs, whose speed it is to report."""
    global _fills_at_once
    _fills_at_once = True


def fills_at_once() -> bool:
    return _fills_at_once


@dataclass
class _Choice:
    holds_samples: bool
    bytes_per_sample: float
    content: Any = None  # the cache is started anew when this changes
    why_not_samples: str | None = None


def open_dataset_cache(
    loader: DataLoader[Any], mode: str, purpose: Any, fuses: bool
) -> tuple[DatasetCache, str | None]:
    """The cache, which fills as the loader reads, and a note for the user if it saves only the decoding.

    `purpose` is plain data that tells this loader from others on the same dataset.
    """
    dataset, name = loader.dataset, type(loader.dataset).__name__
    if not hasattr(dataset, "__len__") or not len(dataset):
        raise NoEffect(f"{name} has no length")
    keys = probe_indices(loader, _PROBE_SAMPLES)
    (choice,) = run_in_workers(loader, functools.partial(_choose, dataset, fuses, loader.batch_size or 1), [keys])
    if isinstance(choice, str):
        raise NoEffect(choice)
    size = int(choice.bytes_per_sample * len(sampled_indices(loader)))
    records = open_log(mode, _cache_name(dataset, [purpose, choice.holds_samples]), choice.content, size)
    cache = SampleCache(dataset, records) if choice.holds_samples else ImageCache(records)
    if _fills_at_once:
        _fill(loader, cache, keys)
    note = choice.why_not_samples and f"Only the decoded files are cached, since {name} {choice.why_not_samples}."
    return cache, note


def why_not_cached(dataset: Any, fuses: bool, keys: Sequence[int]) -> str | None:
    """Why a cache would have no effect. `keys` is a batch."""
    choice = _choose(dataset, fuses, len(keys), keys[:_PROBE_SAMPLES])
    return choice if isinstance(choice, str) else None


def _choose(dataset: Any, fuses: bool, batch_size: int, keys: Sequence[int]) -> _Choice | str:
    """A choice, or else why there is none."""
    if not np:
        return "numpy is not installed"
    reader = BatchReader(dataset, collates=False, cache=(images := ImageCache(Records())))
    pipelines, name = reader.pipelines(), type(dataset).__name__
    if reader.transforms.has_memo:
        return f"{name} has an lru_cache of its own"
    with preserve_rng(holders=[dataset]), watch_fallback():
        # Fused transforms want the images in uint8, which also take a quarter of the space.
        is_fused = fuses and pipelines and _is_fused(dataset, keys)
        samples = "has its transforms fused" if is_fused else _try_samples(dataset, batch_size, keys)
        if not isinstance(samples, str):
            return samples
        with contextlib.suppress(Exception):  # the training will meet the error, if it reads this sample
            reader.read(keys)
    if not images.misses:
        return f"{name} decodes no JPEG or PNG with Pillow or OpenCV, and its samples cannot be kept, as it {samples}"
    heads = [describe_steps(fixed_steps(steps_of(slot.get()))) for slot in pipelines]
    content = [PIL.__version__ or None, _versions("torchvision"), heads]
    return _Choice(False, images.records.bytes_added / len(keys), content, None if pipelines else samples)


def _is_fused(dataset: Any, keys: Sequence[int]) -> bool:
    fused = FusedBatch(FusionOptions())
    with contextlib.suppress(Exception):
        BatchReader(dataset, collates=False).read_fused(keys[:2], fused)
    return bool(fused.pending)


def _try_samples(dataset: Any, batch_size: int, keys: Sequence[int]) -> _Choice | str:
    cache = SampleCache(dataset, Records())
    try:
        cache.read(keys[:1])
        cache.records, start = Records(), time.perf_counter()
        cache.read(keys)
    except NotCacheable as reason:
        return str(reason)
    except Exception as error:
        return f"raised {error!r:.100}"
    if cache.refusal:
        return cache.refusal
    read_seconds, start = time.perf_counter() - start, time.thread_time()
    version = DatasetState(dataset).version
    state_seconds = time.thread_time() - start
    batch_seconds = (read_seconds - 3 * state_seconds) * batch_size / len(keys)
    if state_seconds > max(_CHEAP_FINGERPRINT_SECONDS, batch_seconds / 2):
        return "holds more data than can be checked for changes at each batch"
    # Where a sandbox has replaced `os.stat`, a look for a file is not seen, so a real run must not get those samples.
    content = [sys.version, _versions(*LIBRARIES), version, cache.code_files, inspect.isbuiltin(os.stat)]
    return _Choice(True, cache.records.bytes_added / len(keys), content)


def _versions(*libraries: str) -> list[Any]:
    return [getattr(sys.modules.get(name), "__version__", None) for name in libraries]


def _fill(loader: DataLoader[Any], cache: DatasetCache, probes: list[int]) -> None:
    """Read every sample in use, unless an earlier trial has, and the probes are still there."""
    indices = sampled_indices(loader).tolist()
    read = functools.partial(_count_misses, BatchReader(loader.dataset, collates=False, cache=cache))
    if cache.records.get("filled", indices) is not None and not sum(run_in_workers(loader, read, [probes])):
        return
    chunks = [indices[start : start + _CHUNK_SAMPLES] for start in range(0, len(indices), _CHUNK_SAMPLES)]
    sum(run_in_workers(loader, read, chunks))
    cache.records.put("filled", indices, b"yes")


def _count_misses(reader: BatchReader, keys: Sequence[int]) -> int:
    assert reader.cache
    before = reader.cache.misses
    with preserve_rng(holders=[reader.dataset]), watch_fallback(), contextlib.suppress(Exception):
        reader.read(keys)
    return reader.cache.misses - before


def _cache_name(dataset: Any, purpose: Any) -> list[Any]:
    """It stays the same when files are added or code is edited, so that the new cache replaces the old one."""
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    try:
        source = os.path.realpath(inspect.getfile(type(dataset)))
    except (OSError, TypeError):
        source = ""
    paths = (value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, str | os.PathLike))
    folder = next((os.path.realpath(path) for path in paths if os.path.isdir(path)), os.getcwd())
    return [f"{type(dataset).__name__} in {folder}", source, purpose]
