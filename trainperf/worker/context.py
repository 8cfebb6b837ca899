"""One rank of a trial: what every task shares."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import LambdaCallback

from trainperf import machine
from trainperf.errors import ConfigError
from trainperf.files import write_json
from trainperf.trainer import lightning_internals as internals
from trainperf.trainer.attach import attach_in
from trainperf.trainer.checkpoints import load_checkpoint, weights_in
from trainperf.trial import EVENTS_FILE, OUTCOME_FILE, Result, Trial
from trainperf.worker.recorder import FOREVER, EventLog, Recorder, rounded
from trainperf.worker.targets.function import build_workload
from trainperf.worker.targets.workload import Workload


@dataclass
class Worker:
    trial: Trial
    folder: Path
    server: int  # the process that this one was forked from, and shares memory with
    rank: int = 0
    local_rank: int = 0
    ranks: int = 1
    trainer: Any = None  # once it is attached
    log: EventLog = field(init=False)
    recorder: Recorder = field(init=False)

    def __post_init__(self) -> None:
        self.log = EventLog(self.folder / EVENTS_FILE if self.local_rank == 0 else None)
        self.recorder = Recorder(self.log)

    def build(self) -> Workload:
        return build_workload(self.trial.recipe, self.trial.options.seed)

    def environment(self, trainer: Any) -> Any:
        """The ranks exist already, so Lightning must not start any, nor take them from Slurm."""
        return internals.part_of(trainer, "plugins.environments").TorchElasticEnvironment() if self.ranks > 1 else None

    def attach(self, workload: Workload, callbacks: list[Any]) -> Any:
        """The workload's trainer, with the trial's settings, reporting to the trial's folder."""
        trial, trainer = self.trial, workload.trainer
        trainer.loggers = [self.log]
        trainer.callbacks += [self.recorder, *callbacks]
        options = trial.recipe.blocks, trial.options.memory_budget, trial.options.save == "sharded"
        monitor = attach_in(self.environment(trainer), trainer, trial.settings, *options).monitor
        # Lightning's SIGTERM handler waits for the step to end, and a step with a dead peer never does.
        internals.ignore_signals(trainer)
        monitor.helpers = [self.server] if self.local_rank == 0 else []
        self.recorder.attach(monitor)
        self.trainer = trainer
        return trainer

    def attach_for_timing(self, workload: Workload, steps: int = FOREVER) -> Any:
        """For steps that are only timed: no validation, and nothing that needs it or that ends a short run."""
        callbacks = internals.part_of(workload.trainer, "callbacks")

        def start(trainer: Any, module: Any) -> None:
            unwanted = callbacks.EarlyStopping | callbacks.Checkpoint
            trainer.callbacks[:] = [callback for callback in trainer.callbacks if not isinstance(callback, unwanted)]
            internals.stop_schedulers(trainer)

        set_length(workload.trainer, steps, FOREVER)
        workload.trainer.limit_val_batches = 0
        return self.attach(workload, [LambdaCallback(on_train_epoch_start=start)])

    def start_from_weights(self, undo: Any) -> None:
        """Load `checkpoint`, if given, into the module once it is built: as late as `configure_model`."""
        trainer, path = self.trainer, self.trial.options.checkpoint
        if trainer is None or path is None:
            return

        @internals.around_restoring_weights(undo, trainer)
        def restore(original: Any, *args: Any) -> None:
            original(*args)
            try:
                trainer.lightning_module.load_state_dict(weights_in(load_checkpoint(path)))
            except Exception as error:  # torch raises many kinds for a wrong file
                raise ConfigError(f"checkpoint={path} cannot be loaded: {' '.join(str(error).split())[:300]}") from None

    def result(self, status: str, **fields: Any) -> Result:
        """With whatever has been applied and measured so far."""
        result = Result(status=status, hardware=machine.hardware(), versions=machine.versions(), **fields)
        if self.trainer:
            attachment = self.trainer.trainperf
            result.applied, result.no_effect = attachment.applied, attachment.no_effect
            result.notes = [*attachment.ledger.notes, *result.notes]
            result.metrics = rounded(attachment.metrics | result.metrics)
        return result

    def report(self, result: Result) -> None:
        if self.local_rank == 0:
            write_json(self.folder / OUTCOME_FILE, result.to_json())


def set_length(trainer: Any, steps: int | None, epochs: int | None) -> None:
    """With neither, the project's own length holds."""
    if steps or epochs:
        trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = steps or -1, epochs or -1
