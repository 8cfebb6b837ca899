"""Cache a dataset's samples as they are before their first random operation."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from torch.utils.data import DataLoader

from trainperf._utils.crawl import Slot
from trainperf._utils.fingerprint import digest
from trainperf._utils.rng import RNGState, preserve_rng
from trainperf.data.cache.base import PROBE_SAMPLES, DatasetCache, Fuse, cache_name, read_in_chunks
from trainperf.data.cache.dependencies import file_manifest, files_among, files_are_unchanged, track_dependencies
from trainperf.data.cache.serialize import deserialize, deserialize_without_tails, serialize
from trainperf.data.cache.split import NotCacheable, SplitDataset, is_albumentations
from trainperf.data.cache.store import RecordFile, open_store
from trainperf.data.compare import difference
from trainperf.data.dataset_state import DatasetState
from trainperf.data.probing import probe_indices, read_samples, run_in_workers, sampled_indices
from trainperf.errors import Unsupported

_VERSION = 2  # of what `serialize` writes
# A coin toss that we cannot observe passes this many repeated reads once in 65,000 times.
_REPEATED_READS = 16
_COUNTER_JUMP = 10**9


class SampleCache(DatasetCache):
    """`records` has one record for each of the `indices`, and then the manifest of the files that they came from."""

    records: RecordFile

    def __init__(self, split: SplitDataset, indices: np.ndarray, ignored: list[str], has_workers: bool) -> None:
        self.split, self.indices, self._ignored = split, indices, ignored
        flag = torch.zeros((), dtype=torch.bool)
        self.is_stale = flag.share_memory_() if has_workers else flag
        self._transforms: dict[int, tuple[Any, int]] = {}  # by id: each one that has been in a slot, and its number
        self._state: DatasetState | None = None
        self._head_steps: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker does not watch: nothing else can change its copy of the dataset."""
        return vars(self) | {"_state": None, "_transforms": {}}

    def read(self, keys: Sequence[Any], fuse: Fuse | None = None) -> Any:
        positions = None if self.is_stale else self._positions(keys)
        if positions is None:
            return read_samples(self.split.dataset, keys)
        tails = self.split.tails(fuse)
        return [deserialize(self.records[position], tails) for position in positions]

    def start_watching(self) -> None:
        self._state, self._head_steps = self.dataset_state(), self._current_head_steps()

    def check(self, thorough: bool) -> str | None:
        before = self._state
        if before is None or self.is_stale:
            return None
        has_same_heads = list(map(id, self._current_head_steps())) == list(map(id, self._head_steps))
        if not thorough and has_same_heads and before.looks_unchanged():
            return None
        self.start_watching()
        assert self._state
        changed = before.differences(self._state)
        if not changed and thorough and not files_are_unchanged(self.records[-1]):
            changed = ["one of its files"]
        if changed:
            self.is_stale.fill_(True)
        return changed[0] if changed else None

    def dataset_state(self, also_ignored: Sequence[str] = ()) -> DatasetState:
        """Of a transform with a random tail, only the head counts."""
        heads = {}
        for number in self.split.head_lengths:
            transform = self.split.slots[number].get()
            self._transforms[id(transform)] = transform, number  # once replaced, it may still be held elsewhere
            # albumentations' steps change with each call, but their repr shows only their options.
            heads[number] = [repr(step) if is_albumentations(step) else step for step in self.split.head(number)]
        substitutes = {key: heads[number] for key, (value, number) in self._transforms.items() if callable(value)}
        return DatasetState(self.split.dataset, substitutes, {*self._ignored, *also_ignored})

    def _current_head_steps(self) -> list[Any]:
        return [step for number in self.split.head_lengths for step in self.split.head(number)]

    def _positions(self, keys: Sequence[Any]) -> list[int] | None:
        """None unless every key is cached."""
        try:
            wanted = np.array(list(map(operator.index, keys)))
        except TypeError:
            return None
        positions = np.searchsorted(self.indices, wanted).clip(max=len(self.indices) - 1)
        return positions.tolist() if (self.indices[positions] == wanted).all() else None


def open_sample_cache(loader: DataLoader[Any], mode: str, purpose: Any, keep_uint8: bool) -> SampleCache:
    """Raises NotCacheable if whole samples cannot be cached. The random generators are left as they were."""
    split, indices = SplitDataset(loader.dataset), sampled_indices(loader)
    probe = _run_once(loader, functools.partial(_probe, split, keep_uint8), probe_indices(loader, PROBE_SAMPLES))
    split.head_lengths, split.caches_albumentations_resize = probe.head_lengths, probe.caches_albumentations_resize
    cache = SampleCache(split, indices, probe.changed_by_reads, loader.num_workers > 0)
    state = cache.dataset_state(probe.set_by_first_read)
    repeated = np.resize(probe_indices(loader, _REPEATED_READS), _REPEATED_READS).tolist()
    was_filled = False

    def fill() -> Iterator[bytes | np.ndarray]:
        nonlocal was_filled
        was_filled, paths = True, dict.fromkeys([*files_among(state.possible_paths), *probe.files])
        for records, files in map(
            _raise_refusal, read_in_chunks(loader, functools.partial(_catch_refusal, split.record))
        ):
            paths |= dict.fromkeys(files)
            yield from records
        yield file_manifest(paths)

    def matches_fresh_reads(records: RecordFile) -> bool:
        stored = (records[position] for position in np.searchsorted(indices, repeated).tolist())
        return _are_equal(split, stored, _run_once(loader, split.record, repeated)[0])

    versions = [_VERSION, torchvision.__version__, PIL.__version__]
    cache.records = open_store(
        mode,
        name=cache_name(loader, state, [purpose, keep_uint8]),
        content=[versions, state.fingerprints, list(split.head_lengths.items()), digest(indices.tobytes())],
        fill=fill,
        size=int(probe.bytes_per_sample * len(indices)),
        is_current=lambda records: files_are_unchanged(records[-1]) and matches_fresh_reads(records),
    )
    if was_filled and not matches_fresh_reads(cache.records):
        cache.records.discard()
        raise NotCacheable("gives other values each time that a sample is read")
    return cache


@dataclass
class _ProbeResult:
    head_lengths: dict[int, int]
    caches_albumentations_resize: bool
    # Paths in a DatasetState: of what each read changes, such as a counter, and of what is only set up lazily.
    changed_by_reads: list[str]
    set_by_first_read: list[str]
    files: list[str]
    bytes_per_sample: float


def _probe(split: SplitDataset, keep_uint8: bool, keys: Sequence[int]) -> _ProbeResult:
    """Find the heads on a few samples, and check that caching these samples would not change them."""
    before = DatasetState(split.dataset)
    with preserve_rng(holders=[split.dataset]) as rng:
        try:
            with track_dependencies() as dependencies:
                try:
                    records = _record_and_compare(split, keep_uint8, keys, rng)
                except NotCacheable:
                    # Split only where randomness demands it: the dataset may use what a deterministic step returns.
                    split.caches_albumentations_resize = False
                    records = _record_and_compare(split, False, keys, rng)
            changed = before.differences(DatasetState(split.dataset))
            _check_counters(split, keys, records, [before.slots[path][0] for path in changed if path in before.slots])
        except (NotCacheable, Unsupported):
            raise
        except Exception as error:
            raise NotCacheable(f"raised {error!r:.100} while a few samples were read and stored") from None
    was_none = {path for path, (_, value) in before.slots.items() if value is None}
    set_up = [path for path in changed if path in was_none or path not in before.fingerprints]
    return _ProbeResult(
        split.head_lengths,
        split.caches_albumentations_resize,
        changed_by_reads=[path for path in changed if path not in set_up],
        set_by_first_read=set_up,
        files=list(dependencies.paths),
        bytes_per_sample=float(np.mean(list(map(len, records)))),
    )


def _record_and_compare(split: SplitDataset, keep_uint8: bool, keys: Sequence[int], rng: RNGState) -> list[bytes]:
    """A stored sample with its tails applied must equal what the dataset gives under the same seed."""
    split.find_heads(keys, keep_uint8)
    records, _ = split.record(keys)

    def seeded(read: Callable[[], Any]) -> Any:
        rng.restore()
        return deserialize(serialize(read()))  # so that both sides have the same classes, such as for images

    read_original = functools.partial(read_samples, split.dataset, keys)
    expected = seeded(read_original)
    mismatch = difference(expected, seeded(lambda: [deserialize(record, split.tails()) for record in records]))
    # A tail whose randomness no seed controls differs from itself too. The repeated reads then check the heads.
    if mismatch and not (split.head_lengths and difference(expected, seeded(read_original))):
        raise NotCacheable(f"gives {mismatch} when a sample is read again")
    return records


def _check_counters(split: SplitDataset, keys: Sequence[int], records: list[bytes], changed: list[Slot]) -> None:
    """A cache stops any counter of reads, so the samples must be the same when it is far ahead."""
    counters = [slot for slot in changed if type(slot.get()) is int]
    if not counters:
        return
    with contextlib.ExitStack() as undo:
        for slot in counters:
            undo.callback(slot.set, slot.get())
            slot.set(slot.get() + _COUNTER_JUMP)
        later, _ = split.record(keys)
    if not _are_equal(split, records, later):
        raise NotCacheable("counts its reads, and gives other samples as the count grows")


def _are_equal(split: SplitDataset, first: Iterable[Any], second: Iterable[Any]) -> bool:
    load = functools.partial(deserialize_without_tails, tails=split.head_lengths)
    return not any(difference(load(a), load(b)) for a, b in zip(first, second, strict=True))


def _run_once(loader: DataLoader[Any], function: Callable[[Any], Any], keys: list[int]) -> Any:
    return _raise_refusal(*run_in_workers(loader, functools.partial(_catch_refusal, function), [keys]))


def _catch_refusal(function: Callable[[Any], Any], keys: Sequence[int]) -> Any:
    """Return the error, since DataLoader would put a traceback into the message of one that a worker raises."""
    try:
        return function(keys)
    except (NotCacheable, Unsupported) as refusal:
        return refusal


def _raise_refusal(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result
