"""One rank of a trial: what every task shares."""

import inspect
import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import LambdaCallback

from trainperf._utils import machine
from trainperf._utils.files import write_json
from trainperf.errors import ConfigError, Unsupported
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attach import attach_in
from trainperf.integrations.lightning.checkpoints import load_checkpoint, weights_in
from trainperf.measure.memory import MB
from trainperf.measure.shapes import ShapeRecorder
from trainperf.records import metrics
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import EVENTS_FILE, OUTCOME_FILE, Result, Trial
from trainperf.settings import Settings
from trainperf.worker import cpu_fallback
from trainperf.worker.endless import EndlessFit
from trainperf.worker.muted_trainer import mute_trainer
from trainperf.worker.recorder import EventLog, Recorder, rounded
from trainperf.worker.run_length import RunLength
from trainperf.worker.seed_digest import SeedDigest
from trainperf.worker.seeds import seed_unseeded_rank
from trainperf.worker.targets.function import build_workload
from trainperf.worker.targets.parked import Parked
from trainperf.worker.targets.workload import Workload

# The tasks that build the workload more than once.
_REBUILDING = ("train", "check", "check_compile", "diagnose")
# The tasks that train as the real run does. A timing must not pay for the guard, nor a comparison hide behind it.
_GUARDED = ("train", "quality", "guarded_survey")


@dataclass
class Worker:
    trial: Trial
    folder: Path
    server: int  # the process that this one was forked from, and shares memory with
    parked: Parked | None = None  # for a command
    rank: int = 0
    local_rank: int = 0
    ranks: int = 1
    trainer: Any = None  # once it is attached
    log: EventLog = field(init=False)
    recorder: Recorder = field(init=False)
    length: RunLength | None = None

    def __post_init__(self) -> None:
        self.log = EventLog(self.folder / EVENTS_FILE if self.local_rank == 0 else None)
        self.recorder = Recorder(self.log, sets_log_interval=not self.parked)
        self._seed_digest = SeedDigest()
        self._shapes = ShapeRecorder()
        self._first: Workload | None = None

    def build(self) -> Workload:
        """Each call gives the workload as it was before any training, with the same random state."""
        trial = self.trial
        if not self.parked:
            return build_workload(trial.recipe, trial.options.seed, self.folder)
        if not self._first:
            self._first = self.parked.workload(trial.settings, keeps_spare=trial.task in _REBUILDING)
            return self._first
        try:
            return self.parked.copy()
        except Unsupported:
            if trial.task == "diagnose":  # it looks at operators and layouts, for which any weights will do
                return self._first
            raise

    def environment(self, trainer: Any) -> Any:
        """The ranks exist already, so Lightning must not start any, nor take them from Slurm."""
        environments = internals.part_of(trainer, "plugins.environments")
        if self.ranks > 1:
            return environments.TorchElasticEnvironment()
        if isinstance(trainer.strategy, internals.part_of(trainer, "strategies").ParallelStrategy):
            os.environ.pop("MASTER_PORT", None)  # two trials may be alive at once
            return environments.LightningEnvironment()
        return None

    def attach(self, workload: Workload, callbacks: list[Any], keeps_bar: bool = False) -> Any:
        """The workload's trainer, with the trial's settings, reporting to the trial's folder."""
        trial, trainer = self.trial, workload.trainer
        mute_trainer(trainer, self.log.log_metrics, keeps_bar)
        options = trial.recipe.blocks, trial.options.memory_budget, trial.options.save == "sharded"
        attachment = attach_in(self.environment(trainer), trainer, self._settings(trainer), *options)
        monitor, attachment.is_guarded = attachment.monitor, trial.task in _GUARDED
        trainer.callbacks += [*callbacks, self.recorder, self._seed_digest, self._shape_hooks()]
        if self.parked and self.ranks == self.parked.placement.ranks:
            seed = trial.options.seed
            trainer.callbacks.append(LambdaCallback(on_fit_start=lambda *_: seed_unseeded_rank(seed, self.rank)))
        # Lightning's SIGTERM handler waits for the step to end, and a step with a dead peer never does.
        internals.ignore_signals(trainer)
        monitor.other_pids = [self.server] if self.local_rank == 0 else []
        self.recorder.attach(monitor)
        self.trainer = trainer
        return trainer

    def _shape_hooks(self) -> Any:
        def record(trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:
            if trainer.training or trainer.state.fn != "fit":
                self._shapes.record_batch(batch)

        def record_model(trainer: Any, module: Any, *_: Any, **__: Any) -> None:
            self._shapes.record_model(module, trainer.state.fn == "fit")

        starts = dict.fromkeys(("on_train_batch_start", "on_validation_batch_start"), record)
        return LambdaCallback(**starts, on_train_batch_end=record_model, on_validation_batch_end=record_model)

    def attach_for_training(self, workload: Workload, callbacks: list[Any]) -> RunLength:
        self.length = RunLength(self.attach(workload, callbacks), self.trial.options)
        return self.length

    def attach_for_timing(self, workload: Workload, steps: int | None = None, validates: bool = False) -> Any:
        """For steps that are only timed. The caller ends the fit, after `steps` if it knows how many it wants."""
        # A progress bar can take a third of a short step, and no setting makes it faster.
        trainer = self.attach(workload, [endless := EndlessFit(steps, validates)], keeps_bar=True)
        self.length = RunLength(trainer, self.trial.options, endless=True)
        self.length.extends_past_checkpoint = True
        endless.prepare(trainer)
        return trainer

    def fit(self, workload: Workload, resume_from: Path | None = None) -> None:
        """From `resume_from`, else from the weights in `checkpoint`, else from wherever the project resumes."""
        # A subclass's own `fit` has run up to this call already, and what follows the call must not run.
        fit = internals.package_of(self.trainer).Trainer.fit
        options = {"ckpt_path": workload.ckpt_path} | (self.parked.fit_options if self.parked else {})
        with ExitStack() as undo:
            if resume_from:
                options = {"ckpt_path": resume_from}
                if "weights_only" in inspect.signature(fit).parameters:
                    options["weights_only"] = True
            elif self.trial.options.checkpoint:
                options = {}
                self.start_from_weights(undo)
            fit(self.trainer, workload.module, **workload.data, **options)

    def start_from_weights(self, undo: ExitStack) -> None:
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
        result.seed_digest = self._seed_digest.digest
        result.shapes = self._shapes.shapes()
        if not self.trainer:
            return result
        attachment = self.trainer.trainperf
        result.applied, result.no_effect = attachment.applied, attachment.no_effect
        result.switched_off = dict(attachment.ledger.switched_off)
        result.notes = [*attachment.ledger.notes, *(self.length.notes if self.length else []), *result.notes]
        result.notes += _data_notes(self.trainer.datamodule)
        if asked := cpu_fallback.missing_devices(self.trainer):
            result.notes.append(Note(f"The settings override the project's own {asked}.", NoteKind.OVERRIDE))
        measured = attachment.metrics
        if self.parked and metrics.HOST_MB in measured:
            measured[metrics.HOST_MB] -= self.parked.extra_bytes(self.trainer) / MB
        result.metrics = rounded(measured | result.metrics)
        return result

    def report(self, result: Result) -> None:
        if self.local_rank == 0:
            write_json(self.folder / OUTCOME_FILE, result.to_json())

    def _settings(self, trainer: Any) -> Settings:
        settings = self.trial.settings
        if self.parked:
            return self.parked.settings(settings)
        # The ranks were started before the function ran, so its own Trainer has no say in their number.
        several = {"devices": trainer.num_devices > 1, "num_nodes": trainer.num_nodes > 1}
        return settings.with_changes(**{key: 1 for key in several if several[key] and key not in settings.given()})


def _data_notes(datamodule: Any) -> list[str]:
    """What trainperf's own DataModules found: classes, splits and the files that they left out."""
    is_ours = any(kind.__module__.startswith("trainperf.") for kind in type(datamodule).__mro__)
    return [Note(text, NoteKind.DATA) for text in getattr(datamodule, "data_notes", ())] if is_ours else []
