"""Fit a fresh copy of the project, plainly or under some of the settings, and leave nothing behind."""

import gc
import random
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch.utils.data import DataLoader

from trainperf._utils.optional import np
from trainperf._utils.patch import wrap
from trainperf.data.read_effects import PROBE_BYTES, StateSnapshot
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attach import attach_in
from trainperf.integrations.lightning.lightning_internals import Callback
from trainperf.integrations.lightning.placement import Placement, place
from trainperf.integrations.lightning.rehearsal import Done, quiet
from trainperf.sandbox.process import discarding_writes
from trainperf.settings import Settings
from trainperf.worker.equivalence.plan import RANK_KEYS, CheckPlan
from trainperf.worker.equivalence.rank_group import RankGroup
from trainperf.worker.equivalence.shared_lmdb import share_open_lmdb
from trainperf.worker.muted_trainer import mute_trainer

if TYPE_CHECKING:
    from trainperf.worker.lightning.worker import LightningWorker

# These save, show, time or stop a training, or run a fit of their own.
_UNWANTED = ["Checkpoint", "EarlyStopping", "ProgressBar", "ModelSummary", "Timer"]
_UNWANTED += ["BatchSizeFinder", "LearningRateFinder"]


class FitObserver(Callback):
    """Observes one short fit. It comes before the project's callbacks."""

    def prepare(self, undo: ExitStack, trainer: Any, module: Any) -> None:
        """Called before the fit. `undo` closes after it."""

    def loader(self, undo: ExitStack, trainer: Any, loader: Any, training: bool) -> Any:
        """The loader to use for one of the project's, before Lightning or the settings touch it."""
        return loader

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _drop_callbacks(trainer)  # again, for those from `configure_callbacks`

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Every short fit ends in an exception, which the project must not report as a failure of its own."""
        trainer.callbacks.clear()
        trainer.datamodule = None
        to_host = pl_module.cpu

        def to_host_if_possible() -> None:
            with suppress(RuntimeError):  # torch cannot move sharded weights while the last step's graph is alive
                to_host()

        pl_module.cpu = to_host_if_possible


@dataclass
class ShortFits:
    worker: "LightningWorker"
    group: RankGroup
    plan: CheckPlan
    count: int = 0  # of the fits so far, the same on every rank

    def uses_all_ranks(self, keys: Collection[str]) -> bool:
        """Whether a fit with these settings runs on all ranks."""
        return not self.plan.adds_ranks or any(key in RANK_KEYS for key in (*keys, *self.plan.kept))

    def run(self, keys: Collection[str], observer: FitObserver, settings: Settings | None = None) -> None:
        """With no keys, nothing is attached. Each rank must call this. It raises FitFailed on all or on none."""
        self.count += 1
        chosen = settings or self.plan.settings_with(keys)
        try:
            self.group.run(lambda: self._fit(keys, chosen, observer), self.uses_all_ranks(keys))
        finally:
            if self.plan.placement.accelerator == "cuda":
                gc.collect()
                torch.cuda.empty_cache()

    def _fit(self, keys: Collection[str], settings: Settings, observer: FitObserver) -> None:
        with ExitStack() as undo:
            undo.enter_context(quiet())
            share_open_lmdb(undo)
            with self.group.without_process_group():  # as for the real run, which was built before the ranks had joined
                workload = self.worker.build()
            trainer, module = workload.trainer, workload.module
            self._place(trainer, keys, settings)
            self._report_real_length(undo, trainer)
            mute_trainer(trainer, lambda *_, **__: None)
            disable_saving_and_end_hooks(undo, trainer)
            trainer.callbacks.insert(0, observer)
            _intercept_loaders(undo, trainer, lambda loader, training: observer.loader(undo, trainer, loader, training))
            observer.prepare(undo, trainer, module)
            undo.callback(internals.release_module, trainer)
            undo.callback(module.zero_grad)
            with discarding_writes(f"check-{self.count}"), suppress(Done):
                internals.package_of(trainer).Trainer.fit(trainer, module, **workload.data)

    def _place(self, trainer: Any, keys: Collection[str], settings: Settings) -> None:
        plan, on_all_ranks = self.plan, self.uses_all_ranks(keys)
        environment = self.worker.environment(trainer) if on_all_ranks else None
        if on_all_ranks and plan.adds_ranks:
            settings = settings.with_changes(accelerator=plan.placement.accelerator)
        else:
            place(trainer, self._plain_placement(on_all_ranks), Settings(), environment)
        if keys or plan.kept:
            attachment = attach_in(environment, trainer, settings, self.worker.trial.recipe.blocks)
            attachment.monitor.probes = attachment.is_guarded = False

    def _plain_placement(self, on_all_ranks: bool) -> Placement:
        placement = replace(self.plan.placement, strategy=self.plan.own_placement.strategy)
        first = placement.devices[:1] if isinstance(placement.devices, tuple) else 1
        return placement if on_all_ranks else replace(placement, devices=first, num_nodes=1)

    def _report_real_length(self, undo: ExitStack, trainer: Any) -> None:
        """Report the real run's length to the project, which sizes its schedules by it."""
        options, loop = self.worker.trial.options, trainer.fit_loop
        loop.epoch_loop.max_steps = options.max_steps or trainer.max_steps
        loop.max_epochs = self.worker.trainer.max_epochs
        estimate = type(trainer).estimated_stepping_batches.fget

        def planned(trainer: Any) -> float:
            estimate(trainer)  # projects rely on it to load the data
            return self.plan.planned_steps

        undo.enter_context(mock.patch.object(type(trainer), "estimated_stepping_batches", property(planned)))


def seed_all(seed: int, device: torch.device) -> None:
    # `torch.manual_seed` would record a stack trace for each kind of accelerator that is not in use.
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    if np:
        np.random.seed(seed % 2**32)
    random.seed(seed)


def _drop_callbacks(trainer: Any) -> None:
    unwanted = tuple(getattr(internals.part_of(trainer, "callbacks"), name) for name in _UNWANTED)
    if cli := sys.modules.get(f"{internals.package_name(trainer)}.cli"):
        unwanted += (cli.SaveConfigCallback,)  # it refuses to write its file a second time
    trainer.callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, unwanted)]


def disable_saving_and_end_hooks(undo: ExitStack, trainer: Any) -> None:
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


def _intercept_loaders(undo: ExitStack, trainer: Any, exchange: Callable[[Any, bool], Any]) -> None:
    @wrap(undo, trainer.strategy, "setup_environment")
    def outside_the_settings(set_up: Any) -> None:
        # By now an attachment has wrapped the same method, and takes the wrapper below away with its own.
        set_up()

        @internals.around_loader_preparation(ExitStack(), trainer)
        def prepare(original: Any, loader: Any, shuffle: bool, mode: Any) -> Any:
            # A command's fits share their datasets. Each must find them as they were, with no file left open.
            if isinstance(loader, DataLoader):
                state = StateSnapshot({"dataset": loader.dataset, "collate_fn": loader.collate_fn}, PROBE_BYTES)
                undo.callback(state.restore, keep_handles=False)
            return original(exchange(loader, mode == "train"), shuffle, mode)
