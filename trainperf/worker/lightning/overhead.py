"""Time what a run does besides computing: its hooks, its loggers and its checkpoints."""

import inspect
import math
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainperf._utils import pauses
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.measure.memory import MB
from trainperf.measure.stopwatch import Stopwatch
from trainperf.records.whole_run import Durations, HookCost, RunCounts, WholeRun
from trainperf.sandbox.loggers import Muted, unmuted
from trainperf.worker.survey.prediction import Overhead

_LOGGING = "logging"
# These write to local files only, so a survey can run them.
_LOCAL_LOGGERS = ("CSVLogger", "TensorBoardLogger")
# These belong to the step: they move its batch.
_PART_OF_THE_STEP = ("on_before_batch_transfer", "on_after_batch_transfer")


class TrainerOverhead(Overhead):
    """Create it once the module's own callbacks are there."""

    def __init__(self, undo: ExitStack, trainer: Any, watch: Stopwatch, folder: Path) -> None:
        self.trainer, self.folder = trainer, folder
        self.hooks, self.saving = time_hooks(trainer, watch), savings(trainer)
        self.loggers = Loggers(undo, trainer, watch, folder)

    def counts(self, steps: int, steps_per_epoch: int | None, seconds: float, validates: bool) -> RunCounts:
        return counts_of(self.trainer, steps, steps_per_epoch, seconds, self.saving)

    def describe(self, run: WholeRun, paces: Mapping[str, Durations], timed_steps: int) -> None:
        trainer = self.trainer
        for owner, hook in self.hooks.items():
            hook.pace = paces[owner]
        run.hooks, run.logging = [hook for hook in self.hooks.values() if hook.pace != Durations()], paces[_LOGGING]
        if timed_steps < trainer.log_every_n_steps:  # so none may have come up
            run.logging.step = run.logging.validation / trainer.log_every_n_steps
        run.log_every_n_steps, run.unmeasured_loggers = trainer.log_every_n_steps, self.loggers.unmeasured
        run.reloads_loaders = bool(trainer.reload_dataloaders_every_n_epochs)

    def time_checkpoint(self) -> tuple[float, float]:
        return time_checkpoint(self.trainer, self.folder, all(plan.weights_only for plan in self.saving))


def time_hooks(trainer: Any, watch: Stopwatch) -> dict[str, HookCost]:
    """Through Lightning's profiler. Returns the project's own hooks, each by its name as an owner of time."""
    package, module = internals.package_of(trainer), trainer.lightning_module
    hooks = _own_hooks(module, package.LightningModule, f"[LightningModule]{type(module).__name__}")
    for callback in trainer.callbacks:
        found = _own_hooks(callback, package.Callback, f"[Callback]{callback.state_key}")
        for hook in found.values():
            hook.is_progress_bar = isinstance(callback, package.callbacks.ProgressBar)
        hooks |= found

    def start(action: str) -> None:
        if action in hooks:
            watch.enter(action)

    def stop(action: str) -> None:
        if action in hooks:
            watch.leave()

    trainer.profiler.start, trainer.profiler.stop = start, stop
    return hooks


def _own_hooks(owner: Any, base: type, prefix: str) -> dict[str, HookCost]:
    hooks = {}
    for name, inherited in inspect.getmembers(base, inspect.isfunction):
        if not name.startswith("on_") or name in _PART_OF_THE_STEP:
            continue
        method = getattr(owner, name)
        function = inspect.unwrap(getattr(method, "__func__", method))
        home = getattr(function, "__module__", None) or ""
        is_ours = home.startswith("trainperf.") and not home.startswith("trainperf.recipes")
        is_inherited = getattr(function, "__qualname__", "") == inherited.__qualname__
        if not is_ours and not is_inherited:
            code = getattr(function, "__code__", None)
            line = f"{code.co_filename}:{code.co_firstlineno}" if code else None
            hooks[f"{prefix}.{name}"] = HookCost(name=f"{type(owner).__name__}.{name}", line=line, pace=Durations())
    return hooks


class Loggers:
    """A trial mutes the project's loggers. To time the local ones, new instances write to the trial's folder."""

    def __init__(self, undo: ExitStack, trainer: Any, watch: Stopwatch, folder: Path) -> None:
        self.calls, self._watch = 0, watch
        kinds = [type(logger).muted_class for logger in trainer.loggers if isinstance(logger, Muted)]
        local = [getattr(internals.part_of(trainer, "loggers"), name) for name in _LOCAL_LOGGERS]
        self.unmeasured = [kind.__name__ for kind in kinds if kind not in local and kind.__name__ != "DummyLogger"]
        scratch = undo.enter_context(tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True))
        with unmuted():
            self._copies = [kind(scratch, name=str(number)) for number, kind in enumerate(kinds) if kind in local]
            for logger in self._copies:
                logger.experiment  # noqa: B018  # made at its first use
        trainer.loggers[0].log_metrics = self._log

    def _log(self, metrics: Any, step: int | None = None) -> None:
        # The monitor's own figures are no part of the project's run.
        if any(key.startswith("speed/") for key in metrics):
            return
        self.calls += 1
        self._watch.enter(_LOGGING)
        for logger in self._copies:
            logger.log_metrics(metrics, step)
            logger.save()
        self._watch.leave()


@dataclass
class CheckpointSchedule:
    """When a ModelCheckpoint writes. A period of 0 is never."""

    files: float
    steps: int
    epochs: int
    seconds: float
    after_each_validation: bool
    weights_only: bool

    def count(self, steps: int, epochs: int, validations: int, seconds: float) -> float:
        times = sum(total // period for total, period in ((steps, self.steps), (seconds, self.seconds)) if period)
        if self.epochs:
            times += (validations if self.after_each_validation else epochs) // self.epochs
        return self.files * times


def savings(trainer: Any) -> list[CheckpointSchedule]:
    """Before a trial switches the project's checkpoints off."""
    found = []
    for callback in trainer.checkpoint_callbacks:
        if not isinstance(callback, internals.part_of(trainer, "callbacks").ModelCheckpoint):
            continue
        # A checkpoint that has to be among the best is taken to be so every other time.
        files = 0.5 if callback.monitor and callback.save_top_k > 0 else 1
        files = (files if callback.save_top_k else 0) + (callback.save_last is True)
        steps, epochs, interval, at_epoch_end = internals.checkpoint_periods(callback, trainer)
        seconds = interval.total_seconds() if interval else 0
        found.append(CheckpointSchedule(files, steps, epochs, seconds, not at_epoch_end, callback.save_weights_only))
    return found


def counts_of(
    trainer: Any, steps: int, steps_per_epoch: int | None, seconds: float, saving: list[CheckpointSchedule]
) -> RunCounts:
    """For a run of `steps` that takes about `seconds`. `steps_per_epoch` is None for a stream of unknown length."""
    whole_epochs, rest = divmod(steps, steps_per_epoch) if steps_per_epoch else (0, steps)
    epochs, interval = whole_epochs + bool(rest), trainer.val_check_batch
    accumulated, every = trainer.accumulate_grad_batches, trainer.check_val_every_n_epoch
    if not trainer.enable_validation:
        validations = 0
    elif not interval or math.isinf(interval):
        validations = whole_epochs // (every or 1)
    elif every is None:
        validations = steps * accumulated // interval
    else:
        in_an_epoch = (steps_per_epoch or 0) * accumulated // interval
        validations = whole_epochs // every * in_an_epoch + (0 if epochs % every else rest * accumulated // interval)
    checkpoints = sum(plan.count(steps, epochs, validations, seconds) for plan in saving)
    return RunCounts(steps=steps, epochs=epochs, validations=int(validations), checkpoints=checkpoints, is_known=True)


def time_checkpoint(trainer: Any, folder: Path, weights_only: bool) -> tuple[float, float]:
    """The seconds and the MB of one. Each rank must call this."""
    path = folder / "survey.ckpt"
    seconds: list[float] = []
    while len(seconds) < 2 and sum(trainer.trainperf.run.world.gather(sum(seconds))) < 0.5:
        began = pauses.clock()  # the first time also imports what it needs
        trainer.save_checkpoint(path, weights_only=weights_only)
        seconds.append(pauses.clock() - began)
    size = 0
    if trainer.is_global_zero and path.is_file():
        size = os.path.getsize(path)
        path.unlink()
    return min(seconds), size / MB
