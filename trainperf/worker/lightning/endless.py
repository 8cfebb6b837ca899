"""Training steps that are only timed: no checkpoints, as a rule no validation, and nothing that ends the run."""

import math
from contextlib import ExitStack
from typing import Any

import torch

from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.lightning_internals import Callback

_NEVER = 10**9


class EndlessFit(Callback):
    """`steps` is how many the caller will let run, if it knows. With `validates`, validation is left as it is."""

    def __init__(self, steps: int | None, validates: bool = False) -> None:
        self.steps, self.validates = steps, validates
        self._validation_metrics: dict[str, Any] = {}
        self._uncompiled = ExitStack()

    def prepare(self, trainer: Any) -> None:
        # Lightning then ignores `should_stop`, whether early stopping, `max_time` or the module sets it.
        trainer.fit_loop.min_epochs = _NEVER
        if self.validates:
            return
        # Hooks at the end of an epoch often read what validation logged. One batch of the sanity check supplies it.
        trainer.num_sanity_val_steps = min(1, trainer.num_sanity_val_steps)
        if not trainer.num_sanity_val_steps:
            trainer.limit_val_batches = 0

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.validates:
            self._uncompiled.enter_context(torch.compiler.set_stance("force_eager"))

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._uncompiled.close()
        self._validation_metrics = dict(trainer.callback_metrics)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.validates:
            trainer.limit_val_batches = 0
            trainer.callback_metrics.update(self._validation_metrics)
        trainer.trainperf.monitor.expect(self.steps or math.inf)
        # Only now, because the module's `configure_callbacks` may add some. They stay, since hooks may look them up.
        for callback in trainer.early_stopping_callbacks:
            callback.strict = False
        for callback in trainer.checkpoint_callbacks:
            callback.save_top_k, callback.save_last, callback.save_on_exception = 0, False, False
        # A schedule such as OneCycleLR raises once it has passed its last step.
        internals.stop_schedulers(trainer)
        for config in trainer.lr_scheduler_configs:
            config.scheduler.__class__ = _stopped(type(config.scheduler))


def _stopped(scheduler: type) -> type:
    """For modules that step their schedulers by hand. An attribute would end up in the scheduler's `state_dict`."""
    return type(scheduler.__name__, (scheduler,), {"step": lambda *_, **__: None})
