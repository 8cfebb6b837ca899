"""Short side runs on a copy of a module: one fixed batch, no logs, no files, and no hooks for the end of training."""

import contextlib
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler, _DatasetKind

from trainperf.data.images.image_loader import ImageLoader
from trainperf.data.loaders import rebuild
from trainperf.settings import Settings
from trainperf.trainer.trainer import Trainer

_STEPS = 4


class Done(BaseException):
    """Ends a rehearsal before the module can save or report anything."""


class Rehearsal(Trainer):
    def __init__(self, settings: Settings, **arguments: Any) -> None:
        plain = replace(settings, loader="torch", workers=None, prefetch=None, cache="none")
        with quiet():
            super().__init__(
                plain,
                logger=DummyLogger(),
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                limit_val_batches=0,
                # Long enough for any schedule that is derived from it.
                max_steps=1000,
                max_epochs=1000,
                **arguments,
            )

    def rehearse(self, module: LightningModule, data: dict[str, Any], done: Callable[[], bool]) -> None:
        """Train until `done` says so after a step, or for a few steps at most."""

        def check() -> None:
            if done() or self._monitor.steps >= _STEPS:
                raise Done

        self._monitor.on_step.append(check)
        with isolate_rng(), quiet(), contextlib.suppress(Done):
            self.fit(module, **data)

    def _source(self, loader: Any) -> Any:
        if isinstance(loader, ImageLoader):
            return replace(loader, loader="torch", workers=0, cache="none")
        if not isinstance(loader, DataLoader):
            return loader
        loader = rebuild.changed(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)
        size = rebuild.batch_size_of(loader)
        if size is None:
            return loader
        # The samples are read once, so that every rehearsal sees the same augmentation. The sampler is left alone.
        wanted = self.settings.batch_size or size * (1 if self._monitor.loaders.owns_ranks else self.world_size)
        dataset: Any = loader.dataset
        if isinstance(dataset, IterableDataset):
            samples = list(itertools.islice(dataset, wanted))
        else:
            samples = [dataset[i] for i in np.linspace(0, len(dataset) - 1, wanted, dtype=int).tolist()]
        samples *= _STEPS
        sampler = SequentialSampler(samples)
        batches = BatchSampler(sampler, size, False)
        frozen = {"dataset": samples, "sampler": sampler, "batch_sampler": batches, "generator": None}
        return rebuild.changed(loader, **frozen, drop_last=False, _dataset_kind=_DatasetKind.Map)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
