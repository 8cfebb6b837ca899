"""Put `transforms`, `cache`, `loader`, `pin_memory` and `persistent_workers` in force on one of the user's loaders."""

import functools
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainperf._utils import pauses
from trainperf.data.loader import in_memory, rebuild
from trainperf.data.loader.choosing import choose_way
from trainperf.data.loader.cutting import NotFixed
from trainperf.data.loader.dataset_cache import DatasetCache
from trainperf.data.loader.fetching import Fetcher
from trainperf.data.loader.file_cache import open_file_cache
from trainperf.data.loader.persistence import KeptWorkers
from trainperf.data.loader.sample_cache import open_sample_cache
from trainperf.data.loader.supply import CPU, Supply, check_way
from trainperf.data.transforms.with_dali import Dali, default_threads, require_dali
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind

_HOOKS_BEFORE_THE_MOVE = ("on_before_batch_transfer", "transfer_batch_to_device")


@dataclass(eq=False)
class Supplier:
    """The ledger tells of the training loader. Any other steps aside where it must, and is read as written."""

    trainer: Any
    ledger: Ledger
    undo: ExitStack
    fill_seconds: float = 0.0
    _loaders_of: Counter[Any] = field(default_factory=Counter)

    def supply(self, undo: ExitStack, loader: DataLoader[Any], stage: Any) -> Supply | None:
        """None if no setting has anything to do. `undo` takes back what is changed on the loader."""
        asked, training = self.ledger.asked, stage == "train"
        self._pin(undo, loader, training)
        supply = Supply(workers=self._kept_workers(undo, loader, training))
        # Such code would be given the batch on another device, or in another layout, than it was written for.
        is_seen_early = type(loader) is not DataLoader or self._has_hook_before_the_move()
        device = self.trainer.strategy.root_device
        device = device if device.type == "cuda" and not is_seen_early else CPU
        dali = None
        if asked.loader == "dali":
            require_dali()
            dali = Dali(device, asked.workers or default_threads(device, self.trainer.num_devices))
        fetcher = supply.fetcher = self._fetcher(loader, stage, asked.channels_last and not is_seen_early, dali)
        if fetcher and fetcher.choose and dali:
            supply.dali, supply.depth = dali, asked.prefetch or 2
        if supply.dali or (fetcher and fetcher.way.is_fast) or asked.pin_memory:
            supply.device = device
        return supply if supply.fetcher or supply.workers or supply.device != CPU else None

    def _has_hook_before_the_move(self) -> bool:
        hooks = internals.part_of(self.trainer, "core.hooks").DataHooks
        owners = [owner for owner in (self.trainer.lightning_module, self.trainer.datamodule) if owner is not None]
        methods = [(getattr(owner, name), getattr(hooks, name)) for owner in owners for name in _HOOKS_BEFORE_THE_MOVE]
        return any(getattr(method, "__func__", None) is not plain for method, plain in methods)

    def _pin(self, undo: ExitStack, loader: DataLoader[Any], training: bool) -> None:
        wanted, own = self.ledger.asked.pin_memory, loader.pin_memory
        if wanted and self.trainer.strategy.root_device.type != "cuda":
            self._skip(training, "pin_memory", "only a CUDA device copies from pinned memory")
            return
        if wanted is not None:
            rebuild.change(undo, loader, {"pin_memory": wanted})
        self._record(training, "pin_memory", loader.pin_memory, own)

    def _kept_workers(self, undo: ExitStack, loader: DataLoader[Any], training: bool) -> KeptWorkers | None:
        wanted, own = self.ledger.asked.persistent_workers, loader.persistent_workers
        if wanted and not own and (not loader.num_workers or isinstance(loader.dataset, IterableDataset)):
            reason = "an IterableDataset may keep its place" if loader.num_workers else "there are no workers"
            self._skip(training, "persistent_workers", reason)
            return None
        if wanted is not None and wanted != own:
            rebuild.change(undo, loader, {"persistent_workers": wanted})
        self._record(training, "persistent_workers", loader.persistent_workers, own)
        if not wanted or own:
            return None
        workers = KeptWorkers(lambda: (self.trainer.current_epoch, self.trainer.sanity_checking))
        self.undo.callback(workers.close)
        return workers

    def _fetcher(self, loader: DataLoader[Any], stage: Any, channels_last: bool, dali: Dali | None) -> Fetcher | None:
        asked, training = self.ledger.asked, stage == "train"
        with_dali = dali is not None
        fuses = asked.transforms == "fused" or with_dali
        if not fuses and asked.cache == "none":
            return None
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            reason = "the data set is a stream, or makes its batches itself"
            if training and asked.cache != "none":
                raise Unsupported(f"cache={asked.cache} needs samples that are read by their index, and {reason}.")
            self._cannot_fuse(training, reason)
            return None
        fetcher = Fetcher(
            loader.dataset,
            collates=loader.collate_fn is default_collate,
            channels_last=channels_last and self.ledger.applied.channels_last,
            leaves_work=with_dali,
            cache=None if asked.cache == "none" else self._cache(loader, stage, fuses),
            say=functools.partial(self.ledger.note, NoteKind.DATA),
        )
        if with_dali and not fetcher.collates:
            self._cannot_fuse(training, "the loader has a collate function of its own")
        elif fuses:
            fetcher.way, fetcher.choose = check_way(loader, fetcher, dali), choose_way
            if not fetcher.way.is_fast:
                self._cannot_fuse(training, fetcher.way.reason)
        if fetcher.cache:
            fetcher.cache.start_watching()
        return fetcher if fetcher.cache or fetcher.way.is_fast else None

    def _cannot_fuse(self, training: bool, reason: str) -> None:
        if training and self.ledger.asked.loader == "dali":
            raise Unsupported(
                f"loader=dali needs torchvision transforms that it can take over: {reason}. Use loader=torch."
            )
        self._skip(training, "transforms", reason)

    def _cache(self, loader: DataLoader[Any], stage: Any, fuses: bool) -> DatasetCache | None:
        mode, training, start = self.ledger.asked.cache, stage == "train", pauses.clock()
        if in_memory.is_in_memory(loader.dataset):
            self._skip(training, "cache", "this data set is in memory already")
            return None
        # Each of a stage's loaders has a cache of its own, which it finds again when it is reloaded.
        turn = "validate" if stage == "sanity_check" else str(getattr(stage, "value", stage))
        self._loaders_of[turn, self.trainer.current_epoch] += 1
        purpose = [turn, self._loaders_of[turn, self.trainer.current_epoch]]
        try:
            return self._open(loader, mode, purpose, fuses, training)
        except Unsupported as refusal:
            if training:
                raise
            self.ledger.note(NoteKind.DATA, f"The data to {turn} on is not cached. {refusal}")
            return None
        finally:
            self.fill_seconds += pauses.clock() - start

    def _open(self, loader: Any, mode: str, purpose: Any, fuses: bool, training: bool) -> DatasetCache:
        name = type(loader.dataset).__name__
        if not hasattr(loader.dataset, "__len__") or not len(loader.dataset):
            raise Unsupported(f"cache={mode} needs a data set with a length, and {name} has none.")
        try:
            return open_sample_cache(loader, mode, purpose, keeps_bytes=fuses)
        except NotFixed as why:
            cache = open_file_cache(loader, mode, purpose)
            if cache is None:
                raise Unsupported(
                    f"cache={mode} cannot keep the samples of {name}, which {why}. "
                    "Do all that is random in one transform, as the last step, or use cache=none."
                ) from None
            if training:
                self.ledger.note(NoteKind.DATA, f"Only the decoded files are cached, since {name} {why}.")
            return cache

    def _skip(self, training: bool, key: str, reason: str) -> None:
        if training:
            self.ledger.skip(key, reason)

    def _record(self, training: bool, key: str, value: bool, own: bool) -> None:
        if training:
            self.ledger.record(**{key: value})
            if own:
                self.ledger.note_override(key, own)
