"""Find what limits a training run, and try the settings that should help before recommending them."""

import dataclasses
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

from trainperf import metrics
from trainperf.analysis.bench import measure
from trainperf.analysis.comparison import shown_workload
from trainperf.analysis.findings import Finding, Idea, faults_in_code, ideas, not_tried
from trainperf.analysis.space import Facts
from trainperf.errors import ConfigError, OutOfTime, TrainperfError
from trainperf.files import read_json
from trainperf.supervisor.rounds import Side, pilot
from trainperf.supervisor.session import Session
from trainperf.tracking.secrets import hide
from trainperf.trial import EVIDENCE_FILE, SCHEMA, TRACE_FILE, Result, Trial, labels, overrides

_BUDGET, _ROUNDS = 45, 3
# So few rounds cannot tell a smaller gain from noise.
_LEAST_GAIN, _LEAST_IN_EVERY_ROUND = 1.08, 1.02
# A step whose kernels take less than this share of it is waiting on Python.
_KERNEL_SHARE = 0.35
# Every step must compute, but none need spend this share on communication. From there on, that is what to mend.
_COMMUNICATION_SHARE = 1 / 3


@dataclass(kw_only=True)
class Diagnosis:
    """`bottleneck` is input, compute, optimizer, communication or overhead. `findings` come best first."""

    bottleneck: str
    findings: list[Finding]
    # Overrides that did not or would not help, each with the reason.
    not_helping: dict[str, str]
    step_ms: float
    phases: dict[str, float]
    metrics: dict[str, float]
    applied: dict[str, Any]
    evidence: dict[str, Any]
    trace: str
    notes: list[str] = field(default_factory=list)
    run_id: str | None = None
    report: str | None = None
    workload: dict[str, str] = field(default_factory=dict)
    hardware: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **dataclasses.asdict(self)}


def diagnose_trial(session: Session, trial: Trial, started: float) -> Diagnosis:
    if trial.options.mode != "train":
        raise ConfigError("mode=inference is for `trainperf bench`.")
    side = Side(trial, f"diagnose {labels([trial.config()])[0]}")
    with session.device():
        spool = session.open(replace(trial, task="diagnose"), side.label)
        try:
            pilot(session, side, spool.folder, task="diagnose")
            if side.ok:
                side.result.settings = trial.settings.as_dict()
                evidence = hide(read_json(spool.folder / EVIDENCE_FILE), session.secrets(trial))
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
    evidence = read_json(spool.folder / EVIDENCE_FILE)
    phases, bottleneck = _phases(evidence, side.result)
    step_ms = sum(phases.values())
    return Facts(
        bottleneck=bottleneck,
        # Workers that hide their work behind the step still take a CPU's cores, and a faster step may wait for them.
        input_share=max(phases["input"] / step_ms, min(1, evidence["loader_ms"] / step_ms)),
        optimizer_share=phases["optimizer"] / step_ms,
        convolutions=any(row["convolution"] for row in evidence["layouts"]),
        decodes_files=evidence["decodes_files"],
        loader_waits=evidence["loader_cpu"] < 0.5,
    )


def _phases(evidence: dict[str, Any], result: Result) -> tuple[dict[str, float], str]:
    """A step's milliseconds in each phase, and the bottleneck."""
    phases = split_step(evidence, result.metrics.get(metrics.COMM_WAIT, 0))
    passes = evidence["samples_per_step"] / max(1, evidence["profiled_samples"]) / result.applied["devices"]
    return phases, bottleneck_of(phases, evidence, passes)


def split_step(evidence: dict[str, Any], comm_wait: float) -> dict[str, float]:
    """Communication happens inside the passes. Its part is what turning sync off saved, or what the trace showed."""
    phases = dict(evidence["phases"])
    if "unsynced_ms" in evidence:
        left = max(evidence["replayed_ms"] - evidence["unsynced_ms"], comm_wait * evidence["replayed_ms"])
        for name in ("backward", "forward"):
            taken = min(left, phases[name])
            phases[name], phases["communication"], left = (
                phases[name] - taken,
                phases["communication"] + taken,
                left - taken,
            )
    return phases


def bottleneck_of(phases: dict[str, float], evidence: dict[str, Any], passes: float) -> str:
    """`passes` is the number of profiled micro-batches that make one rank's step."""
    # Workers can also slow a step without ever making it wait, by taking its cores. Replaying a batch shows both.
    # A difference far beyond the loader's own time is the machine's noise.
    saved = min(sum(phases.values()) - evidence["replayed_ms"], 2 * evidence["loader_ms"])
    loading = max(phases["input"] + phases["copy"], saved)
    working = {"compute": phases["forward"] + phases["backward"], "optimizer": phases["optimizer"]}
    busy = sum(working.values()) + phases["overhead"]
    scale = min(1, evidence["replayed_ms"] / (busy + phases["communication"]))
    if passes * evidence["kernel_ms"] < _KERNEL_SHARE * scale * busy:
        working = {"overhead": busy}
    costs = {name: scale * ms for name, ms in ({"overhead": phases["overhead"]} | working).items()}
    if phases["communication"] >= _COMMUNICATION_SHARE * sum(phases.values()):
        costs = {}
    costs |= {"input": loading, "communication": phases["communication"]}
    return max(costs, key=lambda name: costs[name])


def _conclude(session: Session, side: Side, evidence: dict[str, Any], deadline: float, trace: str) -> Diagnosis:
    result = side.result
    phases, bottleneck = _phases(evidence, result)
    step_ms, ranks = sum(phases.values()), result.applied["devices"]
    shares = {name: ms / step_ms for name, ms in phases.items()}
    rate = 1000 * evidence["samples_per_step"] / step_ms
    measured = {metrics.SAMPLES_PER_S: rate, metrics.STEP_MS: step_ms, metrics.DATA_WAIT: shares["input"]}
    measured |= {metrics.MFU: rate * evidence["flops_per_sample"] / (ranks * evidence["peak_flops"])}
    measured |= {f"step/{name}_ms": ms for name, ms in phases.items()}
    result.metrics |= {key: float(f"{value:.5g}") for key, value in measured.items()}

    if bottleneck == "input":
        shares["input"] = max(shares["input"], 1 - evidence["replayed_ms"] / step_ms)
    not_helping, notes = not_tried(evidence, result), list(result.notes)
    findings = _try(session, side, ideas(evidence, shares, bottleneck, result), deadline, not_helping, notes)
    if bottleneck == "input" and not any("waits for data" in finding.message for finding in findings):
        text = (
            f"{shares['input']:.0%} of a step goes to loading, and no setting helps. Make the data set itself faster."
        )
        findings.append(Finding(message=text, gain=max(1, step_ms / evidence["replayed_ms"])))
    findings += faults_in_code(evidence, shares, result)
    return Diagnosis(
        bottleneck=bottleneck,
        findings=sorted(findings, key=lambda finding: -finding.gain),
        not_helping=not_helping,
        step_ms=step_ms,
        phases=phases,
        metrics=result.metrics,
        applied=result.applied,
        evidence=evidence,
        trace=trace,
        notes=notes,
    )


def _try(
    session: Session, side: Side, tried: list[Idea], deadline: float, not_helping: dict[str, str], notes: list[str]
) -> list[Finding]:
    """Race each idea against the run as it is. A measured gain allows for the cores, and for all else."""
    if not tried:
        return []
    baseline = Side(side.trial, "as it is", replace(side.result))
    rivals = [Side(side.trial.with_settings(**i.changes), overrides(i.changes), replace(side.result)) for i in tried]
    measure(session, [baseline, *rivals], deadline, [], most=_ROUNDS)
    if len(baseline.rates) < 2:
        notes.append("Each gain rests on one short round. Confirm it with `trainperf bench`, or raise budget.")
    findings = []
    for idea, rival in zip(tried, rivals, strict=True):
        changes = {key: value for key, value in idea.changes.items() if value != getattr(side.trial.settings, key)}
        gains = [own / theirs for own, theirs in zip(rival.rates, baseline.rates, strict=False)]
        if not rival.ok or not gains:
            not_helping[overrides(changes)] = rival.result.reason or "it could not be timed"
        elif (gain := statistics.geometric_mean(gains)) >= _LEAST_GAIN and min(gains) >= _LEAST_IN_EVERY_ROUND:
            listed = overrides(changes).split()
            findings.append(
                Finding(message=idea.evidence, module=idea.module, overrides=listed, gain=gain, measured=True)
            )
        else:
            why = idea.otherwise if gain < _LEAST_IN_EVERY_ROUND else "too small or unsteady a gain to tell from noise"
            not_helping[overrides(changes)] = f"{why} ({gain:.2f}x)"
    return findings
