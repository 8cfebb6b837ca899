"""Fit a project's own Trainer out for a trial."""

import os
from collections.abc import Callable
from typing import Any

from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.sandbox.checkpoints import guard_folders_of
from trainperf.sandbox.loggers import Muted


def quieten(trainer: Any, log_metrics: Callable[..., None], keeps_bar: bool = False) -> None:
    """What the module logs then goes to `log_metrics`, and nowhere else."""
    _keep_checkpoint_folders(trainer)
    guard_folders_of(trainer)
    loggers = [logger for logger in trainer.loggers if isinstance(logger, Muted)]
    trainer.loggers = loggers or [internals.part_of(trainer, "loggers.logger").DummyLogger()]
    trainer.loggers[0].log_metrics = log_metrics
    if trainer.progress_bar_callback and not keeps_bar:  # it would add a line to the trial's log for each step
        trainer.progress_bar_callback.disable()


def _keep_checkpoint_folders(trainer: Any) -> None:
    """A ModelCheckpoint without `dirpath` asks the logger, and `ckpt_path="last"` must look where the real one says."""
    folder = vars(trainer.loggers[0]).get("project_log_dir") if trainer.loggers else trainer.default_root_dir
    for callback in trainer.checkpoint_callbacks if folder else ():
        if getattr(callback, "dirpath", "") is None:
            callback.dirpath = os.path.join(folder, "checkpoints")
