"""Append a trial's progress and metrics to a file, for the supervisor to pass on."""

import json
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainperf._utils.files import writing
from trainperf.core.monitor import Monitor
from trainperf.errors import Diverged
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


class Recorder:
    """Reports progress, stops a run that has diverged, and keeps the validation results."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.validations: list[dict[str, float]] = []
        self._reported = 0.0
        self._skips = 0

    def attach(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.log.samples = lambda: monitor.samples
        monitor.on_step.append(self._after_step)

    def detach(self) -> None:
        self.monitor.on_step.remove(self._after_step)

    def log_interval(self) -> int:
        """In steps, for a project that has none of its own."""
        return int(min(50, max(5, self.monitor.total_steps / 100)))

    def report_progress(self) -> None:
        total = self.monitor.total_steps
        self.log.write(step=self.monitor.steps, total=total if math.isfinite(total) else None)
        self._reported = time.monotonic()

    def report_validating(self, batches: int, total: float) -> None:
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            of_total = f" of {total:,}" if math.isfinite(total) else ""
            self.log.write(phase=f"validating, batch {batches:,}{of_total}")
            self._reported = time.monotonic()

    def add_validation(self, figures: dict[str, float]) -> None:
        self.validations.append(figures | {"_samples": self.monitor.samples, "_seconds": self.monitor.seconds})

    def check_loss(self) -> None:
        if self.monitor.loss is not None and not math.isfinite(self.monitor.loss):
            raise Diverged(f"The loss was {self.monitor.loss} by step {self.monitor.steps}. Try a lower learning rate.")

    def _after_step(self) -> None:
        self._skips = self._skips + 1 if self.monitor.run.adapter.skipped_step else 0
        if self._skips >= _MAX_SKIPS_IN_A_ROW:
            raise Diverged(f"fp16 overflowed in {self._skips} steps in a row. Try bf16, or a lower learning rate.")
        self.check_loss()
        if time.monotonic() - self._reported > _PROGRESS_SECONDS:
            self.report_progress()
