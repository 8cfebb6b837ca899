"""Tell a trial what happens in Lightning's loop, and what the module logs in validation."""

import functools
import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torchmetrics

from trainperf._utils.patch import wrap
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.integrations.lightning.lightning_internals import Callback
from trainperf.worker.quality import bare_name

if TYPE_CHECKING:
    from trainperf.worker.lightning.worker import LightningWorker


class PassOnEvents(Callback):
    def __init__(self, worker: "LightningWorker") -> None:
        self.worker, self.on, self.recorder = worker, worker.on, worker.recorder
        # The torchmetrics objects that the latest validation logged, by the names that they were logged under.
        self.metric_objects: dict[str, Any] = {}

    def watch_loops(self, undo: ExitStack, trainer: Any) -> None:
        """These events enclose all that Lightning and the project's hooks do, which no callback could."""

        @wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "run")
        def validate(original: Any) -> Any:
            if trainer.sanity_checking:
                return original()
            self.on.validation_start()
            results = original()
            self.on.validation_end()
            return results

        @wrap(undo, trainer.fit_loop, "on_advance_end")
        def end_epoch(original: Any) -> None:
            original()
            self.on.epoch_end()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        run = trainer.trainperf.run

        @wrap(run.undo, run, "prepare_dataloader")
        def prepare(original: Any, loader: Any, stage: str = "train", *args: Any) -> Any:
            prepared = original(loader, stage, *args)
            if stage == "train":
                self.on.loader_start()
            return prepared

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not self.worker.parked:
            trainer.log_every_n_steps = self.recorder.log_interval()
        self.recorder.report_progress()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self.on.epoch_start()

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn != "fit":
            self.worker.shapes.record_batch(batch)
        if not trainer.sanity_checking:
            self.on.validation_batch_start(dataloader_idx)

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.state.fn != "fit":
            self.worker.shapes.record_model(pl_module, trains=False)
        if not trainer.sanity_checking:
            self.recorder.report_validating(batch_idx + 1, trainer.num_val_batches[dataloader_idx])
            self.on.validation_batch_end(dataloader_idx)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        self.metric_objects, monitor = internals.logged_metric_objects(trainer), self.worker.monitor
        logged = internals.validation_results(trainer)
        figures = {key: float(value) for key, value in logged.items() if value.numel() == 1}
        # A metric logged without sync_dist covers one rank's samples only.
        ranks = monitor.run.world.gather((figures, monitor.validated))
        total = sum(samples for _, samples in ranks)
        if len(ranks) > 1 and total:
            figures = {
                key: sum(on_rank.get(key, value) * samples for on_rank, samples in ranks) / total
                for key, value in figures.items()
            }
        self.recorder.add_validation(figures)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["trainperf"]["validations"] = self.recorder.validations

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self.recorder.validations = checkpoint.get("trainperf", {}).get("validations", [])


def declared_goals(trainer: Any, metric_objects: dict[str, Any]) -> tuple[list[str], Callable[[str], str | None]]:
    """What the project's checkpoints and early stopping watch, and the goal that it gives a logged metric, if any."""
    modes: dict[str, set[str]] = {}
    for callback in (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks):
        if getattr(callback, "monitor", None) and getattr(callback, "mode", None) in ("min", "max"):
            modes.setdefault(callback.monitor, set()).add(callback.mode)
    from_torchmetrics = functools.partial(_goal_from_torchmetrics, metric_objects, trainer.lightning_module)
    return list(modes), lambda name: _only(modes.get(name, ())) or from_torchmetrics(name)


def _goal_from_torchmetrics(logged: dict[str, Any], module: Any, name: str) -> str | None:
    """From the Metric that was logged, or else from one of the module's that has the logged name."""
    sources = [logged[name]] if name in logged else []
    if not sources:
        for path, part in module.named_modules():
            if isinstance(part, torchmetrics.Metric) and _stem(name) in map(_stem, (path, type(part).__name__)):
                sources.append(part)
    declared = [source.higher_is_better for source in sources if source.higher_is_better is not None]
    return _only({"max" if higher else "min" for higher in declared})


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", bare_name(name.rpartition(".")[2]))


def _only(goals: Collection[str]) -> str | None:
    return next(iter(goals)) if len(goals) == 1 else None
