"""Find what limits a training run, and try the settings that should help before recommending them."""

import contextlib
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainperf._utils import pauses
from trainperf._utils.files import read_json
from trainperf.analysis.contrast import shown_workload
from trainperf.analysis.diagnose import Diagnosis, facts_for_tuning, phases_and_bottleneck, step_metrics
from trainperf.analysis.findings import Finding, Idea, faults_in_code, ideas, not_tried
from trainperf.analysis.overhead import costly_chores
from trainperf.analysis.space import Facts
from trainperf.commands.bench import measure
from trainperf.commands.survey import not_surveyed, survey
from trainperf.errors import ConfigError, OutOfTime, TrainperfError, Unsupported
from trainperf.records import metrics
from trainperf.records.evidence import Evidence
from trainperf.records.notes import Note, NoteKind
from trainperf.records.trial import EVIDENCE_FILE, OUTCOME_FILE, TRACE_FILE, Result, Trial, labels, overrides
from trainperf.records.whole_run import WholeRun
from trainperf.supervisor.rounds import Side, pilot
from trainperf.supervisor.session import Session, check_before_launch
from trainperf.tracking.secrets import hide

_BUDGET, _ROUNDS = 50, 3
_REPORT_SECONDS = 1.5
# Without a budget of the user's, a project that is slow to start still gets this long for the rest.
_SECONDS_AFTER_START = 35
# Of the time that is left, for the evidence on the step once its first part is there.
_EVIDENCE_SHARE = 0.5
_SURVEY_SECONDS = 8
# So few rounds cannot tell a smaller gain from noise.
_LEAST_GAIN, _LEAST_IN_EVERY_ROUND = 1.08, 1.02


def diagnose_trial(session: Session, trial: Trial, started: float) -> Diagnosis:
    """Once a step has been timed, the end of the budget or Ctrl-C gives a diagnosis from what is known by then."""
    if trial.options.mode != "train":
        raise ConfigError("mode=inference is for `trainperf bench`.")
    side = Side(trial, f"diagnose {labels([trial.config()])[0]}")
    with session.device(trial):
        spool = session.open(replace(trial, task="diagnose"), side.label)
        end = started + session.waited + (trial.options.budget or _BUDGET) - _REPORT_SECONDS
        course = _Course(session, side, spool.folder, end)
        try:
            course.gather_evidence()
            if side.ok:
                diagnosis = course.conclude()
        except KeyboardInterrupt as stop:
            side.interrupt(stop)
            raise
        finally:
            result = session.close_trial(spool, trial, side.result)
    if result.status != "ok":
        raise TrainperfError(f"The trial is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
    shown = shown_workload(result)
    return replace(diagnosis, run_id=result.run_id, workload=shown, hardware=result.hardware, versions=result.versions)


def examine(session: Session, trial: Trial, seconds: float) -> Facts | None:
    """A quick look at the step, for `tune`, which does its own trying. None if the module cannot be diagnosed."""
    side = Side(replace(trial, seconds=seconds), "diagnosis")
    spool = session.open(replace(trial, task="diagnose"), side.label)
    try:
        pilot(session, side, spool.folder, task="glance")
    except (KeyboardInterrupt, OutOfTime) as stop:
        side.interrupt(stop)
        raise
    finally:
        session.close_trial(spool, trial, side.result)
    if not side.ok:
        return None
    return facts_for_tuning(Evidence.from_json(read_json(spool.folder / EVIDENCE_FILE)), side.result)


@dataclass
class _Course:
    session: Session
    side: Side
    folder: Path
    end: float
    notes: list[str] = field(default_factory=list)

    def gather_evidence(self) -> None:
        """The first steps are timed even if that passes the budget, since without them there is nothing to show."""
        session, side = self.session, self.side
        trial = replace(side.trial, task="diagnose", seconds=max(1, (self.end - pauses.clock()) / 4))
        try:
            check_before_launch(trial)
        except Unsupported as refusal:
            side.result = Result(status="unsupported", reason=str(refusal))
            return
        job, has_evidence = session.launcher.start(trial, self.folder), (self.folder / OUTCOME_FILE).exists
        outcome = None
        try:
            outcome = session.watch(job, trial, side.label, enough=has_evidence)
            if not trial.options.budget:
                self.end = max(self.end, pauses.clock() + _SECONDS_AFTER_START)
            if not job.ended:
                outcome = None  # a later stage may report more
                with self._within(_EVIDENCE_SHARE):
                    outcome = session.watch(job, trial, side.label)
        except KeyboardInterrupt:
            if not has_evidence():
                raise
            session.stopped = True
        finally:
            session.launcher.kill(job)
        side.result = outcome or job.outcome()
        if side.ok and trial.settings.micro_batch_size == "auto":
            side.trial = side.trial.with_settings(micro_batch_size=side.result.ran.micro_batch_size)

    def conclude(self) -> Diagnosis:
        result, secrets = self.side.result, self.session.secrets(self.side.trial)
        evidence = Evidence.from_json(hide(read_json(self.folder / EVIDENCE_FILE), secrets))
        phases, bottleneck = phases_and_bottleneck(evidence, result)
        result.metrics |= step_metrics(evidence, phases, result.ran.ranks)
        step_ms = sum(phases.values())
        shares = {name: ms / step_ms for name, ms in phases.items()}
        if bottleneck == "input":
            shares["input"] = max(shares["input"], 1 - evidence.replayed_ms / step_ms)
        run, not_helping = self._survey(), not_tried(evidence, result)
        suggested = ideas(evidence, shares, bottleneck, result.ran, self.side.trial.settings)
        hopeful = self._try(suggested, step_ms, not_helping)
        findings = [_finding(idea, gain) for idea, gain in hopeful]
        if bottleneck == "input" and not any(idea.for_input for idea, _ in hopeful):
            text = f"{shares['input']:.0%} of a step goes to loading, and no setting helps. "
            text += "Make the data set itself faster."
            findings.append(Finding(message=text, gain=max(1, step_ms / evidence.replayed_ms)))
        findings += faults_in_code(evidence, shares, result, run) + (costly_chores(run, result.ran) if run else [])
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
            notes=hide([*result.notes, *self.notes], secrets),
            stopped=self.session.stopped,
        )
        if run:
            _add_whole_run(diagnosis, run)
        return diagnosis

    @contextlib.contextmanager
    def _within(self, share: float) -> Iterator[None]:
        """Of the time that is left. Neither its end nor Ctrl-C loses what has been found."""
        try:
            with self.session.attempt(share * (self.end - pauses.clock())):
                yield
        except KeyboardInterrupt:
            self.session.stopped = True

    def _survey(self) -> WholeRun | None:
        run, side = None, Side(self.side.trial, "timing validation and the rest of the run")
        if not self.session.stopped:
            with tempfile.TemporaryDirectory(dir=self.folder) as folder, self._within(1):
                run = survey(self.session, side, Path(folder), min(_SURVEY_SECONDS, self.session.seconds_left() / 3))
        if not side.ok:
            self.notes.append(not_surveyed(side.result.reason))
        elif not run:
            self.notes.append(
                Note("No time was left to time validation and the rest of the run.", NoteKind.NOT_MEASURED)
            )
        return run

    def _try(
        self, suggested: list[Idea], step_ms: float, not_helping: dict[str, str]
    ) -> list[tuple[Idea, float | None]]:
        """Race each idea against the run as it is. Returns those that help, with their gains, and those not tried."""
        side = self.side
        # A process takes about a second to start, and ten steps to warm up and be timed.
        affordable = int((self.end - pauses.clock()) / (1.5 + step_ms / 100)) - 1
        raced = [] if self.session.stopped else suggested[: max(0, affordable)]
        baseline = Side(side.trial, "as it is", replace(side.result))
        rivals = [
            Side(side.trial.with_settings(**i.changes), overrides(i.changes), replace(side.result)) for i in raced
        ]
        if rivals:
            with self._within(1):
                measure(self.session, [baseline, *rivals], self.end, [], most=_ROUNDS)
        if len(baseline.rates) == 1:
            text = "Each gain rests on one short round. Confirm it with `trainperf bench`, or raise budget."
            self.notes.append(Note(text, NoteKind.UNCERTAIN))
        hopeful: list[tuple[Idea, float | None]] = []
        for idea, rival in zip(raced, rivals, strict=True):
            gains = [rate / reference for rate, reference in zip(rival.rates, baseline.rates, strict=False)]
            if not rival.ok:
                not_helping[rival.label] = hide(rival.result.reason, self.session.secrets(side.trial)) or "it failed"
            elif not gains:
                hopeful.append((idea, None))
            elif (gain := statistics.geometric_mean(gains)) >= _LEAST_GAIN and min(gains) >= _LEAST_IN_EVERY_ROUND:
                hopeful.append((idea, gain))
            else:
                why = (
                    idea.otherwise
                    if gain < _LEAST_IN_EVERY_ROUND
                    else "too small or unsteady a gain to tell from noise"
                )
                not_helping[rival.label] = f"{why} ({gain:.2f}x)"
        return hopeful + [(idea, None) for idea in suggested[len(raced) :]]


def _finding(idea: Idea, gain: float | None) -> Finding:
    message = idea.because if gain else f"{idea.because} No time was left to try this."
    words = overrides(idea.changes).split()
    return Finding(message=message, module=idea.module, overrides=words, gain=gain or 1, measured=bool(gain))


def _add_whole_run(diagnosis: Diagnosis, run: WholeRun) -> None:
    diagnosis.whole_run = run.to_json()
    diagnosis.run_shares = {part: seconds / run.seconds for part, seconds in run.parts().items()}
    if run.counts.is_known:
        diagnosis.run_seconds, diagnosis.run_parts = run.seconds, run.parts()
        parts = run.parts() | {"total": run.seconds}
        diagnosis.metrics |= {metrics.run_seconds(part): float(f"{seconds:.4g}") for part, seconds in parts.items()}
    if run.unmeasured_loggers:
        text = f"{', '.join(run.unmeasured_loggers)} is switched off in a trial, so its time is not counted."
        diagnosis.notes.append(Note(text, NoteKind.NOT_MEASURED))
    if not run.is_validation_whole:
        text = "The validation data is a stream of unknown length, so only its first batches are counted."
        diagnosis.notes.append(Note(text, NoteKind.NOT_MEASURED))
