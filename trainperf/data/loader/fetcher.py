"""Fetch batches in place of the user's dataset: by a fast path while that passes its checks, and else as written."""

import contextlib
import multiprocessing
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import DataLoader, default_collate

from trainperf._utils.rng import RNGState
from trainperf.data.fallback import watch_fallback
from trainperf.data.loader import in_memory
from trainperf.data.loader.context import CPU
from trainperf.data.loader.reader import BatchReader, Collated
from trainperf.data.loader.sample_guard import SAMPLES, SharedSchedule, find_difference
from trainperf.data.loader.strategy import FetchStrategy, choose_for_loader, choose_strategy
from trainperf.data.probing import read_samples
from trainperf.data.proxy import Proxy
from trainperf.data.read_effects import GUARD_BYTES, StateSnapshot, preserve_dataset
from trainperf.data.transforms.dali_backend import DaliBackend
from trainperf.data.transforms.fusion import FusedBatch
from trainperf.errors import describe_error

FAST_PATHS = ("cache", "transforms")
_REASON_BYTES = 500


class Fetcher:
    """It is copied into each worker. `report(key, reason)` is called in the training process when a fast path ends."""

    def __init__(self, reader: BatchReader, report: Callable[[str, str], None], is_guarded: bool = True) -> None:
        self.reader, self._report = reader, report
        self.strategy = FetchStrategy()
        self.fuses = False
        self._dali: DaliBackend | None = None
        self._checked: list[Any] = []  # the `_signature` for which the strategy was chosen
        self._schedule = SharedSchedule() if is_guarded else None
        # Why each fast path has ended, in memory that the workers share.
        self._reasons: dict[str, Any] = {key: multiprocessing.RawArray("c", _REASON_BYTES) for key in FAST_PATHS}
        self._reported: set[str] = set()
        self._state: tuple[StateSnapshot, RNGState] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_report": None, "_dali": None, "_state": None}

    def enable_fusion(self, loader: DataLoader[Any], dali: DaliBackend | None) -> None:
        """Choose a strategy now, and again whenever the dataset's transforms are replaced."""
        self.fuses, self._dali = True, dali
        self._adopt(choose_for_loader(loader, self.reader, dali))

    def switch_off(self, key: str) -> None:
        """For the ledger, which knows the reason already."""
        self._reported.add(key)
        self.give_up({key: "it was switched off"})

    def loader_changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """The attributes with which the loader must start an iterator that reads through this object."""
        if loader.dataset is not self.reader.dataset:  # a hook has replaced it
            return {}
        self.reader.collates = loader.collate_fn is default_collate
        dataset = _FetchingDataset(loader.dataset, self.fetch)
        return {"dataset": dataset} | ({"collate_fn": collate_if_needed} if self.reader.collates else {})

    def give_up(self, reasons: dict[str, str]) -> None:
        """End these fast paths, in any process or thread. The training process hears of it in `report`."""
        for key, reason in reasons.items():
            if not self._reasons[key].value:
                self._reasons[key].value = reason.encode()[: _REASON_BYTES - 1]
        self._follow_switches()

    def report(self) -> None:
        """In the training process, before each batch is used."""
        for key, reason in self._reasons.items():
            if reason.value and key not in self._reported:
                self._reported.add(key)
                self._report(key, reason.value.decode(errors="ignore"))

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
            self.give_up(dict.fromkeys(self._in_use(), f"checking the dataset raised {describe_error(error)}"))
        self.report()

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
            with preserve_dataset(self.reader.dataset, keys):
                self._adopt(choose_strategy(self.reader, keys))
        if self._schedule and self._in_use() and self._schedule.is_due():
            state, rng = StateSnapshot({"dataset": self.reader.dataset}, GUARD_BYTES), self._saved_state()[1]
            state.keep_rows(self.reader.dataset, keys[:SAMPLES])
            if reason := find_difference(self.reader, self._read_fast, keys, state, rng):
                at_fault = self._in_use()
                if len(at_fault) > 1:  # the cache by itself tells which
                    in_cache = find_difference(self.reader, self.reader.read, keys, state, rng)
                    at_fault = ["cache" if in_cache else "transforms"]
                self.give_up(dict.fromkeys(at_fault, reason))

    def _fetch_fast(self, keys: Sequence[Any]) -> Any:
        """None if the batch is to be read the original way. Then everything is as it was before."""
        if self.strategy.indexes_batch and in_memory.is_in_memory(self.reader.dataset):  # it has nothing to take back
            return self._read_fast(keys)
        state, rng = self._saved_state()
        if reason := state.why_not_restorable():
            self.give_up(dict.fromkeys(self._in_use(), reason))
            return None
        with watch_fallback() as fallback, contextlib.suppress(Exception):
            batch = self._read_fast(keys)
            if not fallback.is_needed:
                return batch
        state.restore()
        rng.restore()
        self.give_up(fallback.switched_off)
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

    def _follow_switches(self) -> None:
        if self._reasons["cache"].value:
            self.reader.cache = None
        if self.fuses and self._reasons["transforms"].value:
            self.fuses, self.strategy = False, FetchStrategy()

    def _signature(self) -> list[Any]:
        return [self.reader.collates, *self.reader.steps()]

    def _needs_check(self) -> bool:
        return self.fuses and list(map(id, self._signature())) != list(map(id, self._checked))

    def _adopt(self, strategy: FetchStrategy) -> None:
        was_fast = self.strategy.is_fast
        self.strategy, self._checked = strategy, self._signature()
        if was_fast and not strategy.is_fast:
            self.give_up({"transforms": f"the dataset has changed, and now {strategy.reason}"})


class _FetchingDataset(Proxy):
    def __getitems__(self, keys: Sequence[Any]) -> Any:
        return self._function(keys)


def collate_if_needed(samples: Any) -> Any:
    """Takes the place of `default_collate`."""
    return samples.batch if type(samples) is Collated else default_collate(samples)
