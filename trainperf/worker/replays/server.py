"""Answer the supervisor's requests, from within a training that has been surveyed.

Settings are put in force for one request and then taken back, so a candidate costs a few steps, and no process.
"""

import functools
import gc
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

from trainperf._utils.files import read_json, write_json
from trainperf._utils.side_effects import CannotReplay
from trainperf.core.monitor import Monitor
from trainperf.core.run import Run
from trainperf.errors import ConfigError, describe_error
from trainperf.measure.flops import synchronize
from trainperf.measure.memory import is_out_of_memory
from trainperf.records.applied import Ledger
from trainperf.records.replays import ANSWER_FILE, REQUEST_FILE, ReplayRequest, StepTiming
from trainperf.records.serialization import Record
from trainperf.records.trial import Result
from trainperf.settings import NEEDS_REPEATS, Settings
from trainperf.settings_file import LOWER_PRECISIONS
from trainperf.techniques.order import explain_error
from trainperf.worker.replays import checks, profile
from trainperf.worker.replays.loaders import time_loaders
from trainperf.worker.replays.recording import FirstBatches, RecordedBatch
from trainperf.worker.replays.repeat import repeats_itself
from trainperf.worker.replays.steps import time_steps

_POLL_SECONDS = 0.005


class ReplayServer:
    """Create it before the run begins, since it records the first batches."""

    def __init__(self, monitor: Monitor, folder: Path, writes: bool) -> None:
        self.monitor, self.folder, self.writes = monitor, folder, writes
        self.recording = FirstBatches(monitor)
        self._has_repeats: bool | None = None

    @property
    def run(self) -> Run:
        return self.monitor.run

    def serve(self) -> None:
        """Call it on all ranks, between two steps. It returns when the supervisor says so."""
        with torch.inference_mode(False), torch.enable_grad():
            while (request := self._next_request()).kind != "stop":
                result, record = self._answer(request)
                if self.writes:
                    write_json(self.folder / ANSWER_FILE, [result.to_json(), record and record.to_json()])

    def _next_request(self) -> ReplayRequest:
        content, path = None, self.folder / REQUEST_FILE
        if self.run.world.size == 1 or not dist.get_rank():
            while not (content := read_json(path)):
                time.sleep(_POLL_SECONDS)
            path.unlink()
        return ReplayRequest.from_json(self.run.world.gather(content)[0])

    def _answer(self, request: ReplayRequest) -> tuple[Result, Record | None]:
        ledger = Ledger(self._settings(request))
        result, record = Result(status="ok"), None
        try:
            record = self._measure(request, ledger)
        except Exception as error:
            traceback.print_exc()
            result = _failure(error, ledger)
        if record is None:
            gc.collect()  # only now has the error let go of the step's tensors
            synchronize(self.run.device)  # after some errors CUDA is of no more use, and this ends the process
        result.applied, result.notes = ledger.applied.as_dict(), list(ledger.notes)
        result.no_effect, result.switched_off = dict(ledger.no_effect), dict(ledger.switched_off)
        return result, record

    def _settings(self, request: ReplayRequest) -> Settings:
        """Loaders are prepared anew. The model has the trial's settings already, but for a split of its batch."""
        if request.kind == "loaders":
            return self.run.settings.with_changes(**request.changes)
        kept = {"micro_batch_size": self.run.loaders.micro_batch_size, "guard": self.run.settings.given().get("guard")}
        return Settings().with_changes(**{key: value for key, value in kept.items() if value} | request.changes)

    def _measure(self, request: ReplayRequest, ledger: Ledger) -> Record:
        if request.kind == "describe":
            return profile.describe(self.run)
        if request.kind == "loaders":
            ledger.record(channels_last=self.run.ledger.applied.channels_last)
            return time_loaders(self.run, ledger, request)
        batches = self.recording.batches()
        if request.kind == "profile":
            return profile.profile(self.run, batches[0], request.steps, self.folder if self.writes else None)
        for key in request.changes.keys() & NEEDS_REPEATS:
            if reason := self._why_not_cached():
                ledger.leave_out(key, reason)
        try:
            return self._time_steps(request, ledger, batches)
        except checks.Differs:
            assert self._original
            if not self._original.clear_difference(self._outcome_as_it_is()):
                raise
        self._original = None  # the step does not repeat itself, so it can be compared with nothing
        return self._time_steps(request, ledger, batches)

    def _time_steps(self, request: ReplayRequest, ledger: Ledger, batches: list[RecordedBatch]) -> StepTiming:
        # Only the guard can judge a lower precision, and compiled code is compared by itself.
        is_rounded = request.changes.get("precision") in LOWER_PRECISIONS
        compared = [] if is_rounded else [key for key in request.checks if key != "compile"]
        original = self._original if compared else None
        is_warm = bool(original) or (request.inspects and not request.changes)  # by a comparison, or by the survey
        with self.run.using(ledger) as variant:
            if request.checks or variant.loaders.uses_micro_batches:
                checks.run_guard(variant, batches, compares=False)
            is_same = original and original.is_matched(checks.outcome_of(variant, batches[0]))
            proved = compared if is_same else []
            # Deep networks magnify rounding, which the guard judges against the noise between batches.
            if (compared and not is_same) or (is_rounded and set(request.checks) - {"compile"}):
                checks.run_guard(variant, batches, compares=True)

            # Where a step has several batches, as many are timed as there are: their lengths may differ.
            request.steps = min(request.steps * self.recording.batches_in_a_step, max(request.steps, len(batches)))
            must_fill = ledger.asked.changed().keys() & NEEDS_REPEATS
            warmups = min(len(batches), request.steps) if must_fill else int(not is_warm)
            timing = time_steps(variant, batches, request, warmups, self.recording.batches_in_a_step)
            if "compile" in request.checks and checks.compiled_agrees(variant, batches[0]):
                proved = [*proved, "compile"]
            timing.proved, timing.waste = proved, dict(ledger.waste)
            timing.guarded = [key for key in request.checks if key in variant.guard.watched]
        return timing

    def _why_not_cached(self) -> str | None:
        """A replay repeats its batch, and would show a gain that the real run never gets."""
        trained = self._original.outcome.result.gradients if self._original else {}
        if all(name in trained for name, _ in self.run.model.named_parameters()):
            return "the model has no frozen layers"
        if self._has_repeats is None:
            loaders = self.run.loaders.originals.get("train", ())
            self._has_repeats = bool(loaders) and all(map(repeats_itself, loaders))
        return None if self._has_repeats else "the loader does not give the same sample twice, as with augmentation"

    @functools.cached_property
    def _original(self) -> checks.OriginalStep | None:
        return checks.OriginalStep(
            self._outcome_as_it_is(), checks.trained_weights(self.run), checks.tolerance_for(self.run)
        )

    def _outcome_as_it_is(self) -> checks.Outcome:
        batches = self.recording.batches()
        with self.run.using(self._settings(ReplayRequest(kind="steps"))) as variant:
            if variant.loaders.uses_micro_batches:
                checks.run_guard(variant, batches, compares=False)
            return checks.outcome_of(variant, batches[0])


def _failure(error: Exception, ledger: Ledger) -> Result:
    if isinstance(error, checks.Differs):
        return Result(status="diverged", reason=f"it changes the training: {error}")
    if is_out_of_memory(error):
        return Result(status="oom", reason="Out of memory.")
    refusal = explain_error(error, ledger) if isinstance(error, RuntimeError) else None
    if refusal or isinstance(error, ConfigError | CannotReplay):
        return Result(status="unsupported", reason=str(refusal or error))
    return Result(status="crashed", reason=describe_error(error))
