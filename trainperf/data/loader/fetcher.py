"""Fetch batches in place of the user's dataset: the same samples, by the fastest strategy that passed its check."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from trainperf._utils.rng import RNGState
from trainperf.data.fallback import watch_fallback
from trainperf.data.loader import in_memory
from trainperf.data.loader.reader import BatchReader, Collated
from trainperf.data.loader.strategy import FetchStrategy, choose_for_loader, choose_strategy
from trainperf.data.probing import read_samples
from trainperf.data.proxy import Proxy
from trainperf.data.transforms.dali_backend import DaliBackend
from trainperf.data.transforms.fusion import FusedBatch


class Fetcher:
    """It is copied into each worker. `notify` tells the user when a fast path or the cache is given up."""

    def __init__(self, reader: BatchReader, notify: Callable[[str], None]) -> None:
        self.reader, self._notify = reader, notify
        self.strategy = FetchStrategy()
        self.fuses = False
        self._dali: DaliBackend | None = None
        self._checked: list[Any] = []  # the `_signature` for which the strategy was chosen

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_notify": None, "_dali": None}

    def enable_fusion(self, loader: DataLoader[Any], dali: DaliBackend | None) -> None:
        """Choose a strategy now, and again whenever the dataset's transforms are replaced."""
        self.fuses, self._dali = True, dali
        self._adopt(choose_for_loader(loader, self.reader, dali))

    def loader_changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """The attributes with which the loader must start an iterator that reads through this object."""
        if loader.dataset is not self.reader.dataset:  # a hook has replaced it
            return {}
        self.reader.collates = loader.collate_fn is default_collate
        dataset = _FetchingDataset(loader.dataset, self.fetch)
        return {"dataset": dataset} | ({"collate_fn": collate_if_needed} if self.reader.collates else {})

    def start_epoch(self, loader: DataLoader[Any]) -> None:
        """Look thoroughly for changes to the dataset. `fetch` makes only the cheap checks."""
        self.reader.transforms.refresh()
        self._check_cache(thorough=True)
        if self._needs_check():
            self._adopt(choose_for_loader(loader, self.reader, self._dali))

    def fetch(self, keys: Sequence[Any]) -> Any:
        """A `Collated` batch, or a list of samples. This is where `transforms=fused` acts."""
        with watch_fallback() as fallback:
            rng = RNGState(torch.device("cpu"))
            with contextlib.suppress(Exception):
                batch = self._fetch_fast(keys)
                if not fallback.is_needed:
                    return batch
        rng.restore()
        return read_samples(self.reader.dataset, keys)

    def _fetch_fast(self, keys: Sequence[Any]) -> Any:
        reader = self.reader
        self._check_cache(thorough=False)
        if self._needs_check():
            self._adopt(choose_strategy(reader, keys))
        if self.strategy.indexes_batch and in_memory.is_in_memory(reader.dataset):
            with contextlib.suppress(Exception):
                return Collated(in_memory.fetch_batch(reader.dataset, keys))
        while options := self.strategy.fusion:
            rng_state, fused, batch = torch.get_rng_state(), FusedBatch(options), None
            # After an error the original code reads the batch again, and raises or recovers as the user expects.
            with contextlib.suppress(Exception):
                batch = reader.read_fused(keys, fused)
            is_in_sync = fused.draws.sync()
            if batch is not None and is_in_sync and not fused.placeholder_uses:
                return batch
            torch.set_rng_state(rng_state)
            safer = replace(
                options,
                bulk_draws=options.bulk_draws and is_in_sync,
                placeholders=options.placeholders and not fused.placeholder_uses,
            )
            if safer == options:
                break
            self.strategy = replace(self.strategy, fusion=safer)
        return reader.read(keys)

    def _signature(self) -> list[Any]:
        return [self.reader.collates, *self.reader.steps()]

    def _needs_check(self) -> bool:
        return self.fuses and list(map(id, self._signature())) != list(map(id, self._checked))

    def _adopt(self, strategy: FetchStrategy) -> None:
        if self.strategy.is_fast and not strategy.is_fast:
            self._report(f"The dataset has changed, so its original transforms now run: {strategy.reason}.")
        self.strategy, self._checked = strategy, self._signature()

    def _check_cache(self, thorough: bool) -> None:
        if self.reader.cache and (changed := self.reader.cache.check(thorough)):
            self._report(f"The cache is no longer used, since {changed} has changed.")

    def _report(self, text: str) -> None:
        if get_worker_info() or self._notify is None:
            warnings.warn(text, stacklevel=1)
        else:
            self._notify(text)


class _FetchingDataset(Proxy):
    def __getitems__(self, keys: Sequence[Any]) -> Any:
        return self._function(keys)


def collate_if_needed(samples: Any) -> Any:
    """Takes the place of `default_collate`."""
    return samples.batch if type(samples) is Collated else default_collate(samples)
