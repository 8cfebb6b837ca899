"""Apply the batch and input settings to each loader as Lightning asks for it.

Hooks that hold a user's loader must still reach what trains. So a plain DataLoader is copied, and the copy follows what
is later set on the original. A subclass may keep any state, and is changed in place for the length of the run.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from trainperf._utils.patch import wrap
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.image_folder.sources import Arrays
from trainperf.data.loader import rebuild
from trainperf.data.loader.randomness import fresh_randomness, reseed_generators
from trainperf.data.loader.supply import Arrival, Supply
from trainperf.data.loader.tap import Tap
from trainperf.data.shares import Share
from trainperf.data.spans import spans_to_collate
from trainperf.errors import Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.supplying import Supplier
from trainperf.integrations.lightning.world import World
from trainperf.measure.batches import count_samples
from trainperf.records.applied import Ledger
from trainperf.records.notes import NoteKind
from trainperf.records.rules import Split, split_batch
from trainperf.settings import INPUT_KEYS

# The settings that our own data module takes as arguments too.
_PIPELINE = ("loader", "workers", "prefetch", "cache")
_ONLY_FOR_DATA_LOADERS = tuple(key for key in INPUT_KEYS if key not in _PIPELINE)


@dataclass(eq=False)
class Loaders:
    world: World
    ledger: Ledger
    undo: ExitStack
    micro: int | None = field(init=False)  # the most samples in one forward pass, if that is limited
    train: Any = None
    arrival: Arrival = field(default_factory=lambda: Arrival(None))  # the training batch that is in use
    in_flight: int = 0
    supply: Supply | None = None  # of the training loader
    _split: Split | None = None
    _tap: Tap | None = None
    _has_tapped: bool = False
    _loans: rebuild.Loans = field(default_factory=rebuild.Loans)
    _own_sizes: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.trainer, self.asked = self.world.trainer, self.ledger.asked
        self.micro = self.asked.micro_batch_size if isinstance(self.asked.micro_batch_size, int) else None
        self._supplier = Supplier(self.trainer, self.ledger, self.undo)
        self.undo.callback(self._loans.close)

    @property
    def fill_seconds(self) -> float:
        return self._supplier.fill_seconds

    @property
    def may_split(self) -> bool:
        return bool(self.asked.micro_batch_size or self.world.is_ours)

    @property
    def splits_steps(self) -> bool:
        return bool(self.micro and self._split and self.micro < self._split.micro)

    @property
    def collates_itself(self) -> bool:
        """Whether the training loader has a collate function of its own, which may pad each batch differently."""
        return getattr(self.train, "collate_fn", default_collate) is not default_collate

    @property
    def resizes(self) -> bool:
        return bool(self.asked.batch_size or self.may_split)

    @property
    def is_asked(self) -> bool:
        """Whether any setting concerns the loaders."""
        return bool(self._asked()) or self.world.is_ours

    def prepare(self, loader: Any, stage: Any, lightning: Callable[[Any], Any]) -> Any:
        """`lightning` is what Lightning would do to the loader, which is to give it a distributed sampler."""
        training = stage == "train"
        if isinstance(loader, ImageLoader):
            loader = self._images(loader, training)
        elif isinstance(loader, DataLoader):
            # On our ranks, validation runs whole on each: exact, however the module logs its metrics.
            is_whole = self.world.is_ours and stage != "predict"
            loader = self._data_loader(loader, stage, None if is_whole else lightning)
        elif training:
            self._without_data_loader(type(loader).__name__)
        if training:
            self.train = loader
        return loader

    def share_of(self, batch: Any, position: int) -> Share:
        """The real samples in the training batch that is in use."""
        share = self.arrival.share
        if share and self.world.is_ours and not rebuild.shards_itself(self.train):
            return share
        samples = share.samples if share else count_samples(batch, self.train, position)
        return Share(samples, samples * self.world.ranks)

    def whole_batch(self, loader: Any) -> int | None:
        """The samples that all ranks together take from the loader for one batch, under the settings."""
        if self.asked.batch_size:
            accumulate = self.trainer.accumulate_grad_batches
            if self.asked.batch_size % accumulate:
                raise Unsupported(
                    f"batch_size={self.asked.batch_size} does not split over the project's own "
                    f"accumulate_grad_batches={accumulate}. Try a multiple of it."
                )
            return self.asked.batch_size // accumulate
        size = self._own_size(loader)
        return size and size * self.world.own_ranks

    def _own_size(self, loader: Any) -> int | None:
        """The batch on each of the project's own ranks. It may have divided the batch by ours."""
        size = self.size_of(loader)
        if size and size not in self._own_sizes:
            try:
                self._own_sizes[size] = self.size_of(self.world.own_loader()) or size
            except Exception as error:
                self._own_sizes[size] = size
                self.ledger.note(
                    NoteKind.UNCERTAIN,
                    f"The project reads the number of devices, and making its loader again failed ({error!r}). "
                    f"Its batch is taken to be {size}; if it has divided that already, give batch_size.",
                )
        return size and self._own_sizes[size]

    def _asked(self) -> list[str]:
        keys = [*INPUT_KEYS, "batch_size", "micro_batch_size"]
        if self.world.is_ours:
            keys += ["devices", "num_nodes", "tensor_parallel"]
        changed = self.asked.changed()
        return [f"{key}={changed[key]}" for key in keys if key in changed]

    def _without_data_loader(self, kind: str) -> None:
        if asked := [text for text in self._asked() if not text.startswith(_ONLY_FOR_DATA_LOADERS)]:
            raise Unsupported(f"{asked[0]} needs a DataLoader to rebuild, and the data is a {kind}.")
        self._skip_those_for_data_loaders(f"the data is a {kind}, and no DataLoader")

    def _skip_those_for_data_loaders(self, reason: str) -> None:
        for key in _ONLY_FOR_DATA_LOADERS:
            if key in self.asked.changed():
                self.ledger.skip(key, reason)

    def _divide(self, loader: Any) -> Split:
        """The training batch over the ranks. Micro-batches are cut later, inside the step."""
        batch, ranks, accumulate = self.whole_batch(loader), self.world.ranks, self.trainer.accumulate_grad_batches
        assert batch
        self._split = split_batch(batch, None, ranks)
        self.ledger.record(batch_size=batch * accumulate)
        self.limit_micro_batches(self.micro)
        if self.asked.batch_size and (own := self._own_size(loader)):
            self.ledger.note_override("batch_size", own * self.world.own_ranks * accumulate)
        return self._split

    def limit_micro_batches(self, micro: int | None) -> None:
        self.micro, split = micro, self._split
        if split is None:  # the loader is yet to come
            return
        if micro:
            split_batch(split.batch * self.trainer.accumulate_grad_batches, micro, split.ranks)
        if self.splits_steps and not self.trainer.lightning_module.automatic_optimization:
            raise Unsupported("micro_batch_size needs automatic optimization, and this module steps by hand.")
        if micro and not self.splits_steps:
            self.ledger.no_effect["micro_batch_size"] = "it is the whole batch of a device"
        self.ledger.record(micro_batch_size=min(micro or split.micro, split.micro))

    def _images(self, loader: ImageLoader, training: bool) -> ImageLoader:
        ranks, own = self.world.ranks, loader
        if training:
            split = self._divide(loader)
        else:
            size = max(1, (self.asked.batch_size or loader.batch_size * self.world.own_ranks) // ranks)
            if self.micro:  # a batch that was raised to be split would not fit
                size = min(size, max(self.micro, loader.batch_size))
            split = Split(size * ranks, size, ranks)
        given = {key: value for key, value in self.asked.given().items() if key in _PIPELINE}
        if "channels_last" in self.asked.given():
            given["channels_last"] = self.ledger.applied.channels_last
        plan = replace(loader.plan, split=split, rank=self.world.rank)
        loader = replace(loader, plan=plan, device=self.trainer.strategy.root_device, **given)
        loader.prepare()
        self._supplier.fill_seconds += loader.fill_seconds
        if training:
            self._record(loader.loader, loader.workers or 0, loader.prefetch, loader.cache)
            if isinstance(loader.plan.source, Arrays) and loader.cache != "none":
                self.ledger.skip("cache", "this data set is in memory already")
            self._skip_those_for_data_loaders("trainperf's data module fuses, pins and keeps its workers by itself")
            for key in _PIPELINE:
                if getattr(own, key) not in (None, "torch", "none"):
                    self.ledger.note_override(key, getattr(own, key))
        return loader

    def _data_loader(self, loader: DataLoader[Any], stage: Any, lightning: Any) -> DataLoader[Any]:
        asked, training = self.asked, stage == "train"
        loader = self._loans.as_it_was(loader, training, self.trainer.current_epoch)
        loader = lightning(loader) if lightning else loader
        original, undo, own_workers = loader, ExitStack(), loader.num_workers
        if self.is_asked and type(loader) is DataLoader:
            loader = rebuild.changed(loader)
        elif self.is_asked:
            undo = self._loans.borrow(loader, training, self.trainer.current_epoch)
        if training:
            self._batch(undo, loader)
        may_change = training or not isinstance(loader.dataset, IterableDataset)
        # Under DALI these two are its threads and its queue, and the loader's own workers go on reading the files.
        if may_change and asked.loader == "torch" and (asked.workers is not None or asked.prefetch):
            rebuild.change(undo, loader, rebuild.with_workers(loader, asked.workers, asked.prefetch))
            if loader.num_workers not in (0, own_workers):
                undo.callback(fresh_randomness(loader))
        if training:
            self._record(asked.loader, loader.num_workers, loader.prefetch_factor, asked.cache)
        supply = self._supplier.supply(undo, loader, stage)
        if training:
            self.supply = supply
            if supply and supply.dali:
                self._record("dali", supply.dali.threads, supply.depth, self.ledger.applied.cache)
            elif own_workers:
                self.ledger.note_override("workers", own_workers)
            if self.is_asked:
                self._listen(undo, loader, original, starts_late=loader.num_workers > 0 and not own_workers)
        elif supply:
            Tap(undo, loader, original, wanted=None, starts_late=False, rank=0, supply=supply)
        return loader

    def _batch(self, undo: ExitStack, loader: DataLoader[Any]) -> None:
        world, has_size = self.world, rebuild.batch_size_of(loader) is not None
        if not has_size and self.resizes and (self.asked.batch_size or self.micro or loader.batch_sampler is None):
            maker = f"its {type(loader.batch_sampler).__name__}" if loader.batch_sampler else "the data set itself"
            asked = next((text for text in self._asked() if not text.startswith(INPUT_KEYS)), "devices")
            raise Unsupported(f"{asked} cannot resize this loader's batches, which are made by {maker}.")
        is_sharded = rebuild.shards_itself(loader)
        if is_sharded and world.tensor_parallel > 1:
            raise Unsupported("tensor_parallel needs the same data on each rank of a group. Remove DistributedSampler.")
        shares_out = world.is_ours and not is_sharded
        if not has_size and world.is_ours and (is_sharded or world.own_ranks > 1):
            self.ledger.note(
                NoteKind.DIFFERENT_TRAINING,
                f"{type(loader.batch_sampler).__name__} makes the batches, so the global batch follows the devices.",
            )
        if has_size:
            split = self._divide(loader)
            if shares_out and world.own_ranks > 1 and internals.adds_distributed_sampler(self.trainer):
                rebuild.change(undo, loader, rebuild.in_distributed_order(loader))
            rebuild.change(undo, loader, rebuild.resized(loader, split.batch if shares_out else split.micro))
        if shares_out and self.trainer.world_size > 1:
            rebuild.change(undo, loader, rebuild.shared_out(loader, world.rank, world.ranks))

    def _listen(self, undo: ExitStack, loader: DataLoader[Any], original: DataLoader[Any], starts_late: bool) -> None:
        wanted = functools.partial(spans_to_collate, self.micro) if self.may_split else None
        rank = self.world.rank if self.world.is_ours else 0
        if rank:  # or every rank's copy of the data set would draw the same augmentations
            reseed_generators([loader.dataset, loader.collate_fn], rank)
        is_first = self._tap is None
        self._tap = Tap(undo, loader, original, wanted, starts_late, rank, self.supply or Supply())
        if not is_first:
            return

        @wrap(self.undo, self.trainer.precision_plugin, "convert_input")
        def receive(original: Any, batch: Any) -> Any:
            if self.trainer.training and self._tap and len(internals.training_loaders(self.trainer)) == 1:
                self._receive(self._tap, batch)
            return original(batch)

    def _receive(self, tap: Tap, batch: Any) -> None:
        arrival = tap.take(batch)
        if arrival is None and not self._has_tapped:
            raise Unsupported(
                f"{next(iter(self._asked()), 'devices')} cannot reach {type(tap.loader).__name__}, which keeps an "
                "iterator from before the fit or makes its batches itself. Start the iterator in __iter__."
            )
        self._has_tapped, self.arrival = True, arrival or Arrival(batch)

    def _record(self, loader: str, workers: int, prefetch: int | None, cache: str) -> None:
        self.ledger.record(loader=loader, workers=workers, cache=cache, prefetch=prefetch if workers else None)
        if self.asked.prefetch and not workers and loader == "torch":
            self.ledger.skip("prefetch", "without workers nothing loads ahead")
        self.in_flight = (prefetch or 0) * (1 if loader == "dali" else workers)

    @staticmethod
    def size_of(loader: Any) -> int | None:
        if isinstance(loader, ImageLoader):
            return loader.batch_size
        return rebuild.batch_size_of(loader) if isinstance(loader, DataLoader) else None
