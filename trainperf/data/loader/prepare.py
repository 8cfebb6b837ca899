"""`prepare_dataloader` applies the batch and input settings to a loader. Each input setting is read here, once.

batch_size, devices         `_resize` and `rebuild.py`
workers, prefetch           `worker_settings.py` and `changed_workers.py`, as is persistent_workers
cache                       `data/cache/`
transforms=fused            `Fetcher.fetch` in `fetcher.py`, which runs `data/transforms/fusion.py`
loader=dali, pin_memory     as transforms=fused, and `transfer.py`
"""

import functools
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, default_collate

from trainperf._utils import pauses
from trainperf._utils.schedule import CheckSchedule
from trainperf._utils.torch_internals import NO_LOADER_ITERATOR
from trainperf.data.batching import spans_to_collate
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader import in_memory, rebuild
from trainperf.data.loader.caching import fills_at_once, open_dataset_cache
from trainperf.data.loader.context import CPU, LoaderContext
from trainperf.data.loader.fetcher import Fetcher
from trainperf.data.loader.interceptor import LoaderInterceptor
from trainperf.data.loader.reader import BatchReader, DatasetCache
from trainperf.data.loader.switches import Switches
from trainperf.data.loader.transfer import DaliGuard, DeviceTransfer
from trainperf.data.loader.worker_seeds import reseed_generators
from trainperf.data.loader.worker_settings import set_workers
from trainperf.data.probing import why_not_indexed
from trainperf.data.read_effects import StateSnapshot
from trainperf.data.transforms.dali_backend import DaliBackend, default_threads, require_dali
from trainperf.errors import Unsupported, describe_error
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind
from trainperf.records.rules import Split, split_batch
from trainperf.settings import INPUT_KEYS, Settings

_IMAGE_LOADER_KEYS = ("loader", "workers", "prefetch", "cache")
_DATALOADER_ONLY_KEYS = tuple(key for key in INPUT_KEYS if key not in _IMAGE_LOADER_KEYS)


@dataclass(eq=False)
class PreparedLoader:
    loader: Any  # iterate this in place of the original
    split: Split | None = None  # how a training batch is divided over the ranks, if its size is known
    interceptor: LoaderInterceptor | None = None  # knows the size and micro-batches of each batch
    prefetched_batches: int = 0
    cache_fill_seconds: float = 0.0


def prepare_dataloader(
    loader: Any,
    settings: Settings,
    context: LoaderContext,
    undo: ExitStack,
    *,
    stage: str = "train",
    index: int = 0,
    ledger: Ledger | None = None,
) -> PreparedLoader:
    """Apply the settings to a loader, for the `stage` "train", "validate", "test" or "predict".

    A plain DataLoader is copied, and the copy follows later assignments to the original, so that hooks which hold
    the original still take effect. A subclass may keep any state, so it is changed in place until `undo` closes.
    `index` tells the loaders of one stage apart, since each has its own cache.

    The `ledger` records what was applied to the training loader. Other loaders fall back silently where a setting
    does not apply.
    """
    ledger = ledger or Ledger(settings)
    settings = settings.without(*(key for key in INPUT_KEYS if key in ledger.switched_off))
    preparation = _Preparation(settings, context, undo, stage, index, ledger)
    if isinstance(loader, ImageLoader):
        return preparation.image_loader(loader)
    if isinstance(loader, DataLoader):
        return preparation.dataloader(loader)
    return preparation.other_iterable(loader)


def loader_settings(settings: Settings, context: LoaderContext) -> dict[str, Any]:
    """The changed settings that concern the loaders, with their values."""
    keys = [*INPUT_KEYS, "batch_size", "micro_batch_size"]
    keys += ["devices", "num_nodes", "tensor_parallel"] if context.world.overrides_ranks else []
    changed = settings.changed()
    return {key: changed[key] for key in keys if key in changed}


class _Preparation:
    def __init__(
        self, settings: Settings, context: LoaderContext, undo: ExitStack, stage: str, index: int, ledger: Ledger
    ) -> None:
        self.settings, self.context, self.undo, self.stage, self.index = settings, context, undo, stage, index
        self.training = stage == "train"
        self.ledger = ledger if self.training else Ledger(settings, skips_failures=True)
        self.switches = Switches(ledger, self.ledger, stage)
        self.note = functools.partial(ledger.note, NoteKind.DATA)
        self.channels_last = settings.channels_last and ledger.applied.channels_last  # the model may have refused it
        self.micro_batch_size = settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else None
        self.requested = loader_settings(settings, context)
        self.cache_fill_seconds = 0.0

    def dataloader(self, original: DataLoader[Any]) -> PreparedLoader:
        settings, world = self.settings, self.context.world
        is_needed = bool(self.requested) or world.overrides_ranks
        is_copy = is_needed and type(original) is DataLoader
        loader, undo = (rebuild.copy_with(original), ExitStack()) if is_copy else (original, self.undo)
        original_workers, originally_pins = original.num_workers, original.pin_memory

        split = self._resize(undo, loader) if self.training else None
        if not settings.persistent_workers:
            self._set_flag(undo, loader, "persistent_workers")
        if workers := set_workers(undo, loader, settings, self.context, self.switches):
            self.undo.callback(workers.close)
        self._set_pin_memory(undo, loader)
        adds_pinning = loader.pin_memory and not originally_pins
        fetcher, transfer = self._fetcher_and_transfer(loader)

        if transfer.dali:
            prefetched = self._record_workers("dali", transfer.dali.threads, transfer.depth) * bool(original_workers)
        else:
            prefetched = self._record_workers("torch", loader.num_workers, loader.prefetch_factor)
            if original_workers and "workers" not in self.ledger.no_effect:
                self.ledger.note_override("workers", original_workers)
        prepared = PreparedLoader(loader, split, None, prefetched, self.cache_fill_seconds)
        if not (fetcher or workers or adds_pinning or transfer.device != CPU or (self.training and is_needed)):
            return prepared

        interceptor = LoaderInterceptor(loader, original, fetcher, transfer, workers, adds_pinning)
        prepared.interceptor = interceptor
        if self.training:
            if settings.micro_batch_size or world.overrides_ranks:
                interceptor.spans = functools.partial(spans_to_collate, settings.micro_batch_size)
            if world.overrides_ranks and world.rank:  # or all ranks would draw the same augmentations
                interceptor.seed_offset = world.rank
                reseed_generators([loader.dataset, loader.collate_fn], world.rank)
        interceptor.install(undo)
        self.undo.callback(vars(loader).update, NO_LOADER_ITERATOR)  # or its workers would wait for the collector
        return prepared

    def image_loader(self, original: ImageLoader) -> PreparedLoader:
        settings, world = self.settings, self.context.world
        if self.training:
            split = self._split(original.batch_size)
        else:
            size = max(1, (settings.batch_size or original.batch_size * world.script_ranks) // world.ranks)
            if self.micro_batch_size:  # a batch_size that needs micro-batches would not fit in memory whole
                size = min(size, max(self.micro_batch_size, original.batch_size))
            split = Split(size * world.ranks, size, world.ranks)
        given = {key: value for key, value in settings.given().items() if key in _IMAGE_LOADER_KEYS}
        if "channels_last" in settings.given():
            given["channels_last"] = self.channels_last
        plan = replace(original.plan, split=split, rank=world.rank)
        loader = replace(original, plan=plan, device=self.context.device, **given)
        own = {key: getattr(original, key) for key in _IMAGE_LOADER_KEYS if key in self.requested}
        may_fall_back = self.switches.ledger.skips_failures and own
        try:
            loader.fill_cache() if fills_at_once() else loader.prepare()
            loader.on_failure = functools.partial(self.switches.fall_back_to, own) if may_fall_back else None
        except Exception as error:
            if not may_fall_back:
                raise
            loader = replace(loader, **own)
            loader.prepare()
            for key in own:
                self.ledger.skip(key, describe_error(error))

        prefetched = self._record_workers(loader.loader, loader.num_workers, loader.prefetch)
        self.ledger.record(cache=loader.cache)
        if loader.cache != "none" and not loader.decodes_files:
            self.ledger.skip("cache", "the dataset is already in memory")
        self._skip_dataloader_keys("trainperf's DataModule already fuses transforms, pins memory and keeps its workers")
        for key in _IMAGE_LOADER_KEYS:
            if getattr(original, key) not in (None, "torch", "none"):
                self.ledger.note_override(key, getattr(original, key))
        return PreparedLoader(loader, split if self.training else None, None, prefetched, loader.cache_fill_seconds)

    def other_iterable(self, loader: Any) -> PreparedLoader:
        kind = type(loader).__name__
        for key, value in self.requested.items():
            message = f"{key}={value} needs a DataLoader to rebuild, and the data is a {kind}."
            if key in _IMAGE_LOADER_KEYS:
                self.switches.refuse(key, message)
            elif self.training and key not in INPUT_KEYS:
                raise Unsupported(message)
        self._skip_dataloader_keys(f"the data is a {kind}, not a DataLoader")
        return PreparedLoader(loader)

    def _resize(self, undo: ExitStack, loader: DataLoader[Any]) -> Split | None:
        """Give each rank its part of the global batch. Micro-batches are cut later, inside the step."""
        settings, world, size = self.settings, self.context.world, rebuild.batch_size_of(loader)
        may_split = settings.micro_batch_size or world.overrides_ranks
        if not size and (settings.batch_size or self.micro_batch_size or (may_split and loader.batch_sampler is None)):
            maker = f"its {type(loader.batch_sampler).__name__}" if loader.batch_sampler else "the dataset itself"
            setting = self._first_requested(besides=INPUT_KEYS) or "devices"
            raise Unsupported(f"{setting} cannot resize this loader's batches, which are made by {maker}.")
        is_sharded = rebuild.shards_itself(loader)
        if is_sharded and world.tensor_parallel > 1:
            raise Unsupported("tensor_parallel needs the same data on each rank of a group. Remove DistributedSampler.")
        if not size and world.overrides_ranks and (is_sharded or world.script_ranks > 1):
            self.ledger.note(
                NoteKind.DIFFERENT_TRAINING,
                f"{type(loader.batch_sampler).__name__} makes the batches, so the global batch follows the devices.",
            )
        we_shard = world.overrides_ranks and not is_sharded
        split = self._split(size) if size else None
        if split:
            if we_shard and world.script_ranks > 1 and self.context.adds_distributed_sampler:
                rebuild.modify(undo, loader, rebuild.in_distributed_order(loader))
            rebuild.modify(undo, loader, rebuild.resized(loader, split.batch if we_shard else split.micro))
        if we_shard and world.size > 1:
            rebuild.modify(undo, loader, rebuild.sharded(loader, world.rank, world.ranks))
        return split

    def _split(self, loader_batch_size: int) -> Split:
        context, world = self.context, self.context.world
        batch = context.global_batch_size(self.settings, loader_batch_size)
        assert batch
        split = split_batch(batch, None, world.ranks)
        split_batch(batch * context.accumulation, self.micro_batch_size, world.ranks)  # fail before a cache is filled
        self.ledger.record(batch_size=batch * context.accumulation)
        if self.settings.batch_size:
            original = context.original_batch_size(loader_batch_size) * world.script_ranks
            self.ledger.note_override("batch_size", original * context.accumulation)
        return split

    def _set_pin_memory(self, undo: ExitStack, loader: DataLoader[Any]) -> None:
        if self.settings.pin_memory and self.context.device.type != "cuda":
            self.ledger.skip("pin_memory", "only a CUDA device copies from pinned memory")
        else:
            self._set_flag(undo, loader, "pin_memory")

    def _set_flag(self, undo: ExitStack, loader: DataLoader[Any], key: str) -> None:
        wanted, original = getattr(self.settings, key), getattr(loader, key)
        if wanted not in (None, original):
            rebuild.modify(undo, loader, {key: wanted})
        self.ledger.record(**{key: getattr(loader, key)})
        if original:
            self.ledger.note_override(key, original)

    def _fetcher_and_transfer(self, loader: DataLoader[Any]) -> tuple[Fetcher | None, DeviceTransfer]:
        settings, context = self.settings, self.context
        # Code that sees a batch on its way must get it on the device, and in the layout, that it was written for.
        may_move = type(loader) is DataLoader and not context.has_transfer_hooks
        device = context.device if context.device.type == "cuda" and may_move else CPU
        channels_last = self.channels_last and may_move
        dali = None
        if settings.loader == "dali":
            with self.ledger.attempt("loader"):
                require_dali()
                dali = DaliBackend(device, settings.workers or default_threads(device, context.local_ranks))
        fetcher = self._fetcher(loader, channels_last, dali)
        if fetcher and fetcher.fuses and fetcher.strategy.is_fast and dali:
            guard = DaliGuard(fetcher.give_up, CheckSchedule() if settings.guard != "none" else None)
            return fetcher, DeviceTransfer(device, channels_last, dali, settings.prefetch or 2, guard)
        moves = settings.pin_memory or (fetcher and fetcher.strategy.is_fast)
        return fetcher, DeviceTransfer(device if moves else CPU, channels_last)

    def _fetcher(self, loader: DataLoader[Any], channels_last: bool, dali: DaliBackend | None) -> Fetcher | None:
        """None if batches are to be read by the dataset's own code alone."""
        settings = self.settings
        fuses, caches = settings.transforms == "fused" or dali is not None, settings.cache != "none"
        if not fuses and not caches:
            return None
        if reason := why_not_indexed(loader):
            if caches:
                self.switches.refuse(
                    "cache", f"cache={settings.cache} needs samples that are read by index, and {reason}."
                )
            self._skip_fusion(reason)
            return None
        if reason := StateSnapshot({"dataset": loader.dataset}).why_not_restorable():
            self._skip_fusion(reason)
            if caches:
                self.ledger.skip("cache", reason)
            return None
        cache = None
        with self.ledger.attempt("cache"):
            cache = self._cache(loader, fuses) if caches else None
        collates = loader.collate_fn is default_collate
        reader = BatchReader(loader.dataset, collates, channels_last, dali is not None, cache)
        fusion_keys = ["loader"] * (dali is not None) + ["transforms"] * (settings.transforms == "fused")
        fetcher = Fetcher(reader, self.switches.for_fetcher(fusion_keys), is_guarded=settings.guard != "none")
        if dali and not collates:
            self._skip_fusion("the loader has a custom collate_fn")
        elif fuses:
            with self.ledger.attempt(fusion_keys[0]):
                fetcher.enable_fusion(loader, dali)
                if not fetcher.strategy.is_fast:
                    self._skip_fusion(fetcher.strategy.reason)
        if cache:
            self.switches.register("cache", fetcher.switch_off, "cache")
        for key in fusion_keys if fetcher.strategy.is_fast else ():
            self.switches.register(key, fetcher.switch_off, "transforms")
        return fetcher if cache or fetcher.strategy.is_fast else None

    def _skip_fusion(self, reason: str) -> None:
        if self.settings.loader == "dali":
            text = f"loader=dali cannot take over this dataset's transforms: {reason}. Use loader=torch."
            self.switches.refuse("loader", text)
        if self.settings.transforms == "fused":
            self.ledger.skip("transforms", reason)

    def _cache(self, loader: DataLoader[Any], fuses: bool) -> DatasetCache | None:
        if in_memory.is_in_memory(loader.dataset):
            self.ledger.skip("cache", "the dataset is already in memory")
            return None
        start = pauses.clock()
        try:
            cache, note = open_dataset_cache(loader, self.settings.cache, [self.stage, self.index + 1], fuses)
        except Unsupported as error:
            if self.training:
                raise
            self.note(f"The data to {self.stage} on is not cached. {error}")
            return None
        finally:
            self.cache_fill_seconds = pauses.clock() - start
        if note:
            self.ledger.note(NoteKind.DATA, note)
        return cache

    def _record_workers(self, backend: str, workers: int, prefetch: int | None) -> int:
        """Returns the number of batches that are loaded ahead."""
        self.ledger.record(loader=backend, workers=workers, prefetch=prefetch if workers else None)
        if self.settings.prefetch and not workers and backend == "torch":
            self.ledger.skip("prefetch", "without workers nothing loads ahead")
        return (prefetch or 0) * (1 if backend == "dali" else workers)

    def _skip_dataloader_keys(self, reason: str) -> None:
        for key in _DATALOADER_ONLY_KEYS:
            if key in self.requested:
                self.ledger.skip(key, reason)

    def _first_requested(self, besides: tuple[str, ...]) -> str | None:
        return next((f"{key}={value}" for key, value in self.requested.items() if key not in besides), None)
