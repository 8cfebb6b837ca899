"""Find what limits a training run, and try the settings that should help before recommending them."""

import statistics
from dataclasses import replace

from trainperf.analysis.contrast import shown_workload
from trainperf.analysis.diagnose import Diagnosis, facts_for_tuning, phases_and_bottleneck, step_metrics
from trainperf.analysis.findings import Finding, Idea, faults_in_code, ideas, not_tried
from trainperf.analysis.space import Facts
from trainperf.commands.bench import measure
from trainperf.errors import ConfigError, OutOfTime, TrainperfError
from trainperf.evidence import Evidence
from trainperf.files import read_json
from trainperf.notes import Note, NoteKind
from trainperf.supervisor.rounds import Side, pilot
from trainperf.supervisor.session import Session
from trainperf.tracking.secrets import hide
from trainperf.trial import EVIDENCE_FILE, TRACE_FILE, Trial, labels, overrides

_BUDGET, _ROUNDS = 45, 3
# So few rounds cannot tell a smaller gain from noise.
_LEAST_GAIN, _LEAST_IN_EVERY_ROUND = 1.08, 1.02


def diagnose_trial(session: Session, trial: Trial, started: float) -> Diagnosis:
    if trial.options.mode != "train":
        raise ConfigError("mode=inference is for `trainperf bench`.")
    side = Side(trial, f"diagnose {labels([trial.config()])[0]}")
    with session.device(trial):
        spool = session.open(replace(trial, task="diagnose"), side.label)
        try:
            pilot(session, side, spool.folder, task="diagnose")
            if side.ok:
                evidence = Evidence.from_json(hide(read_json(spool.folder / EVIDENCE_FILE), session.secrets(trial)))
                deadline = started + session.waited + (trial.options.budget or _BUDGET)
                diagnosis = _conclude(session, side, evidence, deadline, str(spool.folder / TRACE_FILE))
        except KeyboardInterrupt as stop:
            side.interrupt(stop)
            raise
        finally:
            result = session.close_trial(spool, trial, side.result)
    if result.status != "ok":
        raise TrainperfError(f"The trial is {result.status}: {result.reason}\n{result.traceback or ''}".strip())
    shown = shown_workload(result)
    return replace(diagnosis, run_id=result.run_id, workload=shown, hardware=result.hardware, versions=result.versions)


def examine(session: Session, trial: Trial) -> Facts | None:
    """The evidence alone, for `tune`, which does its own trying. None if the module cannot be diagnosed."""
    side, spool = Side(trial, "diagnosis"), session.open(replace(trial, task="diagnose"), "diagnosis")
    try:
        pilot(session, side, spool.folder, task="diagnose")
    except (KeyboardInterrupt, OutOfTime) as stop:
        side.interrupt(stop)
        raise
    finally:
        session.close_trial(spool, trial, side.result)
    if not side.ok:
        return None
    return facts_for_tuning(Evidence.from_json(read_json(spool.folder / EVIDENCE_FILE)), side.result)


def _conclude(session: Session, side: Side, evidence: Evidence, deadline: float, trace: str) -> Diagnosis:
    result = side.result
    phases, bottleneck = phases_and_bottleneck(evidence, result)
    result.metrics |= step_metrics(evidence, phases, result.ran.ranks)
    step_ms = sum(phases.values())
    shares = {name: ms / step_ms for name, ms in phases.items()}
    if bottleneck == "input":
        shares["input"] = max(shares["input"], 1 - evidence.replayed_ms / step_ms)
    not_helping, notes = not_tried(evidence, result), list(result.notes)
    suggested = ideas(evidence, shares, bottleneck, result.ran, side.trial.settings)
    helping = _try(session, side, suggested, deadline, not_helping, notes)
    findings = [
        Finding(
            message=idea.because,
            module=idea.module,
            overrides=overrides(idea.changes).split(),
            gain=gain,
            measured=True,
        )
        for idea, gain in helping
    ]
    if bottleneck == "input" and not any(idea.for_input for idea, _ in helping):
        text = (
            f"{shares['input']:.0%} of a step goes to loading, and no setting helps. Make the data set itself faster."
        )
        findings.append(Finding(message=text, gain=max(1, step_ms / evidence.replayed_ms)))
    findings += faults_in_code(evidence, shares, result)
    return Diagnosis(
        bottleneck=bottleneck,
        findings=sorted(findings, key=lambda finding: -finding.gain),
        not_helping=not_helping,
        step_ms=step_ms,
        phases=phases,
        metrics=result.metrics,
        applied=result.applied,
        evidence=evidence.to_json(),
        trace=trace,
        notes=notes,
    )


def _try(
    session: Session, side: Side, suggested: list[Idea], deadline: float, not_helping: dict[str, str], notes: list[str]
) -> list[tuple[Idea, float]]:
    """Race each idea against the run as it is, and return those that help, with their gains."""
    if not suggested:
        return []
    baseline = Side(side.trial, "as it is", replace(side.result))
    rivals = [
        Side(side.trial.with_settings(**idea.changes), overrides(idea.changes), replace(side.result))
        for idea in suggested
    ]
    measure(session, [baseline, *rivals], deadline, [], most=_ROUNDS)
    if len(baseline.rates) < 2:
        text = "Each gain rests on one short round. Confirm it with `trainperf bench`, or raise budget."
        notes.append(Note(text, NoteKind.UNCERTAIN))
    helping = []
    for idea, rival in zip(suggested, rivals, strict=True):
        gains = [rate / reference for rate, reference in zip(rival.rates, baseline.rates, strict=False)]
        if not rival.ok or not gains:
            not_helping[rival.label] = hide(rival.result.reason, session.secrets(side.trial)) or "it could not be timed"
        elif (gain := statistics.geometric_mean(gains)) >= _LEAST_GAIN and min(gains) >= _LEAST_IN_EVERY_ROUND:
            helping.append((idea, gain))
        else:
            why = idea.otherwise if gain < _LEAST_IN_EVERY_ROUND else "too small or unsteady a gain to tell from noise"
            not_helping[rival.label] = f"{why} ({gain:.2f}x)"
    return helping
