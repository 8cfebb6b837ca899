"""What limits a training run, from the evidence that a worker gathered."""

from dataclasses import dataclass, field
from typing import Any

from trainperf.analysis.findings import Finding
from trainperf.analysis.space import WorkloadProfile
from trainperf.records import metrics
from trainperf.records.evidence import Evidence
from trainperf.records.project_output import Report
from trainperf.records.trial import Result

# A step whose kernels take less than this share of it is waiting on Python.
_KERNEL_SHARE = 0.35
# Communication is avoidable and compute is not, so from this share on communication counts as the bottleneck.
_COMMUNICATION_SHARE = 1 / 3


@dataclass(kw_only=True)
class Diagnosis(Report):
    """`bottleneck` is input, compute, optimizer, communication or overhead. `findings` come best first."""

    bottleneck: str
    findings: list[Finding]
    # Overrides that did not or would not help, each with the reason.
    not_helping: dict[str, str]
    step_ms: float
    phases: dict[str, float]
    metrics: dict[str, float]
    applied: dict[str, Any]
    evidence: dict[str, Any]  # an `Evidence`, as JSON
    trace: str
    # The predicted seconds of the whole run, and of its parts. Where its length is unknown, only the parts' shares.
    run_seconds: float | None = None
    run_parts: dict[str, float] = field(default_factory=dict)
    run_shares: dict[str, float] = field(default_factory=dict)
    whole_run: dict[str, Any] | None = None  # a `WholeRun`, as JSON
    stopped: bool = False
    run_id: str | None = None


def phases_and_bottleneck(evidence: Evidence, result: Result) -> tuple[dict[str, float], str]:
    """A step's milliseconds in each phase, and the bottleneck."""
    phases = split_step(evidence, result.metrics.get(metrics.COMM_WAIT, 0))
    return phases, bottleneck_of(phases, evidence, evidence.passes(result.ran.ranks))


def split_step(evidence: Evidence, comm_wait: float) -> dict[str, float]:
    """Move communication out of the forward and backward time: what no_sync saved, or what the trace showed."""
    phases = dict(evidence.phases)
    if evidence.unsynced_ms is not None:
        unassigned = max(evidence.replayed_ms - evidence.unsynced_ms, comm_wait * evidence.replayed_ms)
        for name in ("backward", "forward"):
            moved = min(unassigned, phases[name])
            phases[name] -= moved
            phases["communication"] += moved
            unassigned -= moved
    return phases


def bottleneck_of(phases: dict[str, float], evidence: Evidence, passes: float) -> str:
    """`passes` is the number of profiled micro-batches that make one rank's step."""
    # Workers can also slow a step without ever making it wait, by taking its cores. Replaying a batch shows both.
    # A saving of over twice the loader's own time is the machine's noise.
    saved_by_replay = min(sum(phases.values()) - evidence.replayed_ms, 2 * evidence.loader_ms)
    loading = max(phases["input"] + phases["copy"], saved_by_replay)
    costs = {"input": loading, "communication": phases["communication"]}
    if phases["communication"] < _COMMUNICATION_SHARE * sum(phases.values()):
        costs = _compute_costs(phases, evidence, passes) | costs
    return max(costs, key=lambda name: costs[name])


def _compute_costs(phases: dict[str, float], evidence: Evidence, passes: float) -> dict[str, float]:
    """Milliseconds of overhead, compute and optimizer, scaled to a step that has the cores to itself."""
    compute = phases["forward"] + phases["backward"]
    costs = {"overhead": phases["overhead"], "compute": compute, "optimizer": phases["optimizer"]}
    busy = sum(costs.values())
    scale = min(1, evidence.replayed_ms / (busy + phases["communication"]))
    if evidence.kernel_ms is not None and passes * evidence.kernel_ms < _KERNEL_SHARE * scale * busy:
        costs = {"overhead": busy}
    return {name: scale * ms for name, ms in costs.items()}


def step_metrics(evidence: Evidence, phases: dict[str, float], ranks: int) -> dict[str, float]:
    step_ms = sum(phases.values())
    rate = 1000 * evidence.samples_per_step / step_ms
    figures = {metrics.SAMPLES_PER_S: rate, metrics.STEP_MS: step_ms, metrics.DATA_WAIT: phases["input"] / step_ms}
    if evidence.peak_flops and evidence.profiled_samples:
        figures[metrics.MFU] = rate * evidence.flops_per_sample / (ranks * evidence.peak_flops)
    return metrics.rounded(figures | {metrics.phase_ms(name): ms for name, ms in phases.items()})


def facts_for_tuning(evidence: Evidence, result: Result) -> WorkloadProfile:
    phases, bottleneck = phases_and_bottleneck(evidence, result)
    step_ms = sum(phases.values())
    return WorkloadProfile(
        bottleneck=bottleneck,
        # Workers that hide their work behind the step still take a CPU's cores, and a faster step may wait for them.
        input_share=max(phases["input"] / step_ms, min(1, evidence.loader_ms / step_ms)),
        optimizer_share=phases["optimizer"] / step_ms,
        convolutions=evidence.has_convolutions,
        best_precision=evidence.best_precision,
        own_data_module=evidence.own_data_module,
        padding_share=evidence.padding_share,
        decodes_files=evidence.suits_dali,
        why_not_fused=evidence.pipeline.why_not_fused if evidence.pipeline else None,
        in_memory=evidence.in_memory,
        why_not_cached=evidence.why_not_cached,
        fill_seconds=evidence.fill_seconds,
        loader_waits=evidence.loader_waits,
    )
