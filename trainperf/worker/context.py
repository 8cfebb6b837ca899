"""One rank of a trial: what every task shares."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from trainperf import machine
from trainperf.errors import ConfigError
from trainperf.files import write_json
from trainperf.trainer.checkpoints import load_checkpoint, weights_in
from trainperf.trainer.hooks import wrap
from trainperf.trainer.trainer import Trainer
from trainperf.trial import EVENTS_FILE, OUTCOME_FILE, Result, Trial
from trainperf.worker.recorder import FOREVER, EventLog, Recorder, rounded
from trainperf.worker.targets.function import Project, build_project


@dataclass
class Worker:
    trial: Trial
    folder: Path
    server: int  # the process that this one was forked from, and shares memory with
    rank: int = 0
    local_rank: int = 0
    ranks: int = 1
    trainer: Trainer | None = None
    log: EventLog = field(init=False)
    recorder: Recorder = field(init=False)

    def __post_init__(self) -> None:
        self.log = EventLog(self.folder / EVENTS_FILE if self.local_rank == 0 else None)
        self.recorder = Recorder(self.log)

    def build(self) -> Project:
        return build_project(self.trial.recipe, self.trial.options.seed)

    def placement(self) -> dict[str, Any]:
        """The ranks exist already, so Lightning must not start any, nor take them from Slurm."""
        return {"plugins": [TorchElasticEnvironment() if self.ranks > 1 else LightningEnvironment()]}

    def make_trainer(self, callbacks: list[Any], **arguments: Any) -> Trainer:
        trial = self.trial
        quiet = {"enable_checkpointing": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
        given: dict[str, Any] = {**quiet, **trial.recipe.trainer, **arguments}
        try:
            self.trainer = Trainer(
                replace(trial.settings, devices=trial.settings.devices or 1),
                blocks=trial.recipe.blocks,
                memory_budget=trial.options.memory_budget,
                logger=self.log,
                callbacks=[self.recorder, *callbacks],
                default_root_dir=self.folder,
                enable_progress_bar=False,
                **self.placement(),
                **given,
            )
        except TypeError as error:
            raise ConfigError(f"recipe.trainer: {error}.") from None
        # Lightning's SIGTERM handler waits for the step to end, and a step with a dead peer never does.
        vars(self.trainer._signal_connector)["register_signal_handlers"] = lambda: None
        monitor = self.trainer._monitor
        monitor.helpers = [self.server] if self.local_rank == 0 else []
        self.recorder.attach(monitor)
        return self.trainer

    def make_timing_trainer(self, steps: int = FOREVER) -> Trainer:
        """For steps that are only timed: no validation, and nothing that needs it or that ends a short run."""

        def start(trainer: Any, module: Any) -> None:
            trainer.callbacks[:] = [c for c in trainer.callbacks if not isinstance(c, EarlyStopping | Checkpoint)]
            vars(trainer.fit_loop.epoch_loop)["_update_learning_rates"] = lambda **_: None

        callbacks = [LambdaCallback(on_train_epoch_start=start)]
        return self.make_trainer(callbacks, max_steps=steps, max_epochs=FOREVER, limit_val_batches=0)

    def start_from_weights(self, undo: Any) -> None:
        """Load `checkpoint`, if given, into the module once it is built: as late as `configure_model`."""
        trainer, path = self.trainer, self.trial.options.checkpoint
        if trainer is None or path is None:
            return

        @wrap(undo, trainer._checkpoint_connector, "_restore_modules_and_callbacks")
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
            result.applied, result.no_effect = self.trainer.applied, self.trainer.no_effect
            result.notes = self.trainer.notes + result.notes
            result.metrics = rounded(self.trainer.metrics | result.metrics)
        return result

    def report(self, result: Result) -> None:
        if self.local_rank == 0:
            write_json(self.folder / OUTCOME_FILE, result.to_json())
