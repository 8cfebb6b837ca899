"""Append a trial's progress and metrics to a file, for the supervisor to pass on."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule

from trainperf._utils.files import writing
from trainperf.core.monitor import Monitor
from trainperf.errors import Diverged
from trainperf.integrations.lightning import lightning_internals as internals
from trainperf.records import metrics

_PROGRESS_SECONDS = 0.5
# From 65536, this many halvings leave a loss scale far below 1: the gradients themselves are not finite.
_MAX_SKIPS_IN_A_ROW = 30


def rounded(figures: Mapping[str, Any]) -> dict[str, float]:
    """Finite numbers, to the digits that mean something: MLflow shows them all."""
    return {
        key: value
        if isinstance(value, int)
        else float(f"{value:.{5 if key.startswith((metrics.SPEED, metrics.MEMORY)) else 7}g}")
        for key, value in figures.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


class EventLog:
    """Only one rank on a node has a `path`."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.samples = lambda: 0

    def write(self, **event: Any) -> None:
        if self.path:
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps({"time": time.time(), **event}) + "\n")

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.write(samples=self.samples(), metrics=rounded(metrics))


class Recorder(Callback):
    """Reports progress, stops a run that has diverged, and keeps the validation results."""

    def __init__(self, log: EventLog, sets_log_interval: bool) -> None:
        self.log_file, self.sets_log_interval = log, sets_log_interval
        self.validations: list[dict[str, float]] = []
        # The torchmetrics objects that the latest validation logged, by the names that they were logged under.
        self.metric_objects: dict[str, Any] = {}
        self._reported = 0.0
        self._skips = 0

    def attach(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.log_file.samples = lambda: monitor.samples
        monitor.on_step.append(self._after_step)

    def on_train_start(self, trainer: Any, pl_module: LightningModule) -> None:
        if self.sets_log_interval:
            trainer.log_every_n_steps = int(min(50, max(5, self.monitor.total_steps / 100)))
        self._report()

    def _report(self) -> None:
        total = self.monitor.total_steps
        self.log_file.write(step=self.monitor.steps, total=total if math.isfinite(total) else None)
        self._reported = time.monotonic()

    def _after_step(self) -> None:
        self._skips = self._skips + 1 if self.monitor.run.adapter.skipped_step else 0
        if self._skips >= _MAX_SKIPS_IN_A_ROW:
            raise Diverged(f"fp16 overflowed in {self._skips} steps in a row. Try bf16, or a lower learning rate.")
        self.check_loss()
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self._report()

    def check_loss(self) -> None:
        if self.monitor.loss is not None and not math.isfinite(self.monitor.loss):
            raise Diverged(f"The loss was {self.monitor.loss} by step {self.monitor.steps}. Try a lower learning rate.")

    def on_validation_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: Any, index: int, dataloader_idx: int = 0
    ) -> None:
        if time.monotonic() - self._reported > _PROGRESS_SECONDS and not trainer.sanity_checking:
            total = trainer.num_val_batches[dataloader_idx]
            of_total = f" of {total:,}" if math.isfinite(total) else ""
            self.log_file.write(phase=f"validating, batch {index + 1:,}{of_total}")
            self._reported = time.monotonic()

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        self.metric_objects = internals.logged_metric_objects(trainer)
        logged = internals.validation_results(trainer)
        figures = {key: float(value) for key, value in logged.items() if value.numel() == 1}
        # A metric logged without sync_dist covers one rank's samples only.
        ranks = self.monitor.run.world.gather((figures, self.monitor.validated))
        total = sum(samples for _, samples in ranks)
        if len(ranks) > 1 and total:
            figures = {
                key: sum(on_rank.get(key, value) * samples for on_rank, samples in ranks) / total
                for key, value in figures.items()
            }
        self.validations.append(figures | {"_samples": self.monitor.samples, "_seconds": self.monitor.seconds})

    def on_save_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["trainperf"]["validations"] = self.validations

    def on_load_checkpoint(self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.validations = checkpoint.get("trainperf", {}).get("validations", [])
