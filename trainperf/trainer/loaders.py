"""Apply the batch and input settings to each loader as Lightning asks for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DataLoader, IterableDataset

from trainperf.applied import Ledger
from trainperf.data.images.image_loader import ImageLoader
from trainperf.data.images.sources import Arrays
from trainperf.data.loaders import rebuild
from trainperf.data.loaders.folder_cache import with_cache
from trainperf.data.loaders.samplers import SplitBatches
from trainperf.errors import Unsupported
from trainperf.measure.batches import count_samples
from trainperf.rules import Split, split_batch
from trainperf.settings import Settings

_PIPELINE = ("loader", "workers", "prefetch", "cache")


@dataclass
class Loaders:
    trainer: Trainer
    settings: Settings
    applied: Ledger
    split: Split | None = None  # set once the training batch is ours to divide
    train: Any = None
    in_flight: int = 0
    fill_seconds: float = 0.0

    @property
    def ranks(self) -> int:
        """Ranks that see different data."""
        return self.trainer.world_size // self.settings.tensor_parallel

    @property
    def rank(self) -> int:
        return self.trainer.global_rank // self.settings.tensor_parallel

    @property
    def owns_ranks(self) -> bool:
        """Whether the ranks come from the settings. From Lightning's arguments, each takes a batch of its own."""
        asked = self.settings.devices is not None or self.settings.num_nodes > 1 or self.settings.tensor_parallel > 1
        return asked and self.trainer.world_size > 1

    @property
    def resizes(self) -> bool:
        return bool(self.settings.batch_size or self.settings.micro_batch_size or self.owns_ranks)

    def prepare(self, loader: Any, stage: RunningStage, lightning: Callable[[Any], Any]) -> Any:
        """`lightning` is what Lightning would do to the loader, which is to give it a distributed sampler."""
        training = stage == RunningStage.TRAINING
        if isinstance(loader, ImageLoader):
            loader = self._images(loader, training)
        elif isinstance(loader, DataLoader):
            # Otherwise validation runs whole on every rank: exact, however the module logs its metrics.
            ours = self.resizes if training else self.owns_ranks and stage != RunningStage.PREDICTING
            loader = self._data_loader(loader if ours else lightning(loader), training)
        elif training and (asked := self._asked()):
            raise Unsupported(f"{asked[0]} needs a DataLoader to rebuild, and the data is a {type(loader).__name__}.")
        if training:
            self.train = loader
        return loader

    def count(self, batch: Any, position: int) -> tuple[int, int]:
        """The real samples in this rank's training batch, and in those of all ranks."""
        pieces = getattr(self.train, "batch_sampler", None)
        if isinstance(pieces, SplitBatches) and pieces.counts:
            own, total = pieces.counts.popleft()
            return own, total * self.ranks // pieces.split.ranks
        own = count_samples(batch, self.train, position)
        return own, own * self.ranks

    def _asked(self) -> list[str]:
        keys = (*_PIPELINE, "batch_size", "micro_batch_size", *(["devices", "num_nodes"] if self.owns_ranks else []))
        return [f"{key}={value}" for key, value in self.settings.changed().items() if key in keys]

    def _divide(self, own_batch: int) -> Split:
        settings, trainer = self.settings, self.trainer
        batch = settings.batch_size or own_batch * (1 if self.owns_ranks else self.ranks)
        micro = self.applied.applied.micro_batch_size if settings.micro_batch_size else None
        split = split_batch(batch, micro if isinstance(micro, int) else None, self.ranks)
        if split.accumulate > 1:
            if not trainer.lightning_module.automatic_optimization:
                raise Unsupported("micro_batch_size needs automatic optimization, and this module steps by hand.")
            trainer.accumulate_grad_batches = split.accumulate
        elif settings.micro_batch_size:
            self.applied.no_effect["micro_batch_size"] = "it is the whole batch of a device"
        self.applied.record(batch_size=batch, micro_batch_size=split.micro)
        self.split = split if self.resizes else None
        return split

    def _images(self, loader: ImageLoader, training: bool) -> ImageLoader:
        if training:
            split = self._divide(loader.batch_size)
        else:
            own = self.settings.batch_size or loader.batch_size
            shared = self.settings.batch_size or self.owns_ranks
            micro = self._smaller(max(1, own // self.ranks) if shared else own)
            split = Split(micro * self.ranks, micro, self.ranks)
        changes = {key: value for key, value in self.settings.changed().items() if key in _PIPELINE}
        loader = replace(
            loader,
            plan=replace(loader.plan, split=split, rank=self.rank),
            device=self.trainer.strategy.root_device,
            channels_last=loader.channels_last or self.applied.applied.channels_last,
            **changes,
        )
        loader.prepare()
        self.fill_seconds += loader.fill_seconds
        if training:
            self._record(loader.loader, loader.workers or 0, loader.prefetch, loader.cache)
            if isinstance(loader.plan.source, Arrays) and loader.cache != "none":
                self.applied.skip("cache", "this data set is in memory already")
        return loader

    def _smaller(self, batch: int) -> int:
        """Validation must fit where training does."""
        micro = self.applied.applied.micro_batch_size if self.settings.micro_batch_size else None
        return min(batch, micro) if isinstance(micro, int) else batch

    def _data_loader(self, loader: DataLoader[Any], training: bool) -> DataLoader[Any]:
        settings, own = self.settings, rebuild.batch_size_of(loader)
        if settings.loader == "dali":
            raise Unsupported(
                "loader=dali cannot run a Python data set. Use trainperf.data.ImageFolderDataModule, or loader=torch."
            )
        accumulate, iterable = 1, isinstance(loader.dataset, IterableDataset)
        if training and (own or self.resizes):
            split = self._divide(own) if own else self._custom_batches(loader)
            accumulate = split.accumulate
            loader = rebuild.with_split(loader, split, self.rank, self.trainer.world_size) if self.resizes else loader
        elif own and self._smaller(own) < own and not loader.drop_last:
            loader = rebuild.with_batch_size(loader, self._smaller(own))
        tuned = settings.workers is not None or settings.prefetch or accumulate > 1
        if tuned and (training or not iterable):
            loader = rebuild.with_workers(loader, settings.workers, settings.prefetch, accumulate)
        if settings.cache != "none":
            loader = self._cached(loader, training)
        if training:
            prefetch = (loader.prefetch_factor or 0) // accumulate
            self._record("torch", loader.num_workers, prefetch, settings.cache)
        return loader

    def _custom_batches(self, loader: DataLoader[Any]) -> Split:
        if self.settings.batch_size or self.settings.micro_batch_size or loader.batch_sampler is None:
            maker = f"its {type(loader.batch_sampler).__name__}" if loader.batch_sampler else "the data set itself"
            asked = next(text for text in self._asked() if not text.startswith(_PIPELINE))
            raise Unsupported(f"{asked} cannot resize this loader's batches, which are made by {maker}.")
        self.split = Split(self.ranks, 1, self.ranks)
        return self.split

    def _cached(self, loader: DataLoader[Any], training: bool) -> DataLoader[Any]:
        start = time.perf_counter()
        dataset = with_cache(loader.dataset, self.settings.cache)
        self.fill_seconds += time.perf_counter() - start
        if dataset is None and training:
            raise Unsupported(
                f"cache={self.settings.cache} cannot split loading from transforms in {type(loader.dataset).__name__}. "
                "Use torchvision's ImageFolder or DatasetFolder, or trainperf.data.ImageFolderDataModule."
            )
        return loader if dataset is None else rebuild.changed(loader, dataset=dataset)

    def _record(self, loader: str, workers: int, prefetch: int | None, cache: str) -> None:
        self.applied.record(loader=loader, workers=workers, cache=cache)
        self.applied.record(prefetch=prefetch if workers else None)
        if self.settings.prefetch and not workers:
            self.applied.skip("prefetch", "without workers nothing loads ahead")
        self.in_flight = (prefetch or 0) * (1 if loader == "dali" else workers)
