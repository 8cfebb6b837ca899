"""`trainperf diagnose`: find what limits a training run, and time each setting before advising it."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainperf._utils import pauses
from trainperf.analysis.diagnose import Diagnosis, facts_for_tuning, phases_and_bottleneck, step_metrics
from trainperf.analysis.differences import measured_on
from trainperf.analysis.findings import Finding, Suggestion, faults_in_code, not_tried, suggest_settings, untried_advice
from trainperf.analysis.overhead import overhead_findings
from trainperf.analysis.space import WorkloadProfile
from trainperf.commands.bench import run_rounds
from trainperf.errors import TrainperfError
from trainperf.records import metrics
from trainperf.records.evidence import Evidence
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import OUTCOME_FILE, TRACE_FILE, Trial, labels, overrides
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.candidate import Candidate, dry_run, launched, run_survey, survey_failed_note
from trainperf.supervisor.session import Session, check_is_training

_DEFAULT_BUDGET = 50
# Under the default budget, a project that is slow to start still gets this long after its first steps.
_SECONDS_AFTER_START = 35
_REPORT_SECONDS = 1.5
# The share of the remaining time that profiling may take.
_PROFILING_SHARE = 0.5
_SURVEY_SECONDS = 8
_ROUNDS = 3
# So few rounds cannot tell a smaller gain from noise.
_MIN_GAIN, _MIN_GAIN_IN_EVERY_ROUND = 1.08, 1.02


def diagnose_trial(session: Session, trial: Trial, started: float) -> Diagnosis:
    """Once a step has been timed, the end of the budget or Ctrl-C gives a diagnosis from what is known by then."""
    check_is_training(trial)
    baseline = Candidate(trial, f"diagnose {labels([trial.config()])[0]}")
    with session.device(trial), _tracked(session, baseline) as folder:
        deadline = started + session.waited + (trial.options.budget or _DEFAULT_BUDGET) - _REPORT_SECONDS
        diagnoser = _Diagnoser(session, baseline, folder, deadline)
        diagnoser.measure_step()
        diagnosis = diagnoser.diagnose() if baseline.ok else None
    result = baseline.result
    if not diagnosis:
        raise TrainperfError(f"The trial is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
    return replace(diagnosis, run_id=result.run_id, **measured_on(result))


def quick_diagnosis(session: Session, trial: Trial, seconds: float) -> WorkloadProfile | None:
    """For `tune`: time the step's phases, but profile nothing and try no settings. None if that fails."""
    baseline = Candidate(trial, "diagnosis")
    with _tracked(session, baseline) as folder:
        dry_run(session, baseline, folder, "glance", seconds)
    if not baseline.ok:
        return None
    return facts_for_tuning(Evidence.load(folder), baseline.result)


@contextlib.contextmanager
def _tracked(session: Session, baseline: Candidate) -> Iterator[Path]:
    """Yields the trial's folder. Its MLflow run is closed however the block ends."""
    trial_folder = session.open(replace(baseline.trial, task="diagnose"), baseline.label)
    try:
        with baseline.interruptible():
            yield trial_folder.path
    finally:
        baseline.result = session.close_trial(trial_folder, baseline.trial, baseline.result)


@dataclass
class _Diagnoser:
    session: Session
    baseline: Candidate
    folder: Path
    deadline: float
    notes: list[str] = field(default_factory=list)

    def measure_step(self) -> None:
        """The trial reports once when it has timed the step, and again when it has profiled it.

        The first report is awaited even past the budget, since without it there is nothing to show.
        """
        session, baseline = self.session, self.baseline
        if not baseline.check_settings():
            return
        trial = replace(baseline.trial, task="diagnose", seconds=max(1, self._seconds_left() / 4))
        has_reported, outcome = (self.folder / OUTCOME_FILE).exists, None
        with launched(session, trial, self.folder) as job:
            try:
                outcome = session.watch(job, baseline.label, enough=has_reported)
                if not trial.options.budget:
                    self.deadline = max(self.deadline, pauses.clock() + _SECONDS_AFTER_START)
                if not job.ended:
                    outcome = None  # if the profiling is cut short, the latest report is read below
                    with self._optional_stage(_PROFILING_SHARE):
                        outcome = session.watch(job, baseline.label)
            except KeyboardInterrupt:
                if not has_reported():
                    raise
                session.stopped = True
        baseline.set_first_result(outcome or session.outcome(job))

    def diagnose(self) -> Diagnosis:
        result = self.baseline.result
        evidence = Evidence.load(self.folder)
        phases, bottleneck = phases_and_bottleneck(evidence, result)
        result.metrics |= step_metrics(evidence, phases, result.ran.ranks)
        step_ms = sum(phases.values())
        shares = {name: ms / step_ms for name, ms in phases.items()}
        if bottleneck == "input":
            shares["input"] = max(shares["input"], 1 - evidence.replayed_ms / step_ms)

        run, not_helping = self._survey(), not_tried(evidence, result)
        suggested = suggest_settings(evidence, shares, bottleneck, result.ran, self.baseline.trial.settings)
        advised = self._try_ideas(suggested, step_ms, not_helping)
        findings = [_finding(suggestion, gain) for suggestion, gain in advised]
        if bottleneck == "input" and not any(suggestion.for_input for suggestion, _ in advised):
            text = f"{shares['input']:.0%} of a step goes to loading, and no setting helps. Make the dataset faster."
            findings.append(Finding(message=text, gain=max(1, step_ms / evidence.replayed_ms)))
        findings += faults_in_code(evidence, shares, result, run) + (overhead_findings(run, result.ran) if run else [])
        findings += untried_advice(bottleneck, result.ran)
        if self.session.stopped:
            self.notes.append("Stopped early: this is what was known by then.")
        diagnosis = Diagnosis(
            bottleneck=bottleneck,
            findings=sorted(findings, key=lambda finding: -finding.gain),
            not_helping=not_helping,
            step_ms=step_ms,
            phases=phases,
            metrics=result.metrics,
            applied=result.applied,
            evidence=evidence.to_json(),
            trace=str(self.folder / TRACE_FILE),
            notes=[*result.notes, *self.notes],
            stopped=self.session.stopped,
        )
        if run:
            _add_whole_run(diagnosis, run)
        return diagnosis

    def _seconds_left(self) -> float:
        return self.deadline - pauses.clock()

    @contextlib.contextmanager
    def _optional_stage(self, share: float = 1) -> Iterator[None]:
        """The block gets this share of the remaining time. If that or Ctrl-C ends it, the diagnosis goes on."""
        try:
            with self.session.attempt(share * self._seconds_left()):
                yield
        except KeyboardInterrupt:
            self.session.stopped = True

    def _survey(self) -> WholeRun | None:
        run, surveyed = None, Candidate(self.baseline.trial, "timing validation and the rest of the run")
        if not self.session.stopped:
            with self._optional_stage():
                run = run_survey(self.session, surveyed, min(_SURVEY_SECONDS, self._seconds_left() / 3))
        if not surveyed.ok:
            self.notes.append(survey_failed_note(surveyed.result.reason))
        elif not run:
            text = "No time was left to time validation and the rest of the run."
            self.notes.append(Note(text, NoteKind.NOT_MEASURED))
        return run

    def _try_ideas(
        self, suggested: list[Suggestion], step_ms: float, not_helping: dict[str, str]
    ) -> list[tuple[Suggestion, float | None]]:
        """Returns the ideas that help, with their gains, and those that there was no time for, with None.

        The others are added to `not_helping`, with the reason.
        """
        trial, result = self.baseline.trial, self.baseline.result
        # A process takes about a second to start, and ten steps to warm up and be timed.
        affordable = int(self._seconds_left() / (1.5 + step_ms / 100)) - 1
        timed = [] if self.session.stopped else suggested[: max(0, affordable)]
        baseline = Candidate(trial, "baseline", replace(result))
        candidates = [
            Candidate(trial.with_settings(**suggestion.changes), overrides(suggestion.changes), replace(result))
            for suggestion in timed
        ]
        if candidates:
            with self._optional_stage():
                run_rounds(self.session, [baseline, *candidates], self.deadline, [], max_rounds=_ROUNDS)
        if len(baseline.rates) == 1:
            text = "Each gain rests on one short round. Confirm it with `trainperf bench`, or raise budget."
            self.notes.append(Note(text, NoteKind.UNCERTAIN))
        advised: list[tuple[Suggestion, float | None]] = []
        for suggestion, candidate in zip(timed, candidates, strict=True):
            gains = candidate.speedups_over(baseline)
            if not candidate.ok:
                not_helping[candidate.label] = candidate.result.reason or "it failed"
            elif not gains:
                advised.append((suggestion, None))
            elif (gain := statistics.geometric_mean(gains)) >= _MIN_GAIN and min(gains) >= _MIN_GAIN_IN_EVERY_ROUND:
                advised.append((suggestion, gain))
            elif gain >= _MIN_GAIN_IN_EVERY_ROUND:
                not_helping[candidate.label] = f"too small or unsteady a gain to tell from noise ({gain:.2f}x)"
            else:
                not_helping[candidate.label] = f"{suggestion.if_no_gain} ({gain:.2f}x)"
        return advised + [(suggestion, None) for suggestion in suggested[len(timed) :]]


def _finding(suggestion: Suggestion, gain: float | None) -> Finding:
    message = suggestion.reason if gain else f"{suggestion.reason} No time was left to try this."
    words = overrides(suggestion.changes).split()
    return Finding(message=message, module=suggestion.module, overrides=words, gain=gain or 1, measured=bool(gain))


def _add_whole_run(diagnosis: Diagnosis, run: WholeRun) -> None:
    diagnosis.whole_run = run.to_json()
    diagnosis.run_shares = {part: seconds / run.seconds for part, seconds in run.parts().items()}
    if run.counts.is_known:
        diagnosis.run_seconds, diagnosis.run_parts = run.seconds, run.parts()
        parts = run.parts() | {"total": run.seconds}
        diagnosis.metrics |= metrics.rounded({metrics.run_seconds(part): seconds for part, seconds in parts.items()})
    if run.unmeasured_loggers:
        text = f"{', '.join(run.unmeasured_loggers)} is switched off in a trial, so its time is not counted."
        diagnosis.notes.append(Note(text, NoteKind.NOT_MEASURED))
    if not run.is_validation_whole:
        text = "The validation data is a stream of unknown length, so only its first batches are counted."
        diagnosis.notes.append(Note(text, NoteKind.NOT_MEASURED))
