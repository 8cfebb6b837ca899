"""How long a trial trains: as long as the project does, as `max_steps` or `max_epochs` says, or without end."""

import functools
import math
from contextlib import ExitStack
from typing import Any

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.checkpoints import ENTRY
from trainperf.integrations.lightning.lightning_internals import Callback
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import Options
from trainperf.worker.targets.workload import HAS_DEFAULT_LENGTH

_MONITORING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class RunLength(Callback):
    """Schedules are often sized by the Trainer's limits. So a limit that was not overridden keeps the project's value
    for as long as possible, and is raised only when the training would otherwise end too soon.

    A step is one pass of the training loop that ends in an update, however many optimizers take part in it.
    """

    def __init__(self, trainer: Any, options: Options, notes: list[str], endless: bool = False) -> None:
        self.trainer, self.notes, self.endless = trainer, notes, endless
        self.steps, self.epochs = options.max_steps, options.max_epochs
        # What the checkpoint that is loaded means for `steps` and `epochs`. By default they include its training.
        self.counts_from_checkpoint = self.extends_past_checkpoint = self.continues_trial = False
        has_limit = trainer.max_epochs is not None or trainer.max_steps > 0
        self._is_known = bool(self.steps or self.epochs or (has_limit and not hasattr(trainer, HAS_DEFAULT_LENGTH)))
        self._steps_before_epoch, self._project_counts_epochs = 0, trainer.max_steps == -1
        self._was_fast_dev_run, self._tolerating = bool(trainer.fast_dev_run), ExitStack()
        if trainer.fast_dev_run and (self.steps or self.epochs or endless):
            self._end_fast_dev_run()
        elif trainer.fast_dev_run:
            self.notes.append(Note("The command sets fast_dev_run. Give max_steps to train on.", NoteKind.UNCERTAIN))
        if self.steps or self.epochs:
            timer = internals.part_of(trainer, "callbacks").Timer
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if not isinstance(callback, timer)]
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            self._set_limits()
        self._wrap_loop()
        trainer.callbacks.append(self)

    def planned_steps(self, steps_per_epoch: int | None = None) -> int | None:
        """The steps that the whole training would take from where this fit began. Call it after the first steps.

        `steps_per_epoch` is for a stream, whose length the Trainer does not know.
        """
        trainer, (max_steps, max_epochs, first_step, first_update) = self.trainer, self._at_start
        timers = (c for c in trainer.callbacks if isinstance(c, internals.part_of(trainer, "callbacks").Timer))
        if not self._is_known or any(timer.time_remaining() is not None for timer in timers):
            return None
        by_steps = by_epochs = math.inf
        if self.steps:
            by_steps = self.steps - first_step
        elif max_steps > 0 and not self.epochs and trainer.global_step > first_update:
            updates_per_step = (trainer.global_step - first_update) / trainer.trainperf.monitor.steps
            by_steps = (max_steps - first_update) / updates_per_step
        if self.epochs or (max_epochs > 0 and not self.steps):
            by_epochs = (self.epochs or max_epochs) * (steps_per_epoch or self._steps_per_epoch()) - first_step
        planned = min(by_steps, by_epochs)
        return math.ceil(planned) if 0 < planned < math.inf else None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[ENTRY]["length"] = [self.steps, self.epochs]

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self.continues_trial:
            self.steps, self.epochs = checkpoint.get(ENTRY, {}).get("length", [self.steps, self.epochs])
        elif self.counts_from_checkpoint or self.extends_past_checkpoint:
            if self._project_counts_epochs:
                internals.resume_by_epochs(trainer)
            steps, epochs = internals.progress_in(checkpoint)
            steps = checkpoint.get("global_step", 0) if pl_module.automatic_optimization else steps
            if self.steps and (self.counts_from_checkpoint or self.steps <= steps):
                self.steps += steps
                self.notes.append(f"max_steps counts from the project's checkpoint, which is at step {steps}.")
            if self.epochs and self.epochs <= epochs:
                self.epochs += epochs
                self.notes.append(f"max_epochs counts from the project's checkpoint, which is at epoch {epochs}.")
        self._set_limits()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._was_fast_dev_run:  # under which Lightning looks for no monitored metric
            self._tolerate_missing_metrics()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._steps_before_epoch = trainer.trainperf.monitor.steps

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # An exhausted stream would otherwise give empty epochs for ever.
        if trainer.trainperf.monitor.steps > self._steps_before_epoch:
            self._raise_epoch_limit(trainer.current_epoch + 1)

    def _end_fast_dev_run(self) -> None:
        trainer = self.trainer
        trainer.fast_dev_run, trainer.fit_loop.epoch_loop.max_steps = False, -1
        trainer.limit_train_batches = trainer.limit_val_batches = 1.0
        self._is_known = bool(self.steps or self.epochs)
        self.notes.append(Note("The command's fast_dev_run was switched off.", NoteKind.OVERRIDE))

    def _set_limits(self) -> None:
        loop = self.trainer.fit_loop
        loop.epoch_loop.max_steps = self.steps or loop.epoch_loop.max_steps
        loop.max_epochs = self.epochs or loop.max_epochs

    def _wrap_loop(self) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop

        @wrap(None, loop, "setup_data")
        def load(original: Any) -> None:
            original()
            # A schedule that is sized by `estimated_stepping_batches` must last for the whole trial.
            per_epoch = self._steps_per_epoch()
            if not 0 < per_epoch < math.inf:
                return
            if self.steps and not self.epochs and loop.max_epochs > 0:
                loop.max_epochs = max(loop.max_epochs, math.ceil(self.steps / per_epoch))
            if self.epochs and not self.steps and trainer.max_steps > 0:
                loop.epoch_loop.max_steps = max(trainer.max_steps, self.epochs * int(per_epoch))

        @wrap(None, loop, "run")
        def run(original: Any) -> None:
            self._at_start = trainer.max_steps, trainer.max_epochs, self._steps_done(), trainer.global_step
            if self.endless or not (self.steps and self._steps_done() >= self.steps):
                self._raise_step_limit()
                # A resumed fit may first finish an epoch that has no batch left.
                if trainer.global_step:
                    self._raise_epoch_limit(loop.epoch_progress.current.processed + 1)
            with self._tolerating:
                original()

        @wrap(None, loop.epoch_loop, "on_advance_end")
        def end_batch(original: Any, fetcher: Any) -> None:
            if not internals.accumulates(trainer):
                self._after_step()
            original(fetcher)

    def _steps_per_epoch(self) -> float:
        batches = self.trainer.num_training_batches
        return math.ceil(batches / self.trainer.accumulate_grad_batches) if math.isfinite(batches) else math.inf

    def _steps_done(self) -> int:
        trainer = self.trainer
        return (
            trainer.global_step if trainer.lightning_module.automatic_optimization else internals.logged_step(trainer)
        )

    def _raise_step_limit(self) -> None:
        trainer = self.trainer
        if (self.endless or self.steps or self.epochs) and 0 < trainer.max_steps <= trainer.global_step:
            trainer.fit_loop.epoch_loop.max_steps = 2 * trainer.global_step

    def _raise_epoch_limit(self, epochs_done: int) -> None:
        trainer = self.trainer
        wants_more = self.endless or (self.steps and not self.epochs and self._steps_done() < self.steps)
        if wants_more and 0 < trainer.max_epochs <= epochs_done:
            trainer.fit_loop.max_epochs = 2 * epochs_done

    def _after_step(self) -> None:
        trainer = self.trainer
        if self.endless or not self._was_last_step():
            self._raise_step_limit()
            return
        # Lightning then validates, even within an epoch or in one that it would have skipped.
        trainer.should_stop = True
        trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        trainer.check_val_every_n_epoch = trainer.check_val_every_n_epoch and 1
        # The project may compute a monitored metric only at the points where it validates itself.
        self._tolerate_missing_metrics()

    def _tolerate_missing_metrics(self) -> None:
        self._tolerating.close()
        for callback in (*self.trainer.checkpoint_callbacks, *self.trainer.early_stopping_callbacks):
            for hook in _MONITORING_HOOKS if getattr(callback, "monitor", None) else ():
                wrap(self._tolerating, callback, hook)(functools.partial(_tolerate, callback, self.notes))

    def _was_last_step(self) -> bool:
        trainer = self.trainer
        ends_last_epoch = trainer.is_last_batch and 0 < trainer.max_epochs <= trainer.current_epoch + 1
        if self.steps:
            # Lightning counts this step only after the validation.
            steps = self._steps_done() + (0 if trainer.lightning_module.automatic_optimization else 1)
            return steps >= self.steps or bool(self.epochs and ends_last_epoch)
        return ends_last_epoch or (not self.epochs and 0 < trainer.max_steps <= trainer.global_step)


def _tolerate(callback: Any, notes: list[str], hook: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    """Run a callback's hook. If it raises for want of its metric, that costs a note and not the trial."""
    refusals = RuntimeError, internals.part_of(trainer, "utilities.exceptions").MisconfigurationException
    try:
        hook(trainer, *args, **kwargs)
    except refusals as error:
        if callback.monitor in trainer.callback_metrics or callback.monitor not in str(error):
            raise
        text = (
            f"{type(callback).__name__} monitors {callback.monitor}, which had not been logged when the trial "
            "validated. A real run fails if its own validations do not log it."
        )
        if text not in notes:
            notes.append(Note(text, NoteKind.NOT_MEASURED))
