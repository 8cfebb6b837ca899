"""Try a candidate: by replays in the warm process if its settings can be taken back, or else in a fresh one."""

import itertools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainperf.analysis.costs import RunModel
from trainperf.analysis.quality import ARITHMETIC
from trainperf.analysis.space import Changes
from trainperf.commands.tune.candidate import TuneCandidate, lowers_precision, with_guard
from trainperf.commands.tune.timings import Part, Timings, changes_to
from trainperf.records import metrics
from trainperf.records.evidence import Evidence
from trainperf.records.replays import NO_LOADER, ReplayRequest
from trainperf.records.trial import Result, Trial
from trainperf.records.whole_run import Durations, WholeRun
from trainperf.settings import INPUT_KEYS, NEEDS_REPEATS
from trainperf.supervisor.candidate import Candidate, run_survey, survey_failed_note
from trainperf.supervisor.devices import gpus_of
from trainperf.supervisor.replays import WarmProcess
from trainperf.supervisor.session import Session

_KINDS = ("steps", "loaders")
# These change the ranks or the batches, which a run that is under way cannot do.
_OWN_PROCESS = {"batch_size", "micro_batch_size", "accelerator", "devices", "num_nodes", "strategy", "tensor_parallel"}
# A replay can override these where the trial's own settings have changed them. Any other could not be taken out.
_OVERRIDABLE = {"precision", "threads", *INPUT_KEYS}
_REPLAYED_PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
# Validation's loaders are timed if it takes more than this share of the run.
_VALIDATION_SHARE = 0.02
# A compiler that finds its cache filled still takes about this share of the time.
_CACHED_COMPILE_SHARE = 0.3
_ROUND_STEPS = 3
_SLOW_SECONDS = 2
# A survey that other programs have disturbed is made again if that takes under this share of the time left.
_RESURVEY_SHARE = 0.15


@dataclass
class Trials:
    session: Session
    trial: Trial
    survey_seconds: float = 1.5
    round_seconds: float = 0.4
    notes: list[str] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    is_warm: bool = False  # whether candidates are still tried in the warm process
    timings: Timings = field(init=False)
    model: RunModel = field(init=False)
    _baseline: Result = field(init=False)
    _apart: set[str] | None = None  # the kinds of part that can be timed, once that is known
    _overrun_seconds: float = 0.0  # by which each process of the last round took longer than predicted

    def __post_init__(self) -> None:
        self.timings = Timings(WarmProcess(self.session, self.trial), self.round_seconds)

    def start(self, baseline: TuneCandidate, folder: Path | None = None) -> None:
        """Survey it, in the process that then serves replays. All later changes are to its settings."""
        self.stop()
        if not baseline.check_settings():
            return
        self.session.load.gpus = gpus_of(baseline.trial)
        self.session.load.wait_for_gpus()
        self.timings = Timings(process := WarmProcess(self.session, baseline.trial), self.round_seconds)
        spoiled = self.session.load.spoiled
        for steps_only in (self.trial.steps_only, True):
            process.trial = replace(baseline.trial, seconds=2 * self.survey_seconds, steps_only=steps_only)
            result, baseline.survey = self.session.load.when_quiet(lambda: process.start(folder), repeats=False)
            if steps_only or result.status not in ("crashed", "diverged") or not result.applied:
                break
            # The project's hooks may need a whole validation or a whole epoch. Its steps can still be tuned.
            self.notes.append(survey_failed_note(result.reason))
            self.trial = replace(self.trial, steps_only=True)
        baseline.set_first_result(result)
        baseline.is_disturbed = self.session.load.spoiled > spoiled
        if run := baseline.survey:
            self._baseline, self.is_warm = result, True
            self.model = RunModel.from_survey(run, result.ran, None, None)
            self.timings.step_seconds = self.model.step.seconds or run.pace.step
            self.timings.times_validation = run.parts()["validation"] > _VALIDATION_SHARE * run.seconds

    def time_baseline(self, baseline: TuneCandidate) -> None:
        """Time its model and its loaders apart. A side that cannot be has its settings tried in fresh processes."""
        if not self.is_warm or not baseline.survey:
            return
        if baseline.is_disturbed and self.session.load.is_patient and not baseline.result.ran.on_gpu:
            self._survey_again(baseline, baseline.survey)
        self.evidence = self.timings.process.ask(ReplayRequest(kind="describe"), Evidence)[1] or self.evidence
        step, loader = self.timings.part("steps", {}), self.timings.part("loaders", {})
        self.model = RunModel.from_survey(baseline.survey, baseline.result.ran, step.timing, loader.timing)
        self._apart = {part.kind for part in (step, loader) if part.timing}
        step.timing, loader.timing = self.model.step, self.model.loader
        baseline.parts = step, loader

    def _survey_again(self, baseline: TuneCandidate, first: WholeRun) -> None:
        """All else is measured against it. Only the first has timed the command's start and a checkpoint."""
        is_cheap = self.seconds_to_survey(baseline) < _RESURVEY_SHARE * self.session.seconds_left()
        if is_cheap and (run := self.survey(baseline)):
            run.start_s, run.checkpoint_s, run.checkpoint_mb = first.start_s, first.checkpoint_s, first.checkpoint_mb
            self.timings.step_seconds *= run.pace.step / first.pace.step

    def ruled_out(self) -> dict[str, str]:
        """The settings that cannot apply to this run, each with the reason."""
        loader = self.timings.known("loaders", {})
        has_no_loader = loader and loader.result.reason == NO_LOADER
        return self.evidence.left_out | dict.fromkeys(INPUT_KEYS if has_no_loader else (), NO_LOADER)

    def stop(self) -> None:
        """Free the device. Timings that were made stay known."""
        self.is_warm = False
        self.timings.process.stop()

    def can_replay(self, changes: Changes) -> bool:
        """`changes` are to the settings that the warm process runs with."""
        if self._apart is None:
            return False
        ran, own = self._baseline.ran, self.timings.process.trial.settings.changed()
        if changes.keys() & (_OWN_PROCESS | own.keys() - _OVERRIDABLE) or None in changes.values():
            return False
        is_sharded = ran.strategy != "ddp" or ran.tensor_parallel > 1
        if changes_to("steps", changes) and (is_sharded or ran.precision not in _REPLAYED_PRECISIONS):
            return False
        kinds = [kind for kind in _KINDS if changes_to(kind, changes)]
        return all(kind in self._apart and (self.is_warm or self.timings.known(kind, changes)) for kind in kinds)

    def replay(self, candidate: TuneCandidate, changes: Changes) -> None:
        """Its result is the baseline's, with what these changes came to."""
        parts = self.parts(changes)
        if failed := next((part for part in parts if not part.timing), None):
            candidate.result = failed.result
            return
        result = replace(self._baseline, metrics=dict(self._baseline.metrics), folder=None, run_id=None)
        for part in (part for part in parts if part.changes):
            keys = INPUT_KEYS if part.kind == "loaders" else part.changes.keys() - {"guard"}
            result.applied = result.applied | {key: part.result.applied[key] for key in keys}
            result.no_effect = result.no_effect | {k: why for k, why in part.result.no_effect.items() if k in changes}
            result.switched_off = result.switched_off | part.result.switched_off
            if not part.result.switched_off:  # the search says so itself, and goes on without that setting
                result.notes = list(dict.fromkeys([*result.notes, *part.result.notes]))
        step, loader = (part.timing for part in parts)
        figures = {metrics.HOST_MB: step.host_mb - self.model.step.host_mb + loader.host_mb - self.model.loader.host_mb}
        if step.peak_mb and self.model.step.peak_mb:
            figures[metrics.PEAK_MB] = step.peak_mb - self.model.step.peak_mb
        result.metrics = metrics.rounded(
            {metrics.SAMPLES_PER_STEP: result.metrics[metrics.SAMPLES_PER_STEP]}
            | {name: result.metrics[name] + added for name, added in figures.items() if name in result.metrics}
        )
        candidate.result = result
        candidate.parts = self.parts({key: value for key, value in changes.items() if key not in result.no_effect})

    def time_again(self, candidate: TuneCandidate) -> None:
        """Its steps, if they can still be replayed."""
        if self.is_warm and candidate.parts and "steps" in (self._apart or ()):
            step, before = candidate.parts[0], candidate.parts[0].timing
            self.timings.time_again([step])
            step.timing = step.timing or before

    def parts(self, changes: Changes) -> tuple[Part, Part]:
        changes = with_guard(changes)
        return self.timings.part("steps", changes, ARITHMETIC), self.timings.part("loaders", changes)

    def survey(self, candidate: TuneCandidate, folder: Path | None = None) -> WholeRun | None:
        """In a fresh process, and guarded as the real run is."""
        self.free_device()
        # Without the sanity check, the only validation might be the first, which starts workers and builds kernels.
        trial = self.fresh_trial(candidate, [candidate])
        trial = replace(trial, steps_only=self.trial.steps_only, skips_sanity_check=False)
        copy, load = Candidate(trial, candidate.label), self.session.load
        spoiled, task = load.spoiled, "guarded_survey" if candidate.changes else "survey_without_saving"

        # A shorter one may fit between the bursts of another program.
        lengths = (self.survey_seconds / 3**tries for tries in itertools.count(candidate.is_disturbed))

        def measure() -> WholeRun | None:
            return run_survey(self.session, copy, next(lengths), folder, task)

        # Where each trial starts the command again, its processes' time cannot be told from others'.
        run = measure() if self.timings.process.launch_seconds else load.when_quiet(measure)
        if run:  # what a cache costs is counted apart, from an empty one
            run.setup_s = max(0, run.setup_s - copy.result.metrics.get(metrics.CACHE_FILL_S, 0))
        if not candidate.survey or (run and candidate.is_disturbed):
            candidate.set_first_result(replace(copy.result, run_id=candidate.result.run_id))
            candidate.survey, candidate.is_disturbed = run, load.spoiled > spoiled
        return run

    def fresh_trial(self, candidate: Candidate, timed_with: list[TuneCandidate]) -> Trial:
        repeats = any(each.changes.keys() & NEEDS_REPEATS for each in timed_with)
        return replace(candidate.trial, repeats_samples=repeats, skips_sanity_check=self._skips_sanity_check)

    @property
    def _skips_sanity_check(self) -> bool:
        """Where it is slow, and no round reaches the end of an epoch, whose hooks may read what it logs."""
        if self._apart is None:
            return False
        run = self.model.survey
        is_slow = min(run.setup_s, run.pace.validation) > _SLOW_SECONDS
        return is_slow and (run.steps_per_epoch or 0) >= 4 * _ROUND_STEPS and run.pace.step > self.round_seconds

    def free_device(self) -> None:
        """A GPU may not hold the warm process and another. It starts again when it is next asked."""
        if self.timings.process.is_running and self._baseline.ran.on_gpu:
            self.timings.process.stop()

    def pace(self, candidate: TuneCandidate) -> Durations:
        if not candidate.parts:
            return candidate.survey.pace if candidate.survey else Durations(step=math.inf)
        return self.pace_of(candidate, *candidate.parts)

    def pace_of(self, candidate: TuneCandidate, step: Part, loader: Part) -> Durations:
        forward = None
        if lowers_precision(step.changes):  # validation keeps the script's own precision
            exact = {key: value for key, value in step.changes.items() if key not in ("precision", "guard")}
            known = self.timings.known("steps", exact)
            forward = (known.timing if known and known.timing else self.model.step).forward
        return self.model.pace(candidate.result.ran, step.timing, loader.timing, forward)

    def seconds_to_survey(self, candidate: TuneCandidate) -> float:
        """With the guard's first check, which takes about a step of the baseline's."""
        process, step = self.timings.process, self.model.survey.pace.step
        surveying = process.restart_seconds - process.launch_seconds - self._setup_seconds
        return self.seconds_to_start(candidate) + step + surveying * min(1, self.pace(candidate).step / step)

    def seconds_for_round(self, candidates: list[TuneCandidate]) -> float:
        """In which each gets as long as the slowest needs."""
        steps = [self.pace(candidate).step for candidate in candidates]
        racing = len(candidates) * max(self.round_seconds, _ROUND_STEPS * max(steps))
        starting = sum(map(self.seconds_to_start, candidates)) + sum(max(0.3, 1.5 * step) for step in steps)
        return racing + starting + len(candidates) * self._overrun_seconds

    def learn_from_round(self, candidates: list[TuneCandidate], seconds: float) -> None:
        """The steps are known, so an overrun lies in starting and ending, and does not grow with slower steps."""
        overrun = (seconds - self.seconds_for_round(candidates)) / len(candidates)
        self._overrun_seconds = max(0, self._overrun_seconds + overrun)

    def seconds_to_start(self, candidate: TuneCandidate) -> float:
        compiling = candidate.parts[0].setup_seconds if candidate.parts else 0
        return self.timings.process.launch_seconds + self._setup_seconds + _CACHED_COMPILE_SHARE * compiling

    @property
    def _setup_seconds(self) -> float:
        """Of a process in a round."""
        return 1 if self._skips_sanity_check else self.model.survey.setup_s
