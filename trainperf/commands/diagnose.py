"""`trainperf diagnose`: find what limits a training run, and time each setting before advising it."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainperf._utils import pauses
from trainperf.analysis.diagnose import Diagnosis, bottleneck_of, evidence_of, step_metrics
from trainperf.analysis.differences import measured_on
from trainperf.analysis.findings import Finding, Suggestion, faults_in_code, not_tried, suggest_settings, untried_advice
from trainperf.analysis.overhead import overhead_findings
from trainperf.commands.tune.candidate import TuneCandidate
from trainperf.commands.tune.racing import RaceGoal, race
from trainperf.commands.tune.search import Search
from trainperf.errors import OutOfTime, TrainperfError
from trainperf.records import metrics
from trainperf.records.evidence import Evidence
from trainperf.records.notes import Note, NoteKind
from trainperf.records.replays import ReplayRequest
from trainperf.records.trial import TRACE_FILE, Result, Trial, labels, overrides
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.session import Session, check_is_training

_DEFAULT_BUDGET = 50
# Under the default budget, a project that is slow still gets this long after its first steps, or this many steps.
_SECONDS_AFTER_START, _STEPS_AFTER_START = 35, 18
_REPORT_SECONDS, _SURVEY_SECONDS = 1.5, 4
# A part of the batch is profiled that takes about this long. Profiling runs it three times.
_PROFILED_SECONDS, _PROFILING_SHARE = 0.7, 0.5
# So few timings cannot tell a smaller gain from noise.
_MIN_GAIN, _SOME_GAIN = 1.08, 1.02


def diagnose_trial(session: Session, trial: Trial, started: float) -> Diagnosis:
    """Once the run has been surveyed, the end of the budget or Ctrl-C gives a diagnosis from what is known by then."""
    check_is_training(trial)
    with session.device(trial):
        trial_folder = session.open(replace(trial, task="diagnose"), f"diagnose {labels([trial.config()])[0]}")
        search = Search(session, trial, {}, started, is_tracked=False)
        budget = trial.options.budget or _DEFAULT_BUDGET
        diagnoser = _Diagnoser(search, trial_folder.path, started + session.waited + budget - _REPORT_SECONDS)
        search.trials.survey_seconds = min(_SURVEY_SECONDS, budget / 20)
        session.load.watch(is_patient=True)
        result, diagnosis = Result(status="interrupted", reason="The command was stopped."), None
        try:
            # It is awaited even past the budget, since without it there is nothing to show.
            result = search.measure_baseline(trial_folder.path).result
            diagnosis = diagnoser.diagnose() if result.status == "ok" else None
        finally:
            search.close()
            result = session.close_trial(trial_folder, trial, result)
    if not diagnosis:
        raise TrainperfError(f"The trial is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
    return replace(diagnosis, run_id=result.run_id, **measured_on(result))


@dataclass
class _Diagnoser:
    search: Search
    folder: Path
    deadline: float
    notes: list[str] = field(default_factory=list)

    def diagnose(self) -> Diagnosis:
        search, trials, baseline = self.search, self.search.trials, self.search.baseline
        result, run = baseline.result, trials.model.survey
        if not search.trial.options.budget:
            self.deadline = max(
                self.deadline, pauses.clock() + max(_SECONDS_AFTER_START, _STEPS_AFTER_START * run.pace.step)
            )
        with self._optional_stage():
            trials.time_baseline(baseline)
        evidence = self._with_profile(evidence_of(trials.evidence, trials.model, result))
        phases, bottleneck = evidence.phases, bottleneck_of(evidence, result.ran.ranks)
        result.metrics |= step_metrics(evidence, result.ran.ranks)
        step_ms = sum(phases.values())
        shares = {name: ms / step_ms for name, ms in phases.items()}

        not_helping = not_tried(evidence, result)
        suggested = suggest_settings(evidence, shares, bottleneck, result.ran, search.trial.settings)
        findings = self._try([each for each in suggested if not each.changes.keys() & trials.ruled_out()], not_helping)
        for_input = [overrides(each.changes).split() for each in suggested if each.for_input]
        if bottleneck == "input" and not any(finding.overrides in for_input for finding in findings):
            text = f"{shares['input']:.0%} of a step goes to loading, and no setting helps. Make the dataset faster."
            findings.append(Finding(message=text, gain=max(1, step_ms / evidence.replayed_ms)))
        findings += faults_in_code(evidence, shares, result, run) + overhead_findings(run, result.ran)
        findings += untried_advice(bottleneck, result.ran)
        if search.session.load.spoiled:
            self.notes.append(
                Note("Other programs kept this machine busy, so the figures are less sure.", NoteKind.UNCERTAIN)
            )
        if search.session.stopped:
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
            notes=[*result.notes, *search.notes, *self.notes],
            stopped=search.session.stopped,
        )
        if not trials.trial.steps_only:
            _add_whole_run(diagnosis, run)
        return diagnosis

    @contextlib.contextmanager
    def _optional_stage(self, share: float = 1) -> Iterator[None]:
        """The block gets this share of the remaining time. If that or Ctrl-C ends it, the diagnosis goes on."""
        session = self.search.session
        try:
            with session.attempt(0 if session.stopped else share * (self.deadline - pauses.clock())):
                yield
        except KeyboardInterrupt:
            session.stopped = True

    def _with_profile(self, evidence: Evidence) -> Evidence:
        trials, profile = self.search.trials, None
        reason: str | None = "no time was left"
        divisor = math.ceil(trials.model.step.seconds / trials.model.step.batches / _PROFILED_SECONDS)
        self.search.session.watcher.progress("profiling")
        with self._optional_stage(_PROFILING_SHARE):
            result, profile = trials.timings.process.ask(ReplayRequest(kind="profile", steps=max(1, divisor)), Evidence)
            reason = result.reason
        if not profile:
            self.notes.append(Note(f"Operators and layouts were not measured: {reason}", NoteKind.NOT_MEASURED))
            return evidence
        blank = Evidence()
        return replace(
            evidence, **{name: value for name, value in vars(profile).items() if value != getattr(blank, name)}
        )

    def _try(self, suggested: list[Suggestion], not_helping: dict[str, str]) -> list[Finding]:
        """The suggestions that help, and those that there was no time for. The others are added to `not_helping`."""
        search, tried = self.search, {}
        with self._optional_stage():
            # The cheapest first. One that takes a process of its own costs many times what a replay does.
            for number, each in sorted(
                enumerate(suggested), key=lambda item: not search.trials.can_replay(item[1].changes)
            ):
                if search.seconds_to_try(each.changes) < search.session.seconds_left():
                    with contextlib.suppress(OutOfTime):
                        tried[number] = search.candidate(each.changes)
            if racing := [each for each in dict.fromkeys(tried.values()) if _has_effect(each)]:
                race(search, racing, goal=RaceGoal.EVERY_GAIN)
        findings = []
        for number, suggestion in enumerate(suggested):
            candidate, label = tried.get(number), overrides(suggestion.changes)
            if not candidate or candidate.result.status == "interrupted":
                not_helping[label] = "not tried, for lack of time; raise budget"
            elif not candidate.ok:
                not_helping[label] = candidate.result.reason or "it failed"
            elif not _has_effect(candidate):
                not_helping[label] = next(iter(candidate.result.no_effect.values()), "it changes nothing")
            elif candidate.speedup >= _MIN_GAIN:
                findings.append(_finding(suggestion, candidate))
            elif candidate.speedup >= _SOME_GAIN:
                not_helping[label] = f"too small a gain to tell from noise ({candidate.speedup:.2f}x)"
            else:
                not_helping[label] = f"{suggestion.if_no_gain} ({candidate.speedup:.2f}x)"
        return findings


def _has_effect(candidate: TuneCandidate) -> bool:
    return candidate.ok and bool(candidate.changes.keys() - candidate.result.no_effect.keys())


def _finding(suggestion: Suggestion, candidate: TuneCandidate) -> Finding:
    waste = candidate.parts[0].timing.waste if candidate.parts else {}
    message = suggestion.reason
    if found := next((waste[key] for key in suggestion.changes if key in waste), None):
        message = f"{found[0].upper()}{found[1:]}, which wastes {1 - 1 / candidate.speedup:.0%} of the time."
    words = overrides(suggestion.changes).split()
    return Finding(message=message, module=suggestion.module, overrides=words, gain=candidate.speedup, measured=True)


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
