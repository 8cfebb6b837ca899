"""Keep a data set's samples as they are ahead of their first random operation."""

import contextlib
import functools
import hashlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL
import torch
import torchvision
from torch.utils.data import DataLoader

from trainperf.data.cache import Record, Records, open_records
from trainperf.data.loader.albumentations import is_albumentations
from trainperf.data.loader.comparing import difference
from trainperf.data.loader.cutting import Cuts, NotFixed
from trainperf.data.loader.dataset_cache import CHUNK, DatasetCache, Runner, cache_name, read_as_written, shared_flag
from trainperf.data.loader.randomness import RandomStates
from trainperf.data.loader.run_in_workers import apart, keys_in_use, spread
from trainperf.data.loader.slots import Slot
from trainperf.data.loader.state import State
from trainperf.data.loader.stored import fixed_part, from_bytes, to_bytes
from trainperf.data.loader.watching import files_are_unchanged, files_named, files_record, watching
from trainperf.data.shares import chunks
from trainperf.errors import Unsupported

_VERSION = 1  # of what `stored` writes
_PROBES = 8
# A coin that is tossed by means that cannot be watched passes this many second reads once in 65,000 times.
_SECOND_READS = 16
_FAR_AHEAD = 10**9


@dataclass
class _Plan:
    heads: dict[int, int] = field(default_factory=dict)
    presizes: bool = True
    # The paths of the data set's parts that a read changes, such as counters, and of those that it only sets up.
    changing: list[str] = field(default_factory=list)
    set_up: list[str] = field(default_factory=list)
    opened: list[str] = field(default_factory=list)
    bytes_each: float = 0
    failure: Exception | None = None


@dataclass(eq=False)
class SampleCache(DatasetCache):
    """Its last record lists the files that the samples came from."""

    cuts: Cuts
    records: Records | None
    keys: np.ndarray
    ignored: list[str]
    is_stale: torch.Tensor
    _replaced: dict[int, tuple[Any, int]] = field(default_factory=dict)

    _state: State | None = None

    def start_watching(self) -> None:
        self._state, self._heads = self.state(), self._current_heads()

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker's copy cannot change under it."""
        return vars(self) | {"_state": None, "_replaced": {}}

    def state(self, also_ignored: Sequence[str] = ()) -> State:
        """Of each transform that is cut, only the head counts."""
        for number in self.cuts.heads:  # a transform that was swapped out may still be held somewhere
            transform = self.cuts.slots[number].get()
            self._replaced[id(transform)] = transform, number
        # What albumentations' steps hold changes with each call. They print their settings.
        heads = {n: [repr(s) if is_albumentations(s) else s for s in self.cuts.head(n)] for n in self.cuts.heads}
        instead = {key: heads[number] for key, (transform, number) in self._replaced.items() if callable(transform)}
        return State(self.cuts.dataset, instead, {*self.ignored, *also_ignored})

    def _current_heads(self) -> list[Any]:
        return [step for number in self.cuts.heads for step in self.cuts.head(number)]

    def change(self, thorough: bool) -> str | None:
        if self._state is None or self.is_stale:
            return None
        assert self.records is not None
        heads = self._current_heads()
        if not thorough and self._state.looks_unchanged() and list(map(id, heads)) == list(map(id, self._heads)):
            return None
        state = self.state()
        changed = self._state.differences(state)
        if not changed and thorough and not files_are_unchanged(self.records[len(self.keys)]):
            changed = ["one of its files"]
        self._state, self._heads = state, heads
        return self.give_up(f"{changed[0]} has changed") if changed else None

    def give_up(self, why: str) -> str:
        self.is_stale.fill_(True)
        return f"The cache is no longer used, since {why}."

    def read(self, keys: Sequence[Any], runner: Runner | None = None) -> Any:
        positions = None if self.is_stale else self._positions(keys)
        if positions is None:
            return read_as_written(self.cuts.dataset, keys)
        assert self.records is not None
        tails = self.cuts.tails(runner)
        return [from_bytes(self.records[position][0], tails) for position in positions]

    def _positions(self, keys: Sequence[Any]) -> list[int] | None:
        try:
            wanted = np.array(list(map(operator.index, keys)))
        except TypeError:
            return None
        positions = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        return positions.tolist() if (self.keys[positions] == wanted).all() else None


def open_sample_cache(loader: DataLoader[Any], mode: str, purpose: Any, keeps_bytes: bool) -> SampleCache:
    """Raises NotFixed where whole samples cannot be kept. The random generators are left as they were."""
    cuts, keys = Cuts(loader.dataset), keys_in_use(loader)
    (plan,) = apart(loader, functools.partial(_plan, cuts, keeps_bytes), [spread(loader.dataset, keys, _PROBES)])
    if plan.failure:
        raise plan.failure
    cuts.heads, cuts.presizes = plan.heads, plan.presizes
    cache = SampleCache(cuts, None, keys, plan.changing, shared_flag(loader))
    state, record = cache.state(plan.set_up), functools.partial(_record, cuts)
    again = np.resize(spread(loader.dataset, keys, _SECOND_READS), _SECOND_READS).tolist()

    def agrees(records: Records) -> bool:
        fresh, _ = _raised(*apart(loader, record, [again]))
        return _agree(cuts, (records[position][0] for position in np.searchsorted(keys, again).tolist()), fresh)

    was_filled = False

    def fill() -> Iterator[Record]:
        nonlocal was_filled
        was_filled, paths = True, dict.fromkeys([*files_named(state.named), *plan.opened])
        for result in apart(loader, record, list(chunks(keys.tolist(), CHUNK))):
            records, opened = _raised(result)
            paths |= dict.fromkeys(opened)
            yield from ((_array(stored), "") for stored in records)
        yield files_record(paths)

    def is_current(records: Records) -> bool:
        return files_are_unchanged(records[len(keys)]) and agrees(records)

    versions = [_VERSION, torchvision.__version__, PIL.__version__]
    content = [versions, state.digests, list(cuts.heads.items()), hashlib.sha256(keys.tobytes()).hexdigest()]
    name = cache_name(loader, state, [purpose, keeps_bytes])
    cache.records = open_records(mode, name, content, fill, int(plan.bytes_each * len(keys)), is_current)
    if was_filled and not agrees(cache.records):
        cache.records.discard()
        raise NotFixed("gives other values each time that a sample is read")
    return cache


def _array(stored: bytes) -> np.ndarray:
    return np.frombuffer(stored, np.uint8)


def _record(cuts: Cuts, keys: Sequence[int]) -> Any:
    """A refusal is returned, since DataLoader would turn one that a worker raises into a traceback."""
    try:
        return cuts.record(keys)
    except NotFixed as refusal:
        return refusal


def _raised(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


def _plan(cuts: Cuts, keeps_bytes: bool, keys: Sequence[int]) -> _Plan:
    before, states = State(cuts.dataset), RandomStates([cuts.dataset])
    try:
        with watching() as watch:
            try:
                records = _tried(cuts, keeps_bytes, keys, states)
            except NotFixed:
                # With no cut that is not needed: a fixed transform can be kept with whatever follows it.
                cuts.presizes = False
                records = _tried(cuts, False, keys, states)
        changed = before.differences(State(cuts.dataset))
        _try_counters(cuts, keys, records, [before.places[path][0] for path in changed if path in before.places])
    except (NotFixed, Unsupported) as refusal:
        return _Plan(failure=refusal)
    except Exception as error:
        return _Plan(failure=NotFixed(f"raised {error!r:.100} as a few samples were read and stored"))
    finally:
        states.restore()
    was_unset = {path for path, (_, value) in before.places.items() if value is None}
    set_up = [path for path in changed if path in was_unset or path not in before.digests]
    changing = [path for path in changed if path not in set_up]
    bytes_each = float(np.mean(list(map(len, records))))
    return _Plan(cuts.heads, cuts.presizes, changing, set_up, list(watch.paths), bytes_each)


def _try_counters(cuts: Cuts, keys: Sequence[int], records: list[bytes], changed: list[Slot]) -> None:
    """A count of reads stands still under a cache, so the samples must be the same when it is far ahead."""
    counters = [slot for slot in changed if type(slot.get()) is int]
    if not counters:
        return
    with contextlib.ExitStack() as undo:
        for slot in counters:
            undo.callback(slot.set, slot.get())
            slot.set(slot.get() + _FAR_AHEAD)
        later, _ = cuts.record(keys)
    if not _agree(cuts, map(_array, records), later):
        raise NotFixed("counts its reads, and gives other samples as the count grows")


def _agree(cuts: Cuts, stored: Iterable[np.ndarray], fresh: list[bytes]) -> bool:
    numbers, pairs = list(cuts.heads), zip(stored, map(_array, fresh), strict=True)
    return not any(difference(fixed_part(old, numbers), fixed_part(new, numbers)) for old, new in pairs)


def _tried(cuts: Cuts, keeps_bytes: bool, keys: Sequence[int], states: RandomStates) -> list[bytes]:
    """Cut the data set, and see that a stored sample with its tails is what the data set gives under the same seed."""
    cuts.find(keys, keeps_bytes)
    records, _ = cuts.record(keys)

    def under_the_seed(read: Any) -> Any:
        states.restore()
        return from_bytes(_array(to_bytes([], read())), {})  # in the one form, such as for images

    def as_written() -> Any:
        return under_the_seed(lambda: read_as_written(cuts.dataset, keys))

    expected = as_written()
    differs = difference(expected, under_the_seed(lambda: [from_bytes(_array(r), cuts.tails()) for r in records]))
    # A tail with randomness that no seed reaches differs from itself too. The second reads prove the rest fixed.
    if differs and not (cuts.heads and difference(expected, as_written())):
        raise NotFixed(f"gives {differs} when a sample is read again")
    return records
