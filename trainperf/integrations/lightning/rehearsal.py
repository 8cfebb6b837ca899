"""Short side runs on a copy of a module: one fixed batch, no logs, no files, and no hooks for the end of training."""

import contextlib
import functools
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from trainperf._utils import torch_internals
from trainperf.data.image_folder.image_loader import ImageLoader
from trainperf.data.loader import rebuild
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.settings import INPUT_KEYS, Settings

_STEPS = 4
# Long enough for any schedule that is derived from it.
REHEARSAL_LENGTH = 1000


class Done(BaseException):
    """Ends a rehearsal before the module can save or report anything."""


def side_trainer(like: Any, **arguments: Any) -> Any:
    """A quiet Trainer on one device, from the same copy of Lightning as the trainer or module `like`."""
    environment = internals.part_of(like, "plugins.environments").LightningEnvironment()
    defaults = {"devices": 1, "plugins": [environment], "limit_val_batches": 0}
    with quiet():
        return internals.package_of(like).Trainer(
            logger=internals.part_of(like, "loggers.logger").DummyLogger(),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            max_steps=REHEARSAL_LENGTH,
            max_epochs=REHEARSAL_LENGTH,
            **defaults | arguments,
        )


def without_input_settings(settings: Settings) -> Settings:
    return settings.without(*INPUT_KEYS)


def rehearse(side: Any, module: Any, data: dict[str, Any], done: Callable[[], bool]) -> None:
    """Train with an attached side trainer until `done` says so after a step, or for a few steps at most."""
    monitor = side.trainperf.monitor

    def check() -> None:
        if done() or monitor.steps >= _STEPS:
            raise Done

    monitor.on_step.append(check)
    side.trainperf.replace_loader = functools.partial(_one_batch, monitor)
    with isolate_rng(), quiet(), contextlib.suppress(Done):
        side.fit(module, **data)


def _one_batch(monitor: Any, loader: Any) -> Any:
    """A loader that gives the same batch again and again, in this process."""
    if isinstance(loader, ImageLoader):
        return replace(loader, loader="torch", workers=0, cache="none")
    if not isinstance(loader, DataLoader):
        return loader
    loader = rebuild.changed(loader, **rebuild.NO_WORKERS)
    size = rebuild.batch_size_of(loader)
    if size is None:
        return loader
    # The samples are read once, so that every rehearsal sees the same augmentation. The sampler is left alone.
    wanted = monitor.loaders.whole_batch(loader)
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        samples = list(itertools.islice(dataset, wanted))
    else:
        samples = [dataset[i] for i in np.linspace(0, len(dataset) - 1, wanted, dtype=int).tolist()]
    samples *= _STEPS
    sampler = SequentialSampler(samples)
    frozen = {"dataset": samples, "sampler": sampler, "batch_sampler": BatchSampler(sampler, size, False)}
    return rebuild.changed(loader, **frozen, generator=None, drop_last=False, **torch_internals.MAP_STYLE_LOADER)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
