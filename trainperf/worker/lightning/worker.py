"""A rank that trains by `Trainer.fit`: a function's workload, or that of a command which is parked at its `fit`."""

import inspect
import logging
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from trainperf._utils import pauses
from trainperf._utils.patch import wrap
from trainperf.errors import ConfigError
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.attach import attach_in
from trainperf.integrations.lightning.checkpoints import load_checkpoint, weights_in
from trainperf.integrations.lightning.lightning_internals import LambdaCallback
from trainperf.integrations.lightning.rehearsal import Done
from trainperf.measure.stopwatch import Stopwatch
from trainperf.records import metrics
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import RESUME_FILE, Result
from trainperf.settings import Settings
from trainperf.worker import cpu_fallback
from trainperf.worker.context import Place, Suspendable, Worker, steps_in
from trainperf.worker.lightning import check
from trainperf.worker.lightning.endless import EndlessFit
from trainperf.worker.lightning.events import PassOnEvents, declared_goals
from trainperf.worker.lightning.overhead import TrainerOverhead
from trainperf.worker.lightning.resuming import ResumeCallback
from trainperf.worker.lightning.run_length import RunLength
from trainperf.worker.muted_trainer import mute_trainer
from trainperf.worker.quality import add_quality
from trainperf.worker.seeds import seed_unseeded_rank
from trainperf.worker.targets.function import build_workload
from trainperf.worker.targets.workload import Workload

if TYPE_CHECKING:
    from trainperf.worker.lightning.parked import ParkedFit

# The tasks that build the workload more than once.
_REBUILDING = ("train", "check", "check_compile")


class LightningWorker(Worker):
    trainer: Any = None  # once it is attached
    length: RunLength

    def __init__(self, place: Place, parked: "ParkedFit | None" = None) -> None:
        super().__init__(place, parked)
        self.parked, self._events, self._undo = parked, PassOnEvents(self), ExitStack()
        self._first: Workload | None = None
        self._resume_from: Path | None = None
        internals.pl.utilities.rank_zero_only.rank = self.rank  # type: ignore[attr-defined]
        for package in ("lightning.pytorch", "pytorch_lightning"):
            logging.getLogger(package).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module="(pytorch_)?lightning")

    def prepare_training(self, resumable: bool = False, validation_batches: int | None = None) -> None:
        resume_file, checkpoint = self.folder / RESUME_FILE, self.trial.options.checkpoint
        length = self.attach_for_training(self.build(), [ResumeCallback(resume_file)] if resumable else [])
        if not resumable:
            length.counts_from_checkpoint = True
        elif resume_file.exists() and _has_optimizer(resume_file):
            self._resume_from, length.continues_trial = resume_file, True
        elif checkpoint and _has_optimizer(checkpoint):
            self._resume_from = Path(checkpoint)
        else:
            length.extends_past_checkpoint = True
        if resumable and resume_file.exists() and self._resume_from != resume_file:
            self.notes.append("Its checkpoint does not load with weights_only, so it started from the beginning.")
        if most := validation_batches:
            internals.limit_validation(self._undo, self.trainer, lambda real: [min(count, most) for count in real])

    def prepare_timing(self, steps: int | None = None, validates: bool = False) -> None:
        began = pauses.clock()
        workload = self.build()
        if not self.parked:
            self.start_s = pauses.clock() - began
        self.attach_for_timing(workload, steps, validates)

    def train(self) -> Suspendable[None]:
        with self._undo, suppress(Done):
            self.fit(self._workload, self._resume_from)
        yield from ()

    def stop(self) -> NoReturn:
        raise Done

    @property
    def steps_per_epoch(self) -> int | None:
        return steps_in(self.trainer.num_training_batches, self.trainer.accumulate_grad_batches)

    def planned_steps(self, steps_per_epoch: int | None = None) -> int | None:
        return self.length.planned_steps(steps_per_epoch)

    def shorten_validations(self, batches: Callable[[int, float], float]) -> None:
        def limits(real: list[float]) -> list[float]:
            return real if self.trainer.sanity_checking else [batches(*loader) for loader in enumerate(real)]

        internals.validate_after_each_epoch_only(self._undo, self.trainer)
        internals.limit_validation(self._undo, self.trainer, limits)

    def end_epoch(self, needs_another: bool) -> bool:
        internals.end_epoch_here(self.trainer)
        return True

    def validation_workers(self, loader: int) -> int:
        return getattr(internals.validation_loaders(self.trainer)[loader], "num_workers", 0)

    def callbacks(self) -> list[Any]:
        return self.trainer.callbacks

    def time_overhead(self, watch: Stopwatch) -> TrainerOverhead:
        return TrainerOverhead(self._undo, self.trainer, watch, self.folder)

    def add_quality(self, result: Result) -> None:
        goals = declared_goals(self.trainer, self._events.metric_objects)
        add_quality(result, self.trial.recipe, self.recorder.validations, *goals)
        if getattr(data := self.trainer.datamodule, "skip_unreadable", False) is True:
            result.metrics[metrics.SKIPPED_FILES] = getattr(data, "skipped", 0)
        if getattr(data, "synthetic", False) is True and self.trial.task in ("train", "quality"):
            text = "Synthetic data: there is no accuracy, and no cost of reading or decoding files."
            result.notes.append(Note(text, NoteKind.DATA))

    def save(self, path: Path) -> None:
        self.trainer.save_checkpoint(path, weights_only=self.trial.options.save == "weights")

    def add_check(self, result: Result) -> float:
        return check.add_check(result, self)

    def check(self) -> Suspendable[None]:
        check.check(self)
        yield from ()

    def result(self, status: str, **fields: Any) -> Result:
        result = super().result(status, **fields)
        if self.trainer:
            result.notes += _data_notes(self.trainer.datamodule)
            if asked := cpu_fallback.missing_devices(self.trainer):
                result.notes.append(Note(f"The settings override the project's own {asked}.", NoteKind.OVERRIDE))
        return result

    # For the tasks that need Lightning.

    def build(self) -> Workload:
        """Each call gives the workload as it was before any training, with the same random state."""
        trial = self.trial
        if not self.parked:
            return build_workload(trial.recipe, trial.options.seed, self.folder)
        if not self._first:
            self._first = self.parked.workload(trial.settings, keeps_spare=trial.task in _REBUILDING)
            return self._first
        return self.parked.copy()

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
        attachment.is_guarded = self.is_guarded
        self._observe(attachment)
        trainer.callbacks += [*callbacks, self._events]
        if self.parked and self.ranks == self.parked.placement.ranks:
            seed = trial.options.seed
            trainer.callbacks.append(LambdaCallback(on_fit_start=lambda *_: seed_unseeded_rank(seed, self.rank)))
        # Lightning's SIGTERM handler waits for the step to end, and a step with a dead peer never does.
        internals.ignore_signals(trainer)
        self.trainer, self._workload = trainer, workload

        @wrap(None, self.monitor, "train_start")
        def train_start(original: Any, *args: Any) -> None:
            original(*args)
            self.on.train_start()  # before any other callback's

        return trainer

    def attach_for_training(self, workload: Workload, callbacks: list[Any]) -> RunLength:
        self.length = RunLength(self.attach(workload, callbacks), self.trial.options, self.notes)
        return self.length

    def attach_for_timing(self, workload: Workload, steps: int | None = None, validates: bool = False) -> Any:
        # A progress bar can take a third of a short step, and no setting makes it faster.
        trainer = self.attach(workload, [endless := EndlessFit(steps, validates)], keeps_bar=True)
        self.length = RunLength(trainer, self.trial.options, self.notes, endless=True)
        self.length.extends_past_checkpoint = True
        if self.trial.skips_sanity_check:
            trainer.num_sanity_val_steps = 0
        endless.prepare(trainer)
        self._events.watch_loops(self._undo, trainer)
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

    def _extra_bytes(self) -> int:
        return self.parked.extra_bytes(self.trainer) if self.parked else 0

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


def _has_optimizer(path: str | Path) -> bool:
    try:
        return "optimizer_states" in load_checkpoint(path)
    except Exception:  # loading its weights will say what is wrong
        return False
