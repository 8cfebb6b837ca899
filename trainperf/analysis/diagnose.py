"""What limits a training run, from the evidence that a worker gathered."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainperf.analysis.costs import RunModel
from trainperf.analysis.findings import Finding
from trainperf.analysis.space import WorkloadProfile
from trainperf.records import metrics
from trainperf.records.evidence import Evidence
from trainperf.records.project_output import Report
from trainperf.records.trial import Result

_PHASES = ("input", "copy", "forward", "backward", "communication", "optimizer", "overhead")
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


def evidence_of(described: Evidence, model: RunModel, result: Result) -> Evidence:
    """Add what the baseline's timings show to what its process has said of itself."""
    phases = {name: 1000 * seconds for name, seconds in model.phases().items()}
    # A replay exchanges no gradients, so on several ranks the rest of a real step is that.
    hooks = 1000 * (model.survey.pace.step - model.survey.loop.step)
    phases["communication"] = max(0, phases["overhead"] - hooks) if result.ran.ranks > 1 else 0
    phases["overhead"] -= phases["communication"]
    traced = result.metrics.get(metrics.COMM_WAIT, 0) * sum(phases.values()) - phases["communication"]
    for name in ("backward", "forward"):  # as sharded weights are gathered within them
        moved = max(0, min(traced, phases[name]))
        phases[name], phases["communication"], traced = (
            phases[name] - moved,
            phases["communication"] + moved,
            traced - moved,
        )
    loading = model.loader.train
    return replace(
        described,
        has_dali="dali" in result.versions,
        phases={name: phases[name] for name in _PHASES},
        samples_per_step=result.metrics[metrics.SAMPLES_PER_STEP],
        replayed_ms=sum(phases.values()) - phases["input"],
        loader_ms=1000 * model.step.batches * loading.wall,
        loader_cpu=loading.cpu / loading.wall / max(1, loading.workers) if loading.wall else 1,
        page_faults=model.step.page_faults,
        growth=model.step.growth,
    )


def bottleneck_of(evidence: Evidence, ranks: int) -> str:
    phases, passes = evidence.phases, evidence.passes(ranks)
    costs = {"input": phases["input"] + phases["copy"], "communication": phases["communication"]}
    if phases["communication"] < _COMMUNICATION_SHARE * sum(phases.values()):
        costs = _compute_costs(phases, evidence, passes) | costs
    return max(costs, key=lambda name: costs[name])


def _compute_costs(phases: dict[str, float], evidence: Evidence, passes: float) -> dict[str, float]:
    """`passes` is the number of profiled micro-batches that make one rank's step."""
    compute = phases["forward"] + phases["backward"]
    costs = {"overhead": phases["overhead"], "compute": compute, "optimizer": phases["optimizer"]}
    busy = sum(costs.values())
    is_waiting = evidence.kernel_ms is not None and passes * evidence.kernel_ms < _KERNEL_SHARE * busy
    return {"overhead": busy} if is_waiting else costs


def step_metrics(evidence: Evidence, ranks: int) -> dict[str, float]:
    step_ms = sum((phases := evidence.phases).values())
    rate = 1000 * evidence.samples_per_step / step_ms
    figures = {metrics.SAMPLES_PER_S: rate, metrics.STEP_MS: step_ms, metrics.DATA_WAIT: phases["input"] / step_ms}
    if evidence.peak_flops and evidence.profiled_samples:
        figures[metrics.MFU] = rate * evidence.flops_per_sample / (ranks * evidence.peak_flops)
    return metrics.rounded(figures | {metrics.phase_ms(name): ms for name, ms in phases.items()})


def facts_for_tuning(evidence: Evidence, model: RunModel, result: Result) -> WorkloadProfile:
    step_ms, counts, pace = sum((phases := evidence.phases).values()), model.survey.counts, model.survey.pace
    return WorkloadProfile(
        bottleneck=bottleneck_of(evidence, result.ran.ranks),
        has_dali=evidence.has_dali,
        validation_share=pace.validation * counts.validations / pace.seconds(counts),
        epochs=counts.epochs if counts.is_known else None,
        # Workers that hide their work behind the step still take a CPU's cores, and a faster step may wait for them.
        input_share=max(phases["input"] / step_ms, min(1, evidence.loader_ms / step_ms)),
        optimizer_share=phases["optimizer"] / step_ms,
        convolutions=evidence.has_convolutions,
        batch_norm=evidence.has_batch_norm,
        best_precision=evidence.best_precision,
        own_data_module=evidence.own_data_module,
        decodes_files=evidence.suits_dali,
        why_not_fused=evidence.pipeline.why_not_fused if evidence.pipeline else None,
        in_memory=evidence.in_memory,
        why_not_cached=evidence.why_not_cached,
        fill_seconds=evidence.fill_seconds,
        loader_waits=evidence.loader_waits,
    )
