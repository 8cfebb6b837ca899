"""Fetch batches in place of the user's dataset: by a fast path while that passes its checks, and else as written."""

import contextlib
import multiprocessing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, default_collate

from trainperf._utils.rng import RNGState
from trainperf.data.fallback import watch_fallback
from trainperf.data.loader import in_memory
from trainperf.data.loader.context import CPU
from trainperf.data.loader.reader import BatchReader, Collated
from trainperf.data.loader.sample_guard import SharedSchedule, find_difference
from trainperf.data.loader.strategy import FetchStrategy, choose_for_loader, choose_strategy
from trainperf.data.probing import read_samples
from trainperf.data.proxy import Proxy
from trainperf.data.read_effects import PROBE_BYTES, StateSnapshot, preserve_dataset
from trainperf.data.transforms.dali_backend import DaliBackend
from trainperf.data.transforms.fusion import FusedBatch
from trainperf.errors import describe_error

FAST_PATHS = ("cache", "transforms")


class Fetcher:
    """It is copied into each worker. `report(key, reason)` is called in the training process when a fast path ends."""

    def __init__(self, reader: BatchReader, report: Callable[[str, str], None], is_guarded: bool = True) -> None:
        self.reader, self._report = reader, report
        self.strategy = FetchStrategy()
        self.fuses = False
        self._dali: DaliBackend | None = None
        self._checked: list[Any] = []  # the `_signature` for which the strategy was chosen
        self._schedule = SharedSchedule() if is_guarded else None
        self._is_off = multiprocessing.RawArray("b", len(FAST_PATHS))  # shared with the workers
        self._unreported: dict[str, str] = {}
        self._state: tuple[StateSnapshot, RNGState] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_report": None, "_dali": None, "_state": None}

    def enable_fusion(self, loader: DataLoader[Any], dali: DaliBackend | None) -> None:
        """Choose a strategy now, and again whenever the dataset's transforms are replaced."""
        self.fuses, self._dali = True, dali
        self._adopt(choose_for_loader(loader, self.reader, dali))

    def switch_off(self, key: str) -> None:
        """In all processes, from their next batch on."""
        self._is_off[FAST_PATHS.index(key)] = True
        self._follow_switches()

    def loader_changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """The attributes with which the loader must start an iterator that reads through this object."""
        if loader.dataset is not self.reader.dataset:  # a hook has replaced it
            return {}
        self.reader.collates = loader.collate_fn is default_collate
        dataset = _FetchingDataset(loader.dataset, self.fetch)
        return {"dataset": dataset} | ({"collate_fn": collate_if_needed} if self.reader.collates else {})

    def with_reports(self, collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """A collate function that sends along what was switched off. Its batches must pass through `receive`."""
        return _ReportingCollate(collate, self)

    def receive(self, batch: Any) -> Any:
        if type(batch) is not _Reported:
            return batch
        for key, reason in batch.switched_off.items():
            self._report(key, reason)
        return batch.batch

    def take_reports(self) -> dict[str, str]:
        reports, self._unreported = self._unreported, {}
        return reports

    def start_epoch(self, loader: DataLoader[Any]) -> None:
        """In the training process. Look for new transforms, and for what the workers have added to the cache."""
        self._follow_switches()
        self._state = None
        if self._schedule:
            self._schedule.catch_up()
        try:
            self.reader.transforms.refresh()
            if self.reader.cache:
                self.reader.cache.refresh()
            if self._needs_check():
                self._adopt(choose_for_loader(loader, self.reader, self._dali))
        except Exception as error:
            self._give_up(dict.fromkeys(self._in_use(), f"checking the dataset raised {describe_error(error)}"))
        self.receive(_Reported(None, self.take_reports()))

    def fetch(self, keys: Sequence[Any]) -> Any:
        """A `Collated` batch, or a list of samples. This is where `transforms=fused` and `cache` act."""
        self._follow_switches()
        if self.fuses or self.reader.cache:
            with contextlib.suppress(Exception):  # the original then raises or recovers, as the user expects
                self._check(keys)
                if self._in_use() and (batch := self._fetch_fast(keys)) is not None:
                    return batch
        return read_samples(self.reader.dataset, keys)

    def _check(self, keys: Sequence[Any]) -> None:
        if self._needs_check():
            self._state = None
            with preserve_dataset(self.reader.dataset):
                self._adopt(choose_strategy(self.reader, keys))
        if self._schedule and self._schedule.is_due():
            # The cache alone comes first, so that the setting at fault is the one that ends.
            for key in self._in_use():
                read = self.reader.read if key == "cache" else self._read_fast
                state = StateSnapshot({"dataset": self.reader.dataset}, PROBE_BYTES)
                if reason := find_difference(self.reader, read, keys, state, self._saved_state()[1]):
                    self._give_up({key: reason})

    def _fetch_fast(self, keys: Sequence[Any]) -> Any:
        """None if the batch is to be read the original way. Then everything is as it was before."""
        if self.strategy.indexes_batch and in_memory.is_in_memory(self.reader.dataset):  # it has nothing to take back
            return self._read_fast(keys)
        state, rng = self._saved_state()
        if reason := state.why_not_restorable():
            self._give_up(dict.fromkeys(self._in_use(), reason))
            return None
        with watch_fallback() as fallback, contextlib.suppress(Exception):
            batch = self._read_fast(keys)
            if not fallback.is_needed:
                return batch
        state.restore()
        rng.restore()
        self._give_up(fallback.switched_off)
        return None

    def _read_fast(self, keys: Sequence[Any]) -> Any:
        reader = self.reader
        if self.strategy.indexes_batch and in_memory.is_in_memory(reader.dataset):
            return Collated(in_memory.fetch_batch(reader.dataset, keys))
        options = self.strategy.fusion
        return reader.read_fused(keys, FusedBatch(options)) if options else reader.read(keys)

    def _saved_state(self) -> tuple[StateSnapshot, RNGState]:
        """As it is now. The dataset is searched once in an epoch."""
        if self._state is None:
            self._state = StateSnapshot({"dataset": self.reader.dataset}), RNGState(CPU, [self.reader.dataset])
        state, rng = self._state
        state.save()
        return state, rng.current()

    def _in_use(self) -> list[str]:
        return [key for key, is_on in zip(FAST_PATHS, (self.reader.cache, self.strategy.is_fast), strict=True) if is_on]

    def _give_up(self, reasons: dict[str, str]) -> None:
        for key, reason in reasons.items():
            self._unreported.setdefault(key, reason)
            self.switch_off(key)

    def _follow_switches(self) -> None:
        cache_is_off, fusion_is_off = self._is_off
        if cache_is_off:
            self.reader.cache = None
        if fusion_is_off and self.fuses:
            self.fuses, self.strategy = False, FetchStrategy()

    def _signature(self) -> list[Any]:
        return [self.reader.collates, *self.reader.steps()]

    def _needs_check(self) -> bool:
        return self.fuses and list(map(id, self._signature())) != list(map(id, self._checked))

    def _adopt(self, strategy: FetchStrategy) -> None:
        was_fast = self.strategy.is_fast
        self.strategy, self._checked = strategy, self._signature()
        if was_fast and not strategy.is_fast:
            self._give_up({"transforms": f"the dataset has changed, and now {strategy.reason}"})


class _FetchingDataset(Proxy):
    def __getitems__(self, keys: Sequence[Any]) -> Any:
        return self._function(keys)


class _Reported(NamedTuple):  # a tuple, so that DataLoader pins the memory of what it holds
    batch: Any
    switched_off: dict[str, str]


@dataclass
class _ReportingCollate:
    collate: Callable[[Any], Any]
    fetcher: Fetcher

    def __call__(self, samples: Any) -> Any:
        batch, reports = self.collate(samples), self.fetcher.take_reports()
        return _Reported(batch, reports) if reports else batch


def collate_if_needed(samples: Any) -> Any:
    """Takes the place of `default_collate`."""
    return samples.batch if type(samples) is Collated else default_collate(samples)
