"""Rehearsals: a few steps on a copy of the module and one fixed batch, with no logs, files or hooks for the end."""

import contextlib
import copy
import functools
import gc
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, SequentialSampler

from trainperf._utils import torch_internals
from trainperf._utils.optional import np
from trainperf._utils.rng import preserve_rng
from trainperf._utils.step import Step
from trainperf.core.auto_memory import MemoryPlanner, cannot_measure, free_memory
from trainperf.core.run import Run
from trainperf.data.loader import rebuild
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attachment import configure
from trainperf.integrations.lightning.hooks import start_run
from trainperf.integrations.lightning.lightning_internals import LambdaCallback
from trainperf.settings import INPUT_KEYS
from trainperf.techniques.blocks import find_blocks

_STEPS = 4
# Long enough for any schedule that is derived from it.
_LENGTH = 1000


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
            max_steps=_LENGTH,
            max_epochs=_LENGTH,
            **defaults | arguments,
        )


def settle_auto(run: Run, trainer: Any) -> None:
    """The replays need a first step, and the loaders need their outcome. So they are made in a rehearsal."""
    run.model = module = trainer.lightning_module
    if run.settings.micro_batch_size != "auto" and not find_blocks(module, run.blocks):
        return
    with preserve_rng():
        loader = internals.new_training_loader(trainer)
    run.loaders.context = run.adapter.loader_context()
    # Untrimmed, since a later batch may have no padding to cut.
    settings = run.settings.without(*INPUT_KEYS, "compile", "trim_padding", "batch_size")
    if rebuild.batch_size_of(loader):
        settings = settings.with_changes(batch_size=run.loaders.global_batch_size(loader))
    free, is_settled = free_memory(run), False

    def first_step(step: Step, batch: Any) -> None:
        nonlocal is_settled
        MemoryPlanner(run, side.trainperf.run, step, batch, free).settle()
        is_settled = True
        raise Done

    side = _on_the_same_ranks(trainer)
    attachment = configure(None, side, settings, trainer.trainperf.blocks)
    attachment.monitor.probes = attachment.is_guarded = False
    internals.around_every_run(side, _run_unsettled)
    side.callbacks.append(LambdaCallback(on_fit_start=lambda *_: side.trainperf.run.step_wrappers.append(first_step)))
    data = (
        {"train_dataloaders": loader} if trainer.datamodule is None else {"datamodule": copy.copy(trainer.datamodule)}
    )
    rehearse(side, copy.deepcopy(module), data, done=lambda: True)
    internals.release_module(side)
    del side.trainperf
    gc.collect()
    torch.cuda.empty_cache()
    if not is_settled:
        raise cannot_measure(run.settings)


def _run_unsettled(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as undo:
        start_run(undo, trainer)
        return original(trainer, *args, **kwargs)


def _on_the_same_ranks(trainer: Any) -> Any:
    """A side trainer with the project's own precision."""
    kind = trainer.strategy.root_device.type
    placement = {"accelerator": kind, "devices": trainer.device_ids if kind == "cuda" else trainer.num_devices}
    if trainer.world_size > 1:
        placement |= {"num_nodes": trainer.num_nodes, "plugins": [trainer.strategy.cluster_environment]}
        placement["strategy"] = "ddp_find_unused_parameters_true"
    is_given = "precision" in trainer.trainperf.run.settings.given()
    return side_trainer(trainer, **placement, precision=None if is_given else trainer.precision)


def rehearse(side: Any, module: Any, data: dict[str, Any], done: Callable[[], bool]) -> None:
    """Train with an attached side trainer until `done` says so after a step, or for a few steps at most."""
    monitor = side.trainperf.monitor

    def check() -> None:
        if done() or monitor.steps >= _STEPS:
            raise Done

    monitor.on_step.append(check)
    side.trainperf.replace_loader = functools.partial(_one_batch, side)
    with preserve_rng(), quiet(), contextlib.suppress(Done):
        side.fit(module, **data)


def _one_batch(side: Any, loader: Any) -> Any:
    """A loader that gives the same batch again and again, in this process."""
    loader = rebuild.without_workers(loader)
    size = rebuild.batch_size_of(loader)
    if size is None or not isinstance(loader, DataLoader):
        return loader
    # The samples are read once, so that every step sees the same augmentation. The sampler is left alone.
    wanted = side.trainperf.run.loaders.global_batch_size(loader)
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        samples = list(itertools.islice(dataset, wanted))
    else:
        samples = [dataset[i] for i in np.linspace(0, len(dataset) - 1, wanted, dtype=int).tolist()]
    samples *= _LENGTH
    sampler = SequentialSampler(samples)
    frozen = {"dataset": samples, "sampler": sampler, "batch_sampler": BatchSampler(sampler, size, False)}
    return rebuild.copy_with(loader, **frozen, generator=None, drop_last=False, **torch_internals.MAP_STYLE_LOADER)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
