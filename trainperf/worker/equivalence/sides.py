"""Fit a fresh copy of the project, plainly or under some of the settings, and leave nothing behind."""

import gc
import random
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from lightning.pytorch import Callback

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attach import attach_in
from trainperf.integrations.lightning.placement import Placement, place
from trainperf.integrations.lightning.rehearsal import Done, quiet
from trainperf.settings import Settings
from trainperf.worker.context import Worker
from trainperf.worker.equivalence.peers import Peers
from trainperf.worker.equivalence.scope import RANKS, Scope
from trainperf.worker.equivalence.scratch import writing_to_scratch
from trainperf.worker.muted_trainer import quieten

# These save, show, time or stop a training, or run a fit of their own.
_UNWANTED = ["Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "Timer"]
_UNWANTED += ["BatchSizeFinder", "LearningRateFinder"]


class Watcher(Callback):
    """What one side is run for. It comes before the project's callbacks."""

    def prepare(self, undo: ExitStack, trainer: Any, module: Any) -> None:
        """Called before the fit. `undo` closes after it."""

    def loader(self, undo: ExitStack, trainer: Any, loader: Any, training: bool) -> Any:
        """The loader to use for one of the project's, before Lightning or the settings touch it."""
        return loader

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _drop_callbacks(trainer)  # again, for those from `configure_callbacks`

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Every side ends in an exception, which the project must not report as a failure of its own."""
        trainer.callbacks.clear()
        trainer.datamodule = None
        to_host = pl_module.cpu

        def to_host_if_possible() -> None:
            with suppress(RuntimeError):  # torch cannot move sharded weights while the last step's graph is alive
                to_host()

        pl_module.cpu = to_host_if_possible


@dataclass
class Sides:
    worker: Worker
    peers: Peers
    scope: Scope

    def is_together(self, keys: Collection[str]) -> bool:
        """Whether a side with these settings runs on all ranks."""
        return not self.scope.adds_ranks or any(key in RANKS for key in (*keys, *self.scope.kept))

    def run(self, keys: Collection[str], watcher: Watcher, settings: Settings | None = None) -> None:
        """With no keys, nothing is attached. Each rank must call this. It raises SideFailed on all or on none."""
        chosen = settings or self.scope.settings_with(keys)
        try:
            self.peers.run(lambda: self._fit(keys, chosen, watcher), self.is_together(keys))
        finally:
            if self.scope.placement.accelerator == "cuda":
                gc.collect()
                torch.cuda.empty_cache()

    def _fit(self, keys: Collection[str], settings: Settings, watcher: Watcher) -> None:
        with ExitStack() as undo:
            undo.enter_context(quiet())
            with self.peers.apart():  # as for the real run, which was built before the ranks had joined
                workload = self.worker.build()
            trainer, module = workload.trainer, workload.module
            self._place(trainer, keys, settings)
            self._as_long_as_the_real_run(undo, trainer)
            quieten(trainer, lambda *_, **__: None)
            make_harmless(undo, trainer)
            trainer.callbacks.insert(0, watcher)
            _hand_over_loaders(undo, trainer, lambda loader, training: watcher.loader(undo, trainer, loader, training))
            watcher.prepare(undo, trainer, module)
            undo.callback(internals.release_module, trainer)
            undo.callback(module.zero_grad)
            with writing_to_scratch(), suppress(Done):
                internals.package_of(trainer).Trainer.fit(trainer, module, **workload.data)

    def _place(self, trainer: Any, keys: Collection[str], settings: Settings) -> None:
        scope, together = self.scope, self.is_together(keys)
        environment = self.worker.environment(trainer) if together else None
        if together and scope.adds_ranks:
            settings = settings.with_changes(accelerator=scope.placement.accelerator)
        else:
            place(trainer, self._plain_placement(together), Settings(), environment)
        if keys or scope.kept:
            attach_in(environment, trainer, settings, self.worker.trial.recipe.blocks).monitor.probes = False

    def _plain_placement(self, together: bool) -> Placement:
        placement = replace(self.scope.placement, strategy=self.scope.own_placement.strategy)
        first = placement.devices[:1] if isinstance(placement.devices, tuple) else 1
        return placement if together else replace(placement, devices=first, num_nodes=1)

    def _as_long_as_the_real_run(self, undo: ExitStack, trainer: Any) -> None:
        """To the project, which sizes its schedules by these."""
        options, loop = self.worker.trial.options, trainer.fit_loop
        loop.epoch_loop.max_steps = options.max_steps or trainer.max_steps
        loop.max_epochs = self.worker.trainer.max_epochs
        estimate = type(trainer).estimated_stepping_batches.fget

        def planned(trainer: Any) -> float:
            estimate(trainer)  # projects rely on it to load the data
            return self.scope.planned_steps

        undo.enter_context(mock.patch.object(type(trainer), "estimated_stepping_batches", property(planned)))


def seed_all(seed: int, device: torch.device) -> None:
    # `torch.manual_seed` would record a stack trace for each kind of accelerator that is not in use.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _drop_callbacks(trainer: Any) -> None:
    unwanted = tuple(getattr(internals.part_of(trainer, "callbacks"), name) for name in _UNWANTED)
    if cli := sys.modules.get(f"{internals.package_name(trainer)}.cli"):
        unwanted += (cli.SaveConfigCallback,)  # it refuses to write its file a second time
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, unwanted)]


def make_harmless(undo: ExitStack, trainer: Any) -> None:
    """The fit then saves no checkpoint, and raises Done before the hooks for the end of training."""
    _drop_callbacks(trainer)
    trainer.save_checkpoint = lambda *_, **__: None
    internals.ignore_signals(trainer)

    @wrap(undo, trainer.fit_loop, "run")
    def run(original: Any) -> None:
        original()
        raise Done  # there was nothing to train on

    @wrap(undo, trainer.fit_loop, "on_run_end")
    def end(original: Any) -> None:
        raise Done


def _hand_over_loaders(undo: ExitStack, trainer: Any, exchange: Callable[[Any, bool], Any]) -> None:
    @wrap(undo, trainer.strategy, "setup_environment")
    def outside_the_settings(set_up: Any) -> None:
        # By now an attachment has wrapped the same method, and takes the wrapper below away with its own.
        set_up()

        @internals.around_loader_preparation(ExitStack(), trainer)
        def prepare(original: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
            return original(exchange(loader, mode == "train"), shuffle, mode)
