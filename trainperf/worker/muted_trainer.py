"""Prepare a project's own Trainer for a trial: mute its loggers, and keep the data that its hooks prepare."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.sandbox.layers import preparing_data
from trainperf.sandbox.loggers import Muted

_DATA_HOOKS = (".prepare_data", ".setup", "_dataloader")


def mute_trainer(trainer: Any, log_metrics: Callable[..., None], keeps_bar: bool = False) -> None:
    """What the module logs then goes to `log_metrics`, and nowhere else."""
    _keep_checkpoint_folders(trainer)
    _keep_prepared_data(trainer)
    loggers = [logger for logger in trainer.loggers if isinstance(logger, Muted)]
    trainer.loggers = loggers or [internals.part_of(trainer, "loggers.logger").DummyLogger()]
    trainer.loggers[0].log_metrics = log_metrics
    if trainer.progress_bar_callback and not keeps_bar:  # it would add a line to the trial's log for each step
        trainer.progress_bar_callback.disable()


def _keep_prepared_data(trainer: Any) -> None:
    """Lightning calls every hook within its profiler, which shows when the data hooks of a module or DataModule run."""
    until_training = contextlib.ExitStack()

    @wrap(until_training, trainer.profiler, "profile")
    @contextlib.contextmanager
    def profile(original: Any, action: str) -> Iterator[None]:
        if action == "run_training_epoch":
            until_training.close()
        is_data_hook = action.endswith(_DATA_HOOKS) and action.startswith("[Lightning")
        with original(action), preparing_data() if is_data_hook else contextlib.nullcontext():
            yield


def _keep_checkpoint_folders(trainer: Any) -> None:
    """A ModelCheckpoint without `dirpath` asks the logger, and `ckpt_path="last"` must look where the real one says."""
    folder = vars(trainer.loggers[0]).get("project_log_dir") if trainer.loggers else trainer.default_root_dir
    for callback in trainer.checkpoint_callbacks if folder else ():
        if getattr(callback, "dirpath", "") is None:
            callback.dirpath = os.path.join(folder, "checkpoints")
