"""Tell the user what became of the settings: in lines on stderr under `exec`, and otherwise in warnings."""

import os
import sys
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from trainperf._utils.patch import wrap
from trainperf.core.run import Run
from trainperf.measure.shapes import ShapeRecorder
from trainperf.records.applied import Ledger
from trainperf.records.notes import Note, NoteKind
from trainperf.records.shapes import describe_workload, workload_difference
from trainperf.records.trial import overrides

# Given by name, these change the batch's shape on purpose.
_RESIZING_KEYS = {"batch_size", "micro_batch_size", "devices", "num_nodes"}


@dataclass
class Reporter:
    prints: bool = False  # a script may filter warnings, and its user would never learn that a setting is gone
    _printed: set[str] = field(default_factory=set)

    def announce(self, note: Note) -> None:
        if note.kind == NoteKind.SWITCHED_OFF:
            self.say(note)
        else:
            _warn(note)

    def say(self, text: str) -> None:
        if not self.prints:
            _warn(text)
        elif text not in self._printed:
            self._printed.add(str(text))
            _print(text)

    def say_applied(self, ledger: Ledger) -> None:
        used = {key: getattr(ledger.applied, key) for key in ledger.asked.given() if key not in ledger.no_effect}
        if used:
            self.say(f"applied {overrides(used)}")
        self.say_skipped(ledger)

    def say_skipped(self, ledger: Ledger) -> None:
        """A setting that was switched off has had its line."""
        by_reason: dict[str, list[str]] = {}
        for key, reason in ledger.no_effect.items():
            if key not in ledger.switched_off:
                by_reason.setdefault(reason.rstrip("."), []).append(key)
        for reason, keys in by_reason.items():
            names = ", ".join(keys)
            self.say(f"skipped {names}: {reason}." if self.prints else f"{names} had no effect: {reason}.")


def _is_first_rank() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank() == 0
    return next(filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID"))), "0") == "0"


def _warn(text: str) -> None:
    if _is_first_rank():
        warnings.warn(str(text), stacklevel=3)


def _print(text: str) -> None:
    if _is_first_rank():
        print(f"trainperf: {text}", file=sys.stderr, flush=True)


def report_after_first_step(run: Run, reporter: Reporter, checks_workload: bool) -> None:
    """By then every setting has met the model and the data, and lazy layers have their shapes."""
    recorder, is_done = ShapeRecorder(), False

    @wrap(run.undo, run, "batch_start")
    def batch_start(original: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if checks_workload and not is_done:
            with run.monitor.measuring("The shape of the batch"):
                recorder.record_batch(batch)
        return original(batch, *args, **kwargs)

    def after_step() -> None:
        nonlocal is_done
        if is_done:
            return
        is_done = True
        if reporter.prints:
            reporter.say_applied(run.ledger)
        if checks_workload:
            recorder.record_model(run.model)
            _compare_workload(run, recorder, reporter)

    run.monitor.on_step.append(after_step)
    run.undo.callback(run.monitor.on_step.remove, after_step)


def _compare_workload(run: Run, recorder: ShapeRecorder, reporter: Reporter) -> None:
    tuned, shapes = run.settings.tuned, recorder.shapes()
    if not tuned or not tuned.workload or not shapes:
        return
    here = describe_workload(shapes, run.ledger.applied.batch_size)
    if _RESIZING_KEYS & (run.settings.given().keys() - set(tuned.keys)):
        here = {key: here[key] for key in ("model", "parameters")}
    if difference := workload_difference(tuned.workload, here, shapes):
        reporter.say(f"{tuned.path} was tuned for {difference}. Its settings may not suit this run: tune it again.")
